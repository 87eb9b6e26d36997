//! Evenly spread routing on a generated fabric, in time linear in its size.
//!
//! Spread flows load all of a leaf's uplinks alike, so those count as one trunk, as do a pod's.
//! A trunk's load is dealt to its links in proportion to what each has left after faults.

use rustc_hash::FxHashMap;

use super::router::{Connection, NOTHING, Router, Weights};
use crate::topology::{Fabric, FabricKind, Graph, Leaf, LinkId, Routing, Topology, reverse};
use crate::units::Time;

/// Whether the fabric has trunks, with a live link in each that a usable NIC depends on.
pub(super) fn can_route(topology: &Topology) -> bool {
    let Some(fabric) = topology.fabric().filter(|fabric| fabric.kind != FabricKind::Custom) else {
        return false;
    };
    let is_dead = |links: &[LinkId]| !links.is_empty() && capacity(topology.graph(), links) == 0.0;
    let is_stranded = |leaf: u32| {
        let leaf = &fabric.leaves[leaf as usize];
        is_dead(&leaf.uplinks) || is_dead(&fabric.group_uplinks[leaf.group as usize])
    };
    if !topology.has_faulty_links() {
        return true;
    }
    let stranded: Vec<bool> = (0..fabric.leaves.len() as u32).map(is_stranded).collect();
    let nics = (0..topology.nodes()).flat_map(|node| (0..topology.node().nics).map(move |nic| (node, nic)));
    let mut usable = nics.filter_map(|(node, nic)| topology.plane(node, nic).and(topology.port(node, nic)));
    usable.all(|port| !stranded[port.leaf as usize])
}

fn capacity(graph: &Graph, links: &[LinkId]) -> f64 {
    links.iter().map(|&link| graph[link].bandwidth.0).sum()
}

#[derive(Clone, Copy, Default)]
struct UpDown {
    up: f64,
    down: f64,
}

pub(super) struct Trunks<'a> {
    graph: &'a Graph,
    fabric: &'a Fabric,
    link_latency: Time,
    leaves: Vec<UpDown>,
    groups: Vec<UpDown>,
    /// On a dragonfly, the load from group to group.
    group_pairs: FxHashMap<(u32, u32), f64>,
    /// On a plain dragonfly, the load from switch to switch of one group.
    leaf_pairs: FxHashMap<(u32, u32), f64>,
}

impl<'a> Trunks<'a> {
    pub fn new(graph: &'a Graph, fabric: &'a Fabric) -> Self {
        let any_link = fabric.leaves[0].uplinks.first().or(fabric.group_uplinks[0].first());
        Self {
            graph,
            fabric,
            link_latency: any_link.map_or(Time::ZERO, |&link| graph[link].latency),
            leaves: vec![UpDown::default(); fabric.leaves.len()],
            groups: vec![UpDown::default(); fabric.group_uplinks.len()],
            group_pairs: FxHashMap::default(),
            leaf_pairs: FxHashMap::default(),
        }
    }

    fn group(&self, leaf: u32) -> u32 {
        self.fabric.leaves[leaf as usize].group
    }

    fn latency(&self, from: u32, to: u32) -> Time {
        let links = match (self.fabric.kind, self.group(from) == self.group(to)) {
            _ if from == to => 0,
            (FabricKind::Dragonfly, true) => 1,
            (_, true) => 2,
            (FabricKind::FatTree, false) => 4,
            _ if self.fabric.routing == Routing::NonMinimal && self.groups.len() > 2 => 5,
            _ => 3,
        };
        self.link_latency * f64::from(links)
    }

    fn between_groups(&mut self, from: u32, to: u32, share: f64) {
        self.groups[from as usize].up += share;
        self.groups[to as usize].down += share;
        if self.fabric.kind != FabricKind::FatTree {
            *self.group_pairs.entry((from, to)).or_default() += share;
        }
    }

    fn by_group(&self, weights: &Weights) -> Vec<(u32, f64)> {
        let groups = weights.chunk_by(|a, b| self.group(a.0) == self.group(b.0));
        groups.map(|leaves| (self.group(leaves[0].0), leaves.iter().map(|leaf| leaf.1).sum())).collect()
    }

    /// Each link's part of a trunk's load, for both directions.
    fn deal(&self, links: &[LinkId], load: UpDown, into: &mut Vec<(LinkId, f64)>) {
        for (direction, share) in [((|link| link) as fn(LinkId) -> LinkId, load.up), (reverse, load.down)] {
            let capacity = if share > NOTHING { capacity(self.graph, links) } else { 0.0 };
            if capacity > 0.0 {
                let per_byte = share / capacity;
                into.extend(
                    links.iter().map(|&link| (direction(link), per_byte * self.graph[link].bandwidth.0)),
                );
            }
        }
    }

    /// Loads if each pair's traffic keeps to the links that join it; `None` if a pair has none alive.
    fn direct(
        &self,
        pairs: &FxHashMap<(u32, u32), f64>,
        links_of: impl Fn(u32) -> &'a [LinkId],
        end: impl Fn(LinkId) -> u32,
    ) -> Option<Vec<(LinkId, f64)>> {
        let mut pairs: Vec<_> =
            pairs.iter().map(|(&pair, &share)| (pair, share)).filter(|pair| pair.1 > NOTHING).collect();
        pairs.sort_unstable_by_key(|pair| pair.0);
        let mut loads = Vec::new();
        for ((from, to), up) in pairs {
            // A switch's or group's links are listed in the order of their far ends.
            let all = links_of(from);
            let links = &all
                [all.partition_point(|&link| end(link) < to)..all.partition_point(|&link| end(link) <= to)];
            if capacity(self.graph, links) == 0.0 {
                return None;
            }
            self.deal(links, UpDown { up, down: 0.0 }, &mut loads);
        }
        Some(loads)
    }

    /// Minimal routes or detours, as the routing says; adaptive routing takes the faster.
    fn choose(
        &self,
        minimal: Option<Vec<(LinkId, f64)>>,
        detours: Vec<(LinkId, f64)>,
        routing: Routing,
    ) -> Vec<(LinkId, f64)> {
        let slowest = |loads: &[(LinkId, f64)]| {
            let mut sums: FxHashMap<LinkId, f64> = FxHashMap::default();
            loads
                .iter()
                .filter(|load| load.1 > 0.0)
                .for_each(|&(link, share)| *sums.entry(link).or_default() += share);
            sums.into_iter().map(|(link, share)| share / self.graph[link].bandwidth.0).fold(0.0, f64::max)
        };
        match (minimal, routing) {
            (Some(minimal), Routing::Minimal | Routing::Hashed | Routing::Destination) => minimal,
            (Some(minimal), Routing::Adaptive) if slowest(&minimal) <= slowest(&detours) => minimal,
            _ => detours,
        }
    }

    fn far_device(&self, link: LinkId) -> u32 {
        self.graph[self.graph.raw_edges()[link.index()].target()].index
    }

    /// A dragonfly's global links. A detour crosses two: one out of the sender's group, and one
    /// into the receiver's.
    fn global_loads(&self) -> Vec<(LinkId, f64)> {
        let fabric = self.fabric;
        let mut detours = Vec::new();
        fabric
            .group_uplinks
            .iter()
            .zip(&self.groups)
            .for_each(|(links, &load)| self.deal(links, load, &mut detours));
        if fabric.kind == FabricKind::FatTree {
            return detours;
        }
        let spines = fabric.leaves[0].uplinks.len() as u32;
        let group_of = |index: u32| {
            if fabric.kind == FabricKind::Dragonfly { self.group(index) } else { index / spines }
        };
        let minimal = self.direct(
            &self.group_pairs,
            |group| &fabric.group_uplinks[group as usize],
            |link| group_of(self.far_device(link)),
        );
        self.choose(minimal, detours, if self.groups.len() > 2 { fabric.routing } else { Routing::Minimal })
    }

    /// The links inside groups. On a plain dragonfly, traffic to other groups fans out to the
    /// switches that hold global links; traffic inside the group may go straight.
    fn local_loads(&self) -> Vec<(LinkId, f64)> {
        let spread = |leaves: &[UpDown]| {
            let mut loads = Vec::new();
            self.fabric
                .leaves
                .iter()
                .zip(leaves)
                .for_each(|(leaf, &load)| self.deal(&leaf.uplinks, load, &mut loads));
            loads
        };
        if self.fabric.kind != FabricKind::Dragonfly {
            return spread(&self.leaves);
        }
        let mut inside = vec![UpDown::default(); self.leaves.len()];
        for (&(from, to), share) in &self.leaf_pairs {
            inside[from as usize].up += share;
            inside[to as usize].down += share;
        }
        let outbound = |((all, inside), leaf): ((&UpDown, &UpDown), &Leaf)| {
            // A switch holds its own part of the group's global links.
            let elsewhere = 1.0 - 1.0 / (leaf.uplinks.len() + 1) as f64;
            UpDown { up: (all.up - inside.up) * elsewhere, down: (all.down - inside.down) * elsewhere }
        };
        let outbound: Vec<UpDown> =
            self.leaves.iter().zip(&inside).zip(&self.fabric.leaves).map(outbound).collect();
        let outbound = spread(&outbound);
        if self.leaf_pairs.is_empty() {
            return outbound;
        }
        let direct = self.direct(
            &self.leaf_pairs,
            |leaf| &self.fabric.leaves[leaf as usize].uplinks,
            |link| self.far_device(link),
        );
        let routing =
            if self.fabric.leaves[0].uplinks.len() > 1 { self.fabric.routing } else { Routing::Minimal };
        let with_outbound = |inside| [inside, outbound.clone()].concat();
        self.choose(direct.map(with_outbound), with_outbound(spread(&inside)), routing)
    }
}

impl Router for Trunks<'_> {
    fn flow(&mut self, from: u32, to: u32, share: f64, _: Connection) -> Time {
        if from != to {
            self.leaves[from as usize].up += share;
            self.leaves[to as usize].down += share;
            if self.group(from) != self.group(to) {
                self.between_groups(self.group(from), self.group(to), share);
            } else if self.fabric.kind == FabricKind::Dragonfly {
                *self.leaf_pairs.entry((from, to)).or_default() += share;
            }
        }
        self.latency(from, to)
    }

    fn product(&mut self, sources: &Weights, sinks: &Weights, share: f64) -> Time {
        let total = |weights: &Weights| weights.iter().map(|weight| weight.1).sum::<f64>();
        let at = |weights: &Weights, leaf| {
            weights.binary_search_by_key(&leaf, |weight| weight.0).map_or(0.0, |found| weights[found].1)
        };
        let (all_sources, all_sinks) = (total(sources), total(sinks));
        sources.iter().for_each(|&(leaf, weight)| {
            self.leaves[leaf as usize].up += share * weight * (all_sinks - at(sinks, leaf))
        });
        sinks.iter().for_each(|&(leaf, weight)| {
            self.leaves[leaf as usize].down += share * weight * (all_sources - at(sources, leaf))
        });
        let sink_groups = self.by_group(sinks);
        for (from, source) in self.by_group(sources) {
            sink_groups
                .iter()
                .filter(|sink| sink.0 != from)
                .for_each(|&(to, sink)| self.between_groups(from, to, share * source * sink));
        }
        for &(from, source) in sources.iter().filter(|_| self.fabric.kind == FabricKind::Dragonfly) {
            let group = self.group(from);
            let near = &sinks[sinks.partition_point(|sink| self.group(sink.0) < group)
                ..sinks.partition_point(|sink| self.group(sink.0) <= group)];
            near.iter().filter(|sink| sink.0 != from).for_each(|&(to, sink)| {
                *self.leaf_pairs.entry((from, to)).or_default() += share * source * sink
            });
        }
        let corners = [(sources.first(), sinks.last()), (sources.last(), sinks.first())];
        corners
            .into_iter()
            .filter_map(|(from, to)| Some(self.latency(from?.0, to?.0)))
            .fold(Time::ZERO, Time::max)
    }

    fn drain(&mut self, add: &mut dyn FnMut(LinkId, f64)) {
        self.local_loads().into_iter().chain(self.global_loads()).for_each(|(link, share)| add(link, share));
        *self = Self::new(self.graph, self.fabric);
    }
}
