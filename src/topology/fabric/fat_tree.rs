//! Fat-trees of one to three tiers.

use super::Builder;
use crate::error::{Error, Result};
use crate::topology::graph::{DeviceKind, LinkKind, join};
use crate::topology::spec::bounded;
use crate::units::Rate;

impl Builder<'_> {
    pub(super) fn fat_tree(&mut self) -> Result<()> {
        let asked = bounded("fabric.tiers", self.spec.tiers, 0, 1..=3)?;
        let allowed = if asked == 0 { 1..=3 } else { asked..=asked };
        let tiers = loop {
            let fits = |tiers: &u32| self.most_nodes(*tiers).is_ok_and(|most| most >= u64::from(self.nodes));
            match allowed.clone().find(fits) {
                Some(tiers) => break tiers,
                None if self.spec.radix.is_none() && self.fabric.radix < 1 << 20 => self.fabric.radix *= 2,
                None => return Err(self.too_small(*allowed.end())?),
            }
        };
        self.fabric.tiers = tiers;
        if tiers == 1 {
            self.fabric.rails = 1;
            self.add_leaves(self.nodes, 1);
            return Ok(());
        }
        let (radix, nodes_per_leaf) = (self.fabric.radix, self.nodes_per_leaf(self.nic_ports())?);
        let units_per_pod =
            if tiers == 3 { self.units_per_group(nodes_per_leaf, radix / 2)? } else { self.nodes };
        self.add_leaves(nodes_per_leaf, units_per_pod);
        let uplink = self.leaf_bandwidth(nodes_per_leaf) * self.fabric.oversubscription.recip();
        let cables = self.cables(uplink);
        if tiers == 2 {
            let spines = divisor_from(cables, (self.fabric.leaves.len() as u32 * cables).div_ceil(radix));
            return self.add_spines(spines, uplink).map(drop);
        }
        self.add_pods_and_cores(uplink, units_per_pod * self.fabric.rails)
    }

    /// Spine `j` of every pod is cabled to plane `j` of the cores, as richly as to its leaves.
    fn add_pods_and_cores(&mut self, uplink: Rate, leaves_per_pod: u32) -> Result<()> {
        let (radix, planes) = (self.fabric.radix, self.cables(uplink));
        let spines = self.add_spines(planes, uplink)?;
        let cores_per_plane =
            divisor_from(leaves_per_pod, (spines.len() as u32 * leaves_per_pod).div_ceil(radix));
        self.check_room(spines.len() * (planes * cores_per_plane) as usize)?;
        let link = self.bundle(
            LinkKind::Core,
            uplink * (f64::from(leaves_per_pod) / f64::from(planes * cores_per_plane)),
        );
        for plane in 0..planes {
            for core in self.add_switches(DeviceKind::Core, plane * cores_per_plane, cores_per_plane) {
                for (pod, uplinks) in spines.iter().zip(&mut self.fabric.group_uplinks) {
                    uplinks.push(join(self.graph, pod[plane as usize], core, link));
                }
            }
        }
        Ok(())
    }

    /// Half a leaf's ports face the NICs, split further if the NICs are slower than the ports.
    pub(super) fn nic_ports(&self) -> u32 {
        let split = (self.switch_link.bandwidth.0 / self.nic_link.bandwidth.0).clamp(1.0, 8.0) as u32;
        self.fabric.radix / 2 * split
    }

    fn most_nodes(&self, tiers: u32) -> Result<u64> {
        let (radix, rails) = (self.fabric.radix, self.fabric.rails);
        let nodes_per_leaf = self.nodes_per_leaf(self.nic_ports())?;
        let says_leaves = self.spec.nodes_per_leaf.is_some() || self.fabric.oversubscription > 1.0;
        let says_pods = self.spec.nodes_per_group.is_some_and(|pod| pod < self.nodes);
        Ok(match tiers {
            1 if self.spec.tiers.is_none() && (says_leaves || says_pods) => 0,
            1 => u64::from(2 * self.nic_ports() / self.node.nics),
            2 if self.spec.tiers.is_none() && says_pods => 0,
            2 => u64::from(radix / rails) * u64::from(nodes_per_leaf),
            _ => {
                u64::from(radix)
                    * u64::from(self.units_per_group(nodes_per_leaf, radix / 2)? * nodes_per_leaf)
            }
        })
    }

    fn too_small(&self, tiers: u32) -> Result<Error> {
        let (radix, most) = (self.fabric.radix, self.most_nodes(tiers)?);
        Ok(Error::new(format!(
            "{tiers} tiers of {radix}-port switches hold {most} of these nodes, not {}",
            self.nodes
        ))
        .fix("raise `radix` or `tiers`, or leave them out so that they grow to fit")
        .key("fabric.radix"))
    }
}

/// The smallest divisor of `whole` that is at least `least`, so that cables can be dealt evenly.
fn divisor_from(whole: u32, least: u32) -> u32 {
    (least.max(1)..whole).find(|&divisor| whole.is_multiple_of(divisor)).unwrap_or(whole)
}
