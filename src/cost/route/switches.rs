//! Routing by search, over any graph of switches: traffic spreads over all the shortest routes.

use std::collections::VecDeque;
use std::sync::OnceLock;

use petgraph::visit::EdgeRef;
use rustc_hash::FxHashMap;

use super::router::{Connection, NOTHING, Router, Weights};
use crate::topology::{Fabric, Graph, Link, LinkId};
use crate::units::Time;

const UNREACHED: u16 = u16::MAX;

/// A live link from one switch to another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bundle {
    pub to: usize,
    pub id: LinkId,
    pub link: Link,
    /// The number of its first cable among all the fabric's.
    pub first_cable: usize,
}

/// The live links between switches, which are numbered from the fabric's first.
#[derive(Debug)]
pub(super) struct SwitchGraph {
    /// By the switch they leave.
    pub bundles: Vec<Vec<Bundle>>,
    pub cables: usize,
    /// For each leaf: its switch, and its entry in `distances`.
    leaves: Vec<(usize, usize)>,
    /// Each switch's distance to a set of neighbours. Leaves with the same neighbours share one.
    distances: Vec<OnceLock<Vec<u16>>>,
}

impl SwitchGraph {
    pub fn new(graph: &Graph, fabric: &Fabric) -> Self {
        let first = fabric.first_switch;
        let (mut bundles, mut cables) = (vec![Vec::new(); graph.node_count() - first], 0);
        let is_used = |link: &Link| link.kind.is_between_switches() && link.is_alive();
        for edge in graph.edge_references().filter(|edge| is_used(edge.weight())) {
            let (to, link) = (edge.target().index() - first, *edge.weight());
            let bundle = Bundle { to, id: edge.id(), link, first_cable: cables };
            bundles[edge.source().index() - first].push(bundle);
            cables += link.count as usize;
        }
        let mut twins: FxHashMap<Vec<usize>, usize> = FxHashMap::default();
        let leaves = fabric.leaves.iter().map(|leaf| leaf.device.index() - first).map(|switch| {
            let (next, neighbours) = (twins.len(), bundles[switch].iter().map(|bundle| bundle.to).collect());
            (switch, *twins.entry(neighbours).or_insert(next))
        });
        let leaves = leaves.collect();
        Self { bundles, cables, leaves, distances: vec![OnceLock::new(); twins.len()] }
    }

    pub fn switch_of(&self, leaf: u32) -> usize {
        self.leaves[leaf as usize].0
    }

    pub fn towards(&self, leaf: u32) -> Towards<'_> {
        let (goal, twins) = self.leaves[leaf as usize];
        let distances = self.distances[twins].get_or_init(|| self.distances_to_neighbours_of(goal));
        Towards { graph: self, goal, twins, distances }
    }

    fn distances_to_neighbours_of(&self, goal: usize) -> Vec<u16> {
        let mut distances = vec![UNREACHED; self.bundles.len()];
        let mut queue: VecDeque<usize> = self.bundles[goal].iter().map(|bundle| bundle.to).collect();
        queue.iter().for_each(|&neighbour| distances[neighbour] = 1);
        let mut unreached = distances.iter().filter(|&&distance| distance == UNREACHED).count();
        while let Some(at) = queue.pop_front().filter(|_| unreached > 0) {
            for bundle in &self.bundles[at] {
                if distances[bundle.to] == UNREACHED {
                    distances[bundle.to] = distances[at] + 1;
                    unreached -= 1;
                    queue.push_back(bundle.to);
                }
            }
        }
        distances
    }
}

/// The shortest routes to one leaf.
#[derive(Clone, Copy)]
pub(super) struct Towards<'a> {
    graph: &'a SwitchGraph,
    pub goal: usize,
    /// Goals with the same number have the same routes, but for the last hop.
    pub twins: usize,
    distances: &'a [u16],
}

impl<'a> Towards<'a> {
    /// In links.
    pub fn distance(self, switch: usize) -> usize {
        if switch == self.goal { 0 } else { self.distances[switch].into() }
    }

    /// The links from a switch that lead one hop nearer.
    pub fn next(self, at: usize) -> impl Iterator<Item = &'a Bundle> {
        let here = self.distance(at);
        self.graph.bundles[at].iter().filter(move |bundle| self.distance(bundle.to) < here)
    }

    fn latency(self, from: usize) -> Time {
        let route = std::iter::successors(self.next(from).next(), |bundle| self.next(bundle.to).next());
        route.map(|bundle| bundle.link.latency).sum()
    }
}

pub(super) struct Search<'a> {
    graph: &'a SwitchGraph,
    /// By destination leaf and then source leaf.
    demands: FxHashMap<u32, FxHashMap<u32, f64>>,
    latencies: FxHashMap<(u32, u32), Time>,
    /// By switch, the load that has come so far on its way to one leaf.
    waiting: Vec<f64>,
}

impl<'a> Search<'a> {
    pub fn new(graph: &'a SwitchGraph) -> Self {
        let (demands, latencies) = Default::default();
        Self { graph, demands, latencies, waiting: vec![0.0; graph.bundles.len()] }
    }

    fn demand(&mut self, from: u32, to: u32, share: f64) -> Time {
        if from == to {
            return Time::ZERO;
        }
        *self.demands.entry(to).or_default().entry(from).or_default() += share;
        let graph = self.graph;
        *self.latencies.entry((from, to)).or_insert_with(|| graph.towards(to).latency(graph.switch_of(from)))
    }

    /// Moves the load one hop nearer at a time, farthest first, split in proportion to bandwidth.
    fn spread(&mut self, to: u32, sources: FxHashMap<u32, f64>, add: &mut dyn FnMut(LinkId, f64)) {
        let towards = self.graph.towards(to);
        let mut sources: Vec<(usize, f64)> =
            sources.into_iter().map(|(leaf, share)| (self.graph.switch_of(leaf), share)).collect();
        sources.retain(|&(at, share)| share > NOTHING && towards.distance(at) < UNREACHED.into());
        sources.sort_unstable_by_key(|source| towards.distance(source.0));
        let (mut arrived, mut onward) = (Vec::new(), Vec::<&Bundle>::new());
        for distance in (1..=sources.last().map_or(0, |source| towards.distance(source.0))).rev() {
            while let Some((at, share)) = sources.pop_if(|source| towards.distance(source.0) == distance) {
                self.queue(at, share, &mut arrived);
            }
            for at in std::mem::take(&mut arrived) {
                onward.extend(towards.next(at));
                let capacity: f64 = onward.iter().map(|bundle| bundle.link.bandwidth.0).sum();
                let per_byte = std::mem::take(&mut self.waiting[at]) / capacity;
                for bundle in onward.drain(..) {
                    add(bundle.id, per_byte * bundle.link.bandwidth.0);
                    self.queue(bundle.to, per_byte * bundle.link.bandwidth.0, &mut arrived);
                }
            }
        }
        self.waiting[towards.goal] = 0.0;
    }

    fn queue(&mut self, at: usize, share: f64, arrived: &mut Vec<usize>) {
        if self.waiting[at] == 0.0 {
            arrived.push(at);
        }
        self.waiting[at] += share;
    }
}

impl Router for Search<'_> {
    fn flow(&mut self, from: u32, to: u32, share: f64, _: Connection) -> Time {
        self.demand(from, to, share)
    }

    fn product(&mut self, sources: &Weights, sinks: &Weights, share: f64) -> Time {
        let pairs = sinks.iter().flat_map(|sink| sources.iter().map(move |source| (source, sink)));
        pairs
            .map(|(source, sink)| self.demand(source.0, sink.0, share * source.1 * sink.1))
            .fold(Time::ZERO, Time::max)
    }

    fn drain(&mut self, add: &mut dyn FnMut(LinkId, f64)) {
        for (to, sources) in std::mem::take(&mut self.demands) {
            self.spread(to, sources, add);
        }
    }
}
