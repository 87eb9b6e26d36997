//! The wiring of one node, from the short form or from a list of links.

use petgraph::visit::EdgeRef;

use super::graph::{Device, DeviceId, DeviceKind, Graph, Link, LinkKind, join};
use super::spec::{LinkSpec, NodeSpec, bounded};
use super::{board, hostlist};
use crate::catalog::{Board, Cpu, Family, Gpu, LinkSheets};
use crate::error::{Error, Result};
use crate::units::{Rate, Time};

const MOST_GPUS: u32 = 72;
const MOST_NICS: u32 = 128;
const MOST_DEVICES_OF_A_KIND: u32 = 128;
const MOST_LINKS: usize = 8192;

/// One node. Its graph starts with the GPUs, then the NICs.
#[derive(Clone, Debug)]
pub struct Node {
    pub graph: Graph,
    pub gpu: Gpu,
    pub gpus: u32,
    pub nics: u32,
    pub nic_bandwidth: Option<Rate>,
    pub board: Board,
    pub cpu: Cpu,
    pub p2p: bool,
    pub gdr: bool,
    pub acs: bool,
}

impl Node {
    pub(super) fn build(spec: &NodeSpec, gpu: Gpu, on_fabric: bool) -> Result<Self> {
        let gpus = bounded("node.gpus", Some(spec.gpus), 0, 1..=MOST_GPUS)?;
        let listed = listed_links(&spec.links)?;
        let ends = || listed.iter().flat_map(|link| [link.a, link.b]);
        let listed_nics = ends().filter(|end| end.kind == DeviceKind::Nic).map(|nic| nic.index + 1).max();
        let usual_nics = listed_nics.unwrap_or(if on_fabric { gpus } else { 0 });
        let nics = bounded("node.nics", spec.nics, usual_nics, 0..=MOST_NICS)?;
        let is_grace = gpu.host_link.is_some();
        let mut node = Self {
            graph: Graph::new(),
            gpus,
            nics,
            nic_bandwidth: spec.nic_bandwidth,
            board: spec.interconnect.unwrap_or(gpu.board),
            cpu: spec.cpu.unwrap_or(if is_grace { Cpu::Arm } else { Cpu::Intel }),
            p2p: spec.p2p.unwrap_or(!gpu.geforce),
            gdr: spec.gdr.unwrap_or(!gpu.geforce),
            acs: spec.acs.unwrap_or(false),
            gpu,
        };
        for (kind, count) in [(DeviceKind::Gpu, gpus), (DeviceKind::Nic, nics)] {
            (0..count).for_each(|index| _ = node.device(kind, index));
        }
        let (among_gpus, to_host): (Vec<_>, Vec<_>) = listed.into_iter().partition(Listed::is_among_gpus);
        if !among_gpus.is_empty() && spec.interconnect.is_none() {
            let has_switch = among_gpus.iter().any(|link| link.b.kind == DeviceKind::NvSwitch);
            node.board = if has_switch { Board::NvSwitch } else { Board::Mesh };
        }
        let mut wiring =
            Wiring::new(spec, &mut node, to_host.iter().any(|link| link.a.kind == DeviceKind::Nic))?;
        if among_gpus.is_empty() {
            wiring.usual_board()?;
        }
        if to_host.is_empty() {
            wiring.usual_tree()?;
        }
        among_gpus.iter().chain(&to_host).try_for_each(|link| wiring.add_listed(link))?;
        wiring.plug_in_unlisted_nics();
        node.check_connected()?;
        Ok(node)
    }

    pub fn gpu_id(&self, gpu: u32) -> DeviceId {
        DeviceId::new(gpu as usize)
    }

    pub fn nic_id(&self, nic: u32) -> DeviceId {
        DeviceId::new((self.gpus + nic) as usize)
    }

    pub fn find(&self, kind: DeviceKind, index: u32) -> Option<DeviceId> {
        self.graph.node_indices().find(|&id| (self.graph[id].kind, self.graph[id].index) == (kind, index))
    }

    fn device(&mut self, kind: DeviceKind, index: u32) -> DeviceId {
        self.find(kind, index).unwrap_or_else(|| self.graph.add_node(Device { kind, index, node: None }))
    }

    /// All of one GPU's NVLinks together.
    pub fn nvlink_bandwidth(&self, gpu: u32) -> Rate {
        let links = self.graph.edges(self.gpu_id(gpu)).filter(|link| link.weight().kind == LinkKind::NvLink);
        Rate(links.map(|link| link.weight().bandwidth.0).sum())
    }

    fn check_connected(&self) -> Result<()> {
        let Some(cpu) = self.graph.node_indices().find(|&id| self.graph[id].kind == DeviceKind::Cpu) else {
            return Err(Error::new("the node has no CPU")
                .fix("link its PCIe tree to `cpu0`")
                .key("node.links"));
        };
        let reach = self.host_paths(cpu, &|_| true);
        let apart = self
            .graph
            .node_indices()
            .find(|&id| self.graph[id].kind != DeviceKind::NvSwitch && reach[id.index()].is_none());
        match apart.map(|id| self.graph[id].short_name()) {
            Some(name) => Err(Error::new(format!(
                "the node is disconnected: no PCIe path joins {name} to {}",
                self.graph[cpu].short_name()
            ))
            .fix(format!("add a link from `{name}` to a CPU or to a PCIe switch under one"))
            .key("node.links")),
            None => Ok(()),
        }
    }
}

/// One pair of a [`LinkSpec`], with the ends in the order of their kinds.
struct Listed<'a> {
    a: Device,
    b: Device,
    spec: &'a LinkSpec,
    key: String,
}

impl Listed<'_> {
    fn is_among_gpus(&self) -> bool {
        self.a.kind == DeviceKind::Gpu && matches!(self.b.kind, DeviceKind::Gpu | DeviceKind::NvSwitch)
    }
}

fn listed_links(specs: &[LinkSpec]) -> Result<Vec<Listed<'_>>> {
    let mut listed = Vec::new();
    for (position, spec) in specs.iter().enumerate() {
        let key = format!("node.links.{position}");
        let from = devices(&spec.from).map_err(|error| error.key(format!("{key}.from")))?;
        let to = devices(&spec.to).map_err(|error| error.key(format!("{key}.to")))?;
        if listed.len() + from.len() * to.len() > MOST_LINKS {
            return Err(Error::new(format!("a node may have {MOST_LINKS} links"))
                .fix("give parallel links a `count`")
                .key(key));
        }
        let first = listed.len();
        for (&a, &b) in from.iter().flat_map(|a| to.iter().map(move |b| (a, b))).filter(|(a, b)| a != b) {
            let (a, b) = if (a.kind, a.index) < (b.kind, b.index) { (a, b) } else { (b, a) };
            if !listed[first..].iter().any(|link: &Listed<'_>| (link.a, link.b) == (a, b)) {
                listed.push(Listed { a, b, spec, key: key.clone() });
            }
        }
    }
    Ok(listed)
}

fn devices(list: &str) -> Result<Vec<Device>> {
    let in_a_node = |device: &Device| match device.kind {
        DeviceKind::NvSwitch => device.index == 0,
        kind => kind < DeviceKind::NvSwitch && device.index < MOST_DEVICES_OF_A_KIND,
    };
    let device = |name: &String| {
        Device::named(name).filter(in_a_node).ok_or_else(|| {
            Error::new(format!("`{name}` is not a device of a node"))
                .fix("name devices gpu0, nic0, cpu0, bridge0 or pcie0, numbered from 0; a board's NVSwitches are together nvswitch0")
        })
    };
    hostlist::expand(list)?.iter().map(device).collect()
}

/// Adds links to a node, each with the usual figures for its ends.
struct Wiring<'a> {
    spec: &'a NodeSpec,
    node: &'a mut Node,
    lists_nics: bool,
    lane: Rate,
    lanes: u32,
}

impl<'a> Wiring<'a> {
    fn new(spec: &'a NodeSpec, node: &'a mut Node, lists_nics: bool) -> Result<Self> {
        let generations = &LinkSheets::get().pcie_lane;
        let newest = generations.len() as u32;
        let generation =
            bounded("node.pcie_generation", spec.pcie_generation, node.gpu.pcie_generation, 1..=newest)?;
        let lanes = bounded("node.pcie_lanes", spec.pcie_lanes, 16, 1..=32)?;
        Ok(Self { spec, node, lists_nics, lane: generations[generation as usize - 1], lanes })
    }

    fn nvlink_latency(&self) -> Time {
        self.spec.link_latency.unwrap_or(LinkSheets::get().nvlink_latency)
    }

    /// The link that usually joins two kinds of device, given in the order of `DeviceKind`.
    fn usual_link(&self, a: DeviceKind, b: DeviceKind) -> Option<Link> {
        use DeviceKind::{Cpu, Gpu, HostBridge, Nic, NvSwitch, PcieSwitch};
        let sheets = LinkSheets::get();
        let grace_link = self.node.gpu.host_link;
        // Grace reaches its NICs at full rate, as a switch would.
        let into_cpu = [a, b].iter().any(|end| matches!(end, Cpu | HostBridge)) && grace_link.is_none();
        let kind = if into_cpu { LinkKind::PcieRoot } else { LinkKind::Pcie };
        let slot = Link::new(kind, self.lane * 16.0, sheets.pcie_latency);
        Some(match (a, b) {
            (Gpu, Gpu | NvSwitch) => Link::new(
                LinkKind::NvLink,
                self.node.gpu.link_rate.unwrap_or_default(),
                self.nvlink_latency(),
            ),
            (Gpu, Cpu) if grace_link.is_some() => {
                Link::new(LinkKind::Coherent, grace_link?, sheets.socket_latency)
            }
            (Gpu, Cpu | HostBridge | PcieSwitch) => {
                let is_the_board = self.node.board == Board::Pcie;
                let bandwidth = self
                    .spec
                    .link_bandwidth
                    .filter(|_| is_the_board)
                    .unwrap_or(self.lane * f64::from(self.lanes));
                Link::new(
                    kind,
                    bandwidth,
                    self.spec.link_latency.filter(|_| is_the_board).unwrap_or(slot.latency),
                )
            }
            // A NIC is sold with a slot that can feed it.
            (Nic, Cpu | HostBridge | PcieSwitch) => {
                let enough = self
                    .node
                    .nic_bandwidth
                    .filter(|_| self.spec.pcie_generation.is_none())
                    .unwrap_or_default()
                    * 1.25;
                Link { bandwidth: Rate(slot.bandwidth.0.max(enough.0)), ..slot }
            }
            (Cpu, Cpu) => {
                let bandwidth = self.spec.socket_bandwidth.unwrap_or(sheets.socket_bandwidth[&self.node.cpu]);
                Link::new(LinkKind::Socket, bandwidth, sheets.socket_latency)
            }
            (Cpu, HostBridge) => Link::new(LinkKind::Coherent, slot.bandwidth * 8.0, Time::ZERO),
            (Cpu | HostBridge | PcieSwitch, PcieSwitch) => slot,
            _ => return None,
        })
    }

    fn add_usual(&mut self, a: (DeviceKind, u32), b: (DeviceKind, u32)) {
        let link = self.usual_link(a.0, b.0).expect("the usual tree has only usual links");
        let (a, b) = (self.node.device(a.0, a.1), self.node.device(b.0, b.1));
        join(&mut self.node.graph, a, b, link);
    }

    fn add_listed(&mut self, listed: &Listed<'_>) -> Result<()> {
        let Listed { a, b, spec, key } = listed;
        let blame = |cause: String, fix: &str| Error::new(cause).fix(fix).key(key);
        for end in [a, b].into_iter().filter(|end| end.kind <= DeviceKind::Nic) {
            if self.node.find(end.kind, end.index).is_none() {
                let cause = format!("the node has no {}", end.short_name());
                return Err(blame(
                    cause,
                    "devices are numbered from 0; raise `gpus` or `nics`, or correct the name",
                ));
            }
        }
        let usual = self.usual_link(a.kind, b.kind).ok_or_else(|| {
            let cause = format!("{} cannot be wired to {}", a.short_name(), b.short_name());
            blame(
                cause,
                "join GPUs to GPUs or nvswitch0, and the rest through a PCIe switch, a bridge or a CPU",
            )
        })?;
        let count = bounded(&format!("{key}.count"), spec.count, 1, 1..=1024)?;
        let (bandwidth, latency) =
            (spec.bandwidth.unwrap_or(usual.bandwidth), spec.latency.unwrap_or(usual.latency));
        let link = Link::new(usual.kind, bandwidth, latency).times(count);
        if !link.is_alive() {
            return Err(blame(
                format!("the {} has no NVLink", self.node.gpu.name),
                "give the link a `bandwidth`, or name another GPU",
            ));
        }
        let (from, to) = (self.node.device(a.kind, a.index), self.node.device(b.kind, b.index));
        if self.node.graph.contains_edge(from, to) {
            let cause = format!("{} and {} are linked twice", a.short_name(), b.short_name());
            return Err(blame(
                cause,
                "a link goes both ways, so list it once; give parallel links a `count`",
            ));
        }
        join(&mut self.node.graph, from, to, link);
        Ok(())
    }

    fn usual_board(&mut self) -> Result<()> {
        let Node { board, gpus, ref gpu, .. } = *self.node;
        let pairs = board::links(board, gpus, gpu.links.max(1), gpu.family.is_amd())?;
        let per_link = self
            .spec
            .link_bandwidth
            .map(|total| total * f64::from(gpu.links.max(1)).recip())
            .or(gpu.link_rate);
        for (a, b, links) in pairs {
            let per_link = per_link.ok_or_else(|| {
                Error::new(format!(
                    "the {} has no NVLink, so it cannot sit on a {board} board",
                    self.node.gpu.name
                ))
                .fix("write `interconnect = \"pcie\"`, or give `link_bandwidth`")
                .key("node.interconnect")
            })?;
            let link = Link {
                count: (links as u32).max(1),
                ..Link::new(LinkKind::NvLink, per_link * links, self.nvlink_latency())
            };
            let other = b.map_or((DeviceKind::NvSwitch, 0), |b| (DeviceKind::Gpu, b));
            let (a, b) = (self.node.gpu_id(a), self.node.device(other.0, other.1));
            join(&mut self.node.graph, a, b, link);
        }
        Ok(())
    }

    fn usual_tree(&mut self) -> Result<()> {
        use DeviceKind::{Cpu, Gpu, Nic, PcieSwitch};
        let Node { gpus, nics, board, ref gpu, .. } = *self.node;
        let is_grace = gpu.host_link.is_some();
        let (usual_sockets, usual_per_switch) = match (is_grace, board) {
            (true, _) if gpu.family == Family::Hopper => (gpus, 0),
            (true, _) => (gpus.div_ceil(2), 0),
            (false, Board::Pcie | Board::BridgedPairs) => (if gpus > 4 { 2 } else { 1 }, 0),
            (false, _) => (
                if gpus > 4 { 2 } else { 1 },
                if gpu.pcie_generation >= 5 && (nics == 0 || nics >= gpus) { 1 } else { 2 },
            ),
        };
        let sockets = bounded("node.sockets", self.spec.sockets, usual_sockets, 1..=MOST_GPUS)?;
        let per_switch =
            bounded("node.gpus_per_switch", self.spec.gpus_per_switch, usual_per_switch, 0..=MOST_GPUS)?;
        let switches = if per_switch == 0 { 0 } else { gpus.div_ceil(per_switch) };
        let parent = |gpu: u32, on_cpu: bool| match gpu.checked_div(per_switch) {
            Some(switch) if !on_cpu => (PcieSwitch, switch),
            Some(switch) => (Cpu, switch * sockets / switches),
            None => (Cpu, gpu * sockets / gpus),
        };
        (0..gpus).for_each(|gpu| self.add_usual((Gpu, gpu), parent(gpu, false)));
        let on_cpu = self.spec.nics_on_cpu.unwrap_or(false);
        (0..nics).for_each(|nic| self.add_usual((Nic, nic), parent(nic * gpus / nics, on_cpu)));
        (0..switches)
            .for_each(|switch| self.add_usual(parent(switch * per_switch, true), (PcieSwitch, switch)));
        for a in 0..sockets {
            (a + 1..sockets).for_each(|b| self.add_usual((Cpu, a), (Cpu, b)));
        }
        Ok(())
    }

    /// A listed PCIe tree that names no NIC gets them beside its GPUs, so it can join a fabric.
    fn plug_in_unlisted_nics(&mut self) {
        for nic in (0..self.node.nics).filter(|_| !self.lists_nics).collect::<Vec<_>>() {
            let (graph, gpu) = (&self.node.graph, self.node.gpu_id(nic * self.node.gpus / self.node.nics));
            let parent = graph
                .edges(gpu)
                .find(|link| link.weight().kind != LinkKind::NvLink)
                .map(|link| graph[link.target()]);
            if let Some(parent) = parent.filter(|_| graph.edges(self.node.nic_id(nic)).next().is_none()) {
                self.add_usual((DeviceKind::Nic, nic), (parent.kind, parent.index));
            }
        }
    }
}
