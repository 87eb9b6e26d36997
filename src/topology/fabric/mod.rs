//! The network between nodes: its switches and cables, and what routing needs to know of them.

mod custom;
mod dragonfly;
mod fat_tree;

use super::graph::{Device, DeviceId, DeviceKind, Graph, Link, LinkId, LinkKind, join};
use super::hostlist;
use super::node::Node;
use super::spec::{FabricKind, FabricSpec, Routing, bounded};
use crate::catalog::{LinkSheets, Technology};
use crate::error::{Error, Result};
use crate::units::{Rate, Time};

pub const MOST_GPUS: u32 = 1 << 18;
const MOST_LINKS: usize = 8 << 20;

#[derive(Clone, Debug)]
pub struct Fabric {
    pub kind: FabricKind,
    pub technology: Technology,
    pub routing: Routing,
    /// How many SHARP reductions a switch can stream at once; `None` without SHARP.
    pub sharp_trees: Option<u32>,
    pub oversubscription: f64,
    pub radix: u32,
    pub tiers: u32,
    /// 1 if the fabric is not rail-optimised.
    pub rails: u32,
    /// The mean share of links between switches that other jobs take from this one.
    pub background: f64,
    pub jitter: Time,
    /// Each NIC's cable, by node and then NIC.
    pub ports: Vec<Option<Port>>,
    pub leaves: Vec<Leaf>,
    /// For each pod or group, its links to the core or to other groups.
    pub group_uplinks: Vec<Vec<LinkId>>,
    /// The switches are the graph's last devices, from this one on.
    pub first_switch: usize,
    /// A custom fabric's names for them.
    pub(super) switch_names: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Port {
    /// From the NIC to the leaf.
    pub link: LinkId,
    pub leaf: u32,
}

#[derive(Clone, Debug)]
pub struct Leaf {
    pub device: DeviceId,
    pub group: u32,
    /// To the spines; on a dragonfly, to the group's other switches.
    pub uplinks: Vec<LinkId>,
}

/// The nodes' names, if the file gives them, and how many nodes there are.
pub(super) fn hosts(spec: &FabricSpec, node: &Node) -> Result<(Vec<String>, u32)> {
    let names =
        spec.hosts.as_deref().map_or(Ok(Vec::new()), hostlist::expand).map_err(|e| e.key("fabric.hosts"))?;
    let mut seen = std::collections::HashSet::new();
    if let Some(twice) = names.iter().find(|name| !seen.insert(name.to_lowercase())) {
        return Err(Error::new(format!("`{twice}` is listed twice"))
            .fix("name each host once")
            .key("fabric.hosts"));
    }
    let listed = names.len() as u32;
    let nodes = match spec.nodes {
        Some(nodes) if listed > 0 && nodes != listed => {
            let error = Error::new(format!("`nodes` is {nodes}, but `hosts` lists {listed}"));
            return Err(error
                .fix("leave `nodes` out; a fabric written link by link cannot be resized")
                .key("fabric.nodes"));
        }
        None if listed == 0 => {
            return Err(Error::new("the fabric does not say how many nodes it has")
                .fix("add `nodes = 64`, or pass --set nodes=64")
                .key("fabric"));
        }
        nodes => nodes.unwrap_or(listed),
    };
    let most = (MOST_GPUS / node.gpus)
        .min(4 * MOST_GPUS / node.nics.max(1))
        .min((MOST_LINKS / node.graph.edge_count()) as u32);
    Ok((names, bounded("fabric.nodes", Some(nodes), 0, 1..=most)?))
}

/// A fabric being laid out over nodes that are already in the graph.
struct Builder<'a> {
    spec: &'a FabricSpec,
    node: &'a Node,
    nodes: u32,
    graph: &'a mut Graph,
    fabric: Fabric,
    nic_link: Link,
    switch_link: Link,
}

pub(super) fn build(
    spec: &FabricSpec,
    node: &Node,
    nodes: u32,
    hosts: &[String],
    graph: &mut Graph,
) -> Result<Fabric> {
    let technology = spec.technology.unwrap_or(Technology::InfiniBand);
    let sheet = &LinkSheets::get().fabric[&technology];
    let port = port_rate(node)?;
    let switch_rate = spec.link_bandwidth.unwrap_or(port);
    let kind =
        spec.kind.unwrap_or(if spec.links.is_empty() { FabricKind::FatTree } else { FabricKind::Custom });
    if (kind == FabricKind::Custom) == spec.links.is_empty() {
        let error = Error::new("a fabric has `links` if it is custom, and not otherwise");
        return Err(error
            .fix("write `kind = \"custom\"` with [[fabric.links]], or another kind without")
            .key("fabric.kind"));
    }
    let radix = bounded("fabric.radix", spec.radix, sheet.radix(switch_rate), 4..=4096)?;
    let shared = !spec.isolated.unwrap_or(false);
    let fabric = Fabric {
        kind,
        technology,
        routing: spec.routing.unwrap_or_default(),
        sharp_trees: sharp_trees(spec, technology, port, radix)?,
        oversubscription: spec.oversubscription.map_or(1.0, |ratio| ratio.0),
        radix,
        tiers: 1,
        rails: rails(spec, node, sheet.rail_optimized && kind == FabricKind::FatTree)?,
        background: background(spec)? * f64::from(shared),
        jitter: spec.jitter.filter(|_| shared).unwrap_or_default(),
        ports: vec![None; (nodes * node.nics) as usize],
        leaves: Vec::new(),
        group_uplinks: Vec::new(),
        first_switch: graph.node_count(),
        switch_names: Vec::new(),
    };
    let nic_link = Link::new(LinkKind::Nic, port, spec.nic_latency.unwrap_or(sheet.nic_latency));
    let switch_link =
        Link::new(LinkKind::Uplink, switch_rate, spec.link_latency.unwrap_or(sheet.link_latency));
    let mut builder = Builder { spec, node, nodes, graph, fabric, nic_link, switch_link };
    match kind {
        FabricKind::FatTree => builder.fat_tree()?,
        FabricKind::Dragonfly => builder.dragonfly()?,
        FabricKind::DragonflyPlus => builder.dragonfly_plus()?,
        FabricKind::Custom => builder.custom(hosts)?,
    }
    Ok(builder.fabric)
}

fn port_rate(node: &Node) -> Result<Rate> {
    if node.nics == 0 {
        return Err(Error::new("a node on a fabric needs a NIC")
            .fix("set `nics` to 1 or more")
            .key("node.nics"));
    }
    node.nic_bandwidth.ok_or_else(|| {
        Error::new("the node is on a fabric, but its NICs have no rate")
            .fix("add `nic_bandwidth = \"400Gb/s\"` under [node], or pass --fabric ndr")
            .key("node")
    })
}

fn sharp_trees(spec: &FabricSpec, technology: Technology, port: Rate, radix: u32) -> Result<Option<u32>> {
    if spec.sharp != Some(true) {
        return Ok(None);
    }
    if technology != Technology::InfiniBand {
        let error =
            Error::new(format!("SHARP is a feature of InfiniBand switches, and this fabric is {technology}"));
        return Err(error.fix("set `sharp = false`, or `technology = \"infiniband\"`").key("fabric.sharp"));
    }
    // NVIDIA's manuals: one streaming tree a port from NDR on, two a switch before.
    let usual = if port.gb_s() >= 50.0 { radix } else { 2 };
    bounded("fabric.sharp_trees", spec.sharp_trees, usual, 1..=4096).map(Some)
}

fn rails(spec: &FabricSpec, node: &Node, usual: bool) -> Result<u32> {
    if !spec.rail_optimized.unwrap_or(usual || spec.rails.is_some()) {
        return Ok(1);
    }
    let one_a_gpu = if node.nics.is_multiple_of(node.gpus) { node.gpus } else { node.nics };
    let rails = bounded("fabric.rails", spec.rails, one_a_gpu, 1..=node.nics)?;
    if !node.nics.is_multiple_of(rails) {
        let error = Error::new(format!("{} NICs cannot be dealt evenly to {rails} rails", node.nics));
        return Err(error.fix("give a number of rails that divides `nics`").key("fabric.rails"));
    }
    Ok(rails)
}

fn background(spec: &FabricSpec) -> Result<f64> {
    let share = spec.background.unwrap_or(0.0);
    if (0.0..=0.95).contains(&share) {
        return Ok(share);
    }
    Err(Error::new(format!("{share} is not a possible background load"))
        .fix("give a share from 0 to 0.95")
        .key("fabric.background"))
}

impl Builder<'_> {
    fn add_switches(&mut self, kind: DeviceKind, first: u32, count: u32) -> Vec<DeviceId> {
        (first..first + count).map(|index| self.graph.add_node(Device { kind, index, node: None })).collect()
    }

    fn plug(&mut self, node: u32, nic: u32, leaf: u32, link: Link) {
        let from =
            DeviceId::new(node as usize * self.node.graph.node_count() + self.node.nic_id(nic).index());
        let link = join(self.graph, from, self.fabric.leaves[leaf as usize].device, link);
        self.fabric.ports[(node * self.node.nics + nic) as usize] = Some(Port { link, leaf });
    }

    /// How many nodes share a set of leaves that have `ports` ports for NICs each.
    fn nodes_per_leaf(&self, ports: u32) -> Result<u32> {
        let usual = (ports / (self.node.nics / self.fabric.rails)).max(1);
        Ok(bounded("fabric.nodes_per_leaf", self.spec.nodes_per_leaf, usual, 1..=4096)?.min(self.nodes))
    }

    /// How many sets of leaves make a pod or group that usually has `leaves` leaves.
    fn units_per_group(&self, nodes_per_leaf: u32, leaves: u32) -> Result<u32> {
        let usual = (leaves / self.fabric.rails).max(1) * nodes_per_leaf;
        Ok(bounded("fabric.nodes_per_group", self.spec.nodes_per_group, usual, 1..=MOST_GPUS)?
            .div_ceil(nodes_per_leaf))
    }

    /// Adds the leaves, one a rail for every `nodes_per_leaf` nodes, and plugs in every NIC.
    fn add_leaves(&mut self, nodes_per_leaf: u32, units_per_group: u32) {
        let (rails, units) = (self.fabric.rails, self.nodes.div_ceil(nodes_per_leaf));
        for (leaf, device) in (0..).zip(self.add_switches(DeviceKind::Leaf, 0, units * rails)) {
            self.fabric.leaves.push(Leaf {
                device,
                group: leaf / rails / units_per_group,
                uplinks: Vec::new(),
            });
        }
        self.fabric.group_uplinks = vec![Vec::new(); units.div_ceil(units_per_group) as usize];
        for node in 0..self.nodes {
            for nic in 0..self.node.nics {
                self.plug(
                    node,
                    nic,
                    node / nodes_per_leaf * rails + nic * rails / self.node.nics,
                    self.nic_link,
                );
            }
        }
    }

    /// What a full leaf can take from its NICs.
    fn leaf_bandwidth(&self, nodes_per_leaf: u32) -> Rate {
        self.nic_link.bandwidth * f64::from(nodes_per_leaf * (self.node.nics / self.fabric.rails))
    }

    /// How many switch-to-switch cables it takes to carry `bandwidth`.
    fn cables(&self, bandwidth: Rate) -> u32 {
        ((bandwidth.0 / self.switch_link.bandwidth.0 - 1e-9).ceil() as u32).clamp(1, 4096)
    }

    /// Parallel cables that together carry exactly `bandwidth`.
    fn bundle(&self, kind: LinkKind, bandwidth: Rate) -> Link {
        Link { kind, bandwidth, count: self.cables(bandwidth), ..self.switch_link }
    }

    fn check_room(&self, links: usize) -> Result<()> {
        if self.graph.edge_count() + 2 * links > 2 * MOST_LINKS {
            let error = Error::new(format!("this fabric would have over {MOST_LINKS} links"));
            return Err(error.fix("put more nodes on a leaf, or fewer in a group").key("fabric"));
        }
        Ok(())
    }

    /// Gives each group `count` spines, with every leaf's `uplink` bandwidth dealt evenly to them.
    fn add_spines(&mut self, count: u32, uplink: Rate) -> Result<Vec<Vec<DeviceId>>> {
        self.check_room(self.fabric.leaves.len() * count as usize)?;
        let groups = 0..self.fabric.group_uplinks.len() as u32;
        let spines: Vec<_> =
            groups.map(|group| self.add_switches(DeviceKind::Spine, group * count, count)).collect();
        let link = self.bundle(LinkKind::Uplink, uplink * f64::from(count).recip());
        for leaf in &mut self.fabric.leaves {
            leaf.uplinks = spines[leaf.group as usize]
                .iter()
                .map(|&spine| join(self.graph, leaf.device, spine, link))
                .collect();
        }
        Ok(spines)
    }
}
