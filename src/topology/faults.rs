//! Slow and dead parts, and which NICs can still reach the rest of the cluster.

use std::collections::HashMap;

use petgraph::unionfind::UnionFind;
use petgraph::visit::EdgeRef;

use super::Topology;
use super::graph::{Device, DeviceId, DeviceKind, LinkId, reverse};
use super::spec::FaultSpec;
use crate::error::{Error, Result};

const MOST_FAULTS: usize = 10_000;

impl Topology {
    pub(super) fn apply_faults(&mut self, faults: &[FaultSpec]) -> Result<()> {
        if faults.len() > MOST_FAULTS {
            return Err(Error::new(format!("a topology may have {MOST_FAULTS} faults"))
                .fix("list fewer")
                .key("faults"));
        }
        let mut faults = faults.iter().enumerate();
        faults.try_for_each(|(position, fault)| {
            self.apply_fault(fault).map_err(|e| e.key(format!("faults.{position}")))
        })
    }

    fn apply_fault(&mut self, fault: &FaultSpec) -> Result<()> {
        let speed = fault.speed.unwrap_or(0.0);
        if speed != 0.0 && !(1e-6..=1.0).contains(&speed) {
            return Err(Error::new(format!("{speed} is not a share of full speed"))
                .fix("give 0 (dead) to 1 (healthy)"));
        }
        let mut peers = fault.to.as_deref().map(|to| self.devices_named(to)).transpose()?;
        peers.iter_mut().for_each(|peers| peers.sort());
        let mut links: Vec<LinkId> = Vec::new();
        for device in self.devices_named(&fault.at)? {
            match (self.graph[device], &peers) {
                (Device { kind: DeviceKind::Gpu, index, node: Some(node) }, None) => {
                    *self.gpu_speeds.entry((node, index)).or_insert(1.0) *= speed;
                }
                _ => {
                    let hit =
                        |to: DeviceId| peers.as_ref().is_none_or(|peers| peers.binary_search(&to).is_ok());
                    links.extend(
                        self.graph.edges(device).filter(|link| hit(link.target())).map(|link| link.id()),
                    );
                }
            }
        }
        if let (Some(to), true) = (&fault.to, links.is_empty()) {
            let first = self.devices_named(&fault.at)?[0];
            let neighbours: Vec<String> =
                self.graph.neighbors(first).take(4).map(|id| self.device_name(id)).collect();
            return Err(Error::new(format!("no link joins `{}` and `{to}`", fault.at))
                .fix(format!("name a neighbour, such as {}", neighbours.join(", "))));
        }
        for link in links.into_iter().flat_map(|link| [link, reverse(link)]) {
            self.graph[link].bandwidth = self.graph[link].bandwidth * speed;
            self.has_faulty_links = true;
        }
        Ok(())
    }

    /// A switch, one node's device, or a device of every node. Never empty.
    fn devices_named(&self, name: &str) -> Result<Vec<DeviceId>> {
        let in_node =
            |name: &str| Device::named(name).and_then(|device| self.node.find(device.kind, device.index));
        let switches = self.nodes as usize * self.node.graph.node_count()..self.graph.node_count();
        let switch =
            || switches.map(DeviceId::new).find(|&id| self.device_name(id).eq_ignore_ascii_case(name));
        let on_host =
            name.rsplit_once('.').and_then(|(host, device)| Some((self.node_named(host)?, in_node(device)?)));
        match (on_host, in_node(name)) {
            (Some((node, device)), _) => Ok(vec![self.device_of(node, device)]),
            (_, Some(device)) => Ok((0..self.nodes).map(|node| self.device_of(node, device)).collect()),
            _ => switch().map(|switch| vec![switch]).ok_or_else(|| {
                let last = self.device_name(DeviceId::new(self.graph.node_count() - 1));
                Error::new(format!("there is no device `{name}`"))
                    .fix(format!("name one as in `{}` or `{last}`", self.device_name(DeviceId::new(0))))
            }),
        }
    }

    /// Sorts NICs into planes: parts of the fabric that hold together. Only planes that reach as
    /// many nodes as any does are kept, so any two nodes with a usable NIC can talk.
    pub(super) fn find_planes(&mut self) {
        let Some(fabric) = &self.fabric else { return };
        let mut parts = UnionFind::new(self.graph.node_count());
        for link in self
            .graph
            .edge_references()
            .filter(|link| link.weight().kind.is_between_switches() && link.weight().is_alive())
        {
            parts.union(link.source().index() as u32, link.target().index() as u32);
        }
        let alive = fabric.ports.iter().map(|port| port.filter(|port| self.graph[port.link].is_alive()));
        let planes: Vec<Option<u32>> = alive
            .map(|port| Some(parts.find_mut(fabric.leaves[port?.leaf as usize].device.index() as u32)))
            .collect();
        let mut reached: HashMap<u32, Vec<usize>> = HashMap::new();
        for (node, nics) in planes.chunks(self.node.nics as usize).enumerate() {
            for &plane in nics.iter().flatten() {
                let nodes = reached.entry(plane).or_default();
                if nodes.last() != Some(&node) {
                    nodes.push(node);
                }
            }
        }
        let widest = reached.values().max_by(|a, b| a.len().cmp(&b.len()).then(b.cmp(a))).cloned();
        reached.retain(|_, nodes| Some(&*nodes) == widest.as_ref());
        self.planes =
            planes.into_iter().map(|plane| plane.filter(|plane| reached.contains_key(plane))).collect();
    }

    /// Refuses nodes that cannot reach the rest, naming them.
    pub fn check_reachable(&self, nodes: impl IntoIterator<Item = u32>) -> Result<()> {
        let cut_off = |node: &u32| (0..self.node.nics).all(|nic| self.plane(*node, nic).is_none());
        let names: Vec<String> = nodes.into_iter().filter(cut_off).map(|node| self.host_name(node)).collect();
        let who = match names.len() {
            0 => return Ok(()),
            1 => format!("{} is", names[0]),
            2..=6 => format!("{} are", names.join(", ")),
            count => format!("{} and {} more are", names[..4].join(", "), count - 4),
        };
        let fix = if self.has_faulty_links {
            "repair a fault, or leave these nodes out with --hosts"
        } else {
            "add the missing links"
        };
        Err(Error::new(format!("the fabric is disconnected: {who} cut off from the other nodes")).fix(fix))
    }
}
