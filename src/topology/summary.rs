//! Figures that describe a topology as a whole.

use std::collections::BTreeMap;

use petgraph::algo::{dijkstra, dinics};
use petgraph::graph::DiGraph;
use petgraph::visit::{EdgeFiltered, EdgeRef};

use super::Topology;
use super::graph::{DeviceId, DeviceKind, LinkKind};
use crate::units::Rate;

impl Topology {
    /// How many switches the fabric has of each kind.
    pub fn switch_counts(&self) -> BTreeMap<DeviceKind, u32> {
        let mut counts = BTreeMap::new();
        for device in self.graph.node_weights().filter(|device| device.kind >= DeviceKind::Leaf) {
            *counts.entry(device.kind).or_insert(0) += 1;
        }
        counts
    }

    /// The most switches on a shortest route from the first or last leaf to another.
    pub fn switch_hops(&self) -> u32 {
        let Some(fabric) = &self.fabric else { return 0 };
        let cables = EdgeFiltered::from_fn(&self.graph, |link| {
            link.weight().kind.is_between_switches() && link.weight().is_alive()
        });
        let farthest = |from: DeviceId| {
            let hops = dijkstra(&cables, from, None, |_| 1);
            fabric.leaves.iter().filter_map(|leaf| hops.get(&leaf.device).copied()).max()
        };
        let ends = [fabric.leaves.first(), fabric.leaves.last()];
        ends.into_iter().flatten().filter_map(|leaf| farthest(leaf.device)).max().map_or(0, |links| links + 1)
    }

    /// The maximum flow, one way, from the first half of the nodes to the second through the
    /// fabric; for a lone node, from the first half of its GPUs to the second.
    pub fn bisection_bandwidth(&self) -> Rate {
        const MEGABYTE: f64 = 1e6;
        let (side, whole) =
            if self.nodes > 1 { (DeviceKind::Nic, self.nodes) } else { (DeviceKind::Gpu, self.node.gpus) };
        let mut network = DiGraph::<(), u64>::new();
        let (source, sink) = (network.add_node(()), network.add_node(()));
        let mut vertex = |id: DeviceId| match self.graph[id] {
            device if device.kind != side => network.add_node(()),
            device if device.node.filter(|_| self.nodes > 1).unwrap_or(device.index) < whole / 2 => source,
            _ => sink,
        };
        let vertices: Vec<DeviceId> = self.graph.node_indices().map(&mut vertex).collect();
        for link in self
            .graph
            .edge_references()
            .filter(|link| (link.weight().kind >= LinkKind::Nic) == (self.nodes > 1))
        {
            let (from, to) = (vertices[link.source().index()], vertices[link.target().index()]);
            if from != to && from != sink && to != source {
                network.add_edge(from, to, (link.weight().bandwidth.0 / MEGABYTE).round().min(1e12) as u64);
            }
        }
        Rate(dinics(&network, source, sink).0 as f64 * MEGABYTE)
    }

    /// The first node's matrix as `nvidia-smi topo -m` gives it: the devices' names, GPUs first,
    /// and a row of labels for each.
    pub fn matrix(&self) -> (Vec<String>, Vec<Vec<String>>) {
        let mut labels = self.node.labels();
        let names: Vec<String> =
            self.node.graph.node_weights().take(labels.len()).map(|device| device.short_name()).collect();
        for (pair, label) in &self.spec.node.paths {
            if let Some((a, b)) = self.pair_named(pair) {
                (labels[a][b], labels[b][a]) = (label.to_uppercase(), label.to_uppercase());
            }
        }
        (names, labels)
    }

    /// The matrix positions of a pair such as `gpu0-nic1`.
    pub(super) fn pair_named(&self, pair: &str) -> Option<(usize, usize)> {
        let position = |name: &str| {
            let device = super::Device::named(name).filter(|device| device.kind <= DeviceKind::Nic)?;
            self.node.find(device.kind, device.index).map(DeviceId::index)
        };
        let (a, b) = pair.split_once('-')?;
        position(a).zip(position(b))
    }
}
