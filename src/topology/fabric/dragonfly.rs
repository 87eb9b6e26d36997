//! Dragonfly and dragonfly+: groups of switches, with global links between every two groups.

use super::Builder;
use crate::error::Result;
use crate::topology::graph::{DeviceId, Link, LinkKind, join, reverse};
use crate::topology::spec::bounded;
use crate::units::Rate;

impl Builder<'_> {
    /// A balanced switch gives a quarter of its ports to NICs, half to its group and a quarter
    /// to other groups.
    pub(super) fn dragonfly(&mut self) -> Result<()> {
        let nodes_per_leaf = self.nodes_per_leaf(self.nic_ports() / 2)?;
        let units = self.units_per_group(nodes_per_leaf, self.fabric.radix / 2)?;
        self.add_leaves(nodes_per_leaf, units);
        let (size, count) = ((units * self.fabric.rails) as usize, self.fabric.leaves.len());
        self.check_room(count * size.min(count) / 2)?;
        // A small group has ports to spare, and spends them on parallel links.
        let down = self.leaf_bandwidth(nodes_per_leaf);
        let parallel = self.cables(down * (2.0 / size.min(count) as f64));
        let link = Link { kind: LinkKind::Local, ..self.switch_link }.times(parallel);
        for group in self.fabric.leaves.chunks_mut(size) {
            for a in 0..group.len() {
                for b in a + 1..group.len() {
                    let forward = join(self.graph, group[a].device, group[b].device, link);
                    group[a].uplinks.push(forward);
                    group[b].uplinks.push(reverse(forward));
                }
            }
        }
        let gateways =
            self.fabric.leaves.chunks(size).map(|group| group.iter().map(|leaf| leaf.device).collect());
        self.add_global_links(
            &gateways.collect::<Vec<_>>(),
            down * (size as f64 / self.fabric.oversubscription),
        )
    }

    /// Each group is a two-tier fat-tree whose spines hold the global links.
    pub(super) fn dragonfly_plus(&mut self) -> Result<()> {
        let nodes_per_leaf = self.nodes_per_leaf(self.nic_ports())?;
        let units = self.units_per_group(nodes_per_leaf, self.fabric.radix / 2)?;
        self.add_leaves(nodes_per_leaf, units);
        self.fabric.tiers = 2;
        let uplink = self.leaf_bandwidth(nodes_per_leaf) * self.fabric.oversubscription.recip();
        let spines = self.add_spines(self.cables(uplink), uplink)?;
        self.add_global_links(&spines, uplink * f64::from(units * self.fabric.rails))
    }

    /// Joins every two groups, dealing the cables round each group's `gateways`. By default a
    /// group's global links carry `per_group` in all.
    fn add_global_links(&mut self, gateways: &[Vec<DeviceId>], per_group: Rate) -> Result<()> {
        let groups = gateways.len();
        let per_pair = match bounded("fabric.global_links", self.spec.global_links, 0, 1..=4096)? {
            0 => per_group * (1.0 / (groups.max(2) - 1) as f64),
            cables => self.switch_link.bandwidth * f64::from(cables),
        };
        let bundles = (self.cables(per_pair) as usize).min(gateways[0].len());
        self.check_room(groups * groups * bundles / 2)?;
        let link = self.bundle(LinkKind::Global, per_pair * (1.0 / bundles as f64));
        for a in 0..groups {
            for b in a + 1..groups {
                for bundle in 0..bundles {
                    let end = |own: usize, peer: usize| {
                        gateways[own][(peer * bundles + bundle) % gateways[own].len()]
                    };
                    let forward = join(self.graph, end(a, b - 1), end(b, a), link);
                    self.fabric.group_uplinks[a].push(forward);
                    self.fabric.group_uplinks[b].push(reverse(forward));
                }
            }
        }
        Ok(())
    }
}
