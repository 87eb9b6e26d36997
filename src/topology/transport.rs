//! The routes that data takes inside a node: peer-to-peer or through host memory, straight to a
//! NIC or staged. Which of them is taken depends on the hardware and on a [`Policy`].

use petgraph::visit::EdgeRef;

use super::graph::{DeviceId, DeviceKind, LinkId, reverse};
use super::node::Node;
use super::paths::{Distance, Path};
use crate::names::named_enum;

named_enum! {
    /// How one GPU's data reaches another.
    pub enum Transport: "transport" {
        NvLink = "nvlink",
        /// Peer-to-peer over PCIe.
        P2p = "p2p",
        /// Through shared host memory.
        Shm = "shm",
        /// Over the network, with NICs reading and writing GPU memory.
        Gdr = "gdr",
        /// Over the network, staged in host memory.
        Staged = "staged",
    }
}

/// What the software allows.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// The farthest two GPUs may be and still use peer-to-peer.
    pub p2p_level: Distance,
    /// The farthest a NIC may be from a GPU and still reach its memory.
    pub gdr_level: Distance,
    /// Whether a GPU may send through an NVLink neighbour's NIC.
    pub pxn: bool,
    /// The NICs that may be used; `None` for all.
    pub nics: Option<Vec<u32>>,
    /// Whether the data is in host memory already, so that routes start and end at CPUs.
    pub from_host: bool,
}

/// A way through one node.
#[derive(Clone, Debug)]
pub struct Route {
    pub links: Path,
    pub transport: Transport,
    pub distance: Distance,
}

/// Every route of one node. A `None` is cut off.
#[derive(Debug)]
pub struct NodeRoutes {
    /// By sending and receiving GPU.
    pub peer: Vec<Vec<Option<Route>>>,
    /// By GPU and NIC.
    pub to_nic: Vec<Vec<Option<Route>>>,
    /// By GPU and NIC.
    pub from_nic: Vec<Vec<Option<Route>>>,
    /// For each GPU, the usable NICs nearest to it.
    pub near_nics: Vec<Vec<u32>>,
    /// For each GPU, the path to its CPU's memory.
    pub to_host: Vec<Option<Path>>,
    /// For each GPU, its link to the NVSwitch.
    pub to_nvswitch: Vec<Option<LinkId>>,
}

impl NodeRoutes {
    /// `alive` judges the links of the node's own graph, and `connected` its NICs.
    pub fn new(
        node: &Node,
        policy: &Policy,
        alive: &dyn Fn(LinkId) -> bool,
        connected: &dyn Fn(u32) -> bool,
    ) -> Self {
        let starts_routes = |id: DeviceId| node.graph[id].kind <= DeviceKind::Cpu;
        let finder = Finder {
            node,
            policy,
            host: node
                .graph
                .node_indices()
                .map(|id| if starts_routes(id) { node.host_paths(id, alive) } else { Vec::new() })
                .collect(),
            nvlink: (0..node.gpus).map(|gpu| node.nvlink_paths(node.gpu_id(gpu), alive)).collect(),
        };
        let usable = |nic: u32| connected(nic) && policy.nics.as_ref().is_none_or(|nics| nics.contains(&nic));
        let table = |columns: u32, cell: &dyn Fn(u32, u32) -> Option<Route>| -> Vec<Vec<Option<Route>>> {
            (0..node.gpus).map(|gpu| (0..columns).map(|other| cell(gpu, other)).collect()).collect()
        };
        let direct = table(node.nics, &|gpu, nic| finder.to_nic(gpu, nic).filter(|_| usable(nic)));
        let to_switch = |gpu: u32| {
            let mut links = node.graph.edges(node.gpu_id(gpu)).filter(|link| alive(link.id()));
            let link = links.find(|link| node.graph[link.target()].kind == DeviceKind::NvSwitch)?;
            (policy.p2p_level >= Distance::Nvl && !policy.from_host).then_some(link.id())
        };
        Self {
            peer: table(node.gpus, &|from, to| finder.peer(from, to)),
            to_nic: table(node.nics, &|gpu, nic| finder.relayed(gpu, nic, &direct)),
            from_nic: table(node.nics, &|gpu, nic| {
                let route = direct[gpu as usize][nic as usize].clone()?;
                Some(Route { links: route.links.into_iter().rev().map(reverse).collect(), ..route })
            }),
            near_nics: direct.iter().map(|routes| nearest(routes)).collect(),
            to_host: (0..node.gpus)
                .map(|gpu| finder.to_host(node.gpu_id(gpu)).map(|(_, path)| path.clone()))
                .collect(),
            to_nvswitch: (0..node.gpus).map(to_switch).collect(),
        }
    }
}

fn nearest(routes: &[Option<Route>]) -> Vec<u32> {
    let distance = |nic: &u32| routes[*nic as usize].as_ref().map(|route| route.distance);
    let best = routes.iter().flatten().map(|route| route.distance).min();
    (0..routes.len() as u32).filter(|nic| best.is_some() && distance(nic) == best).collect()
}

struct Finder<'a> {
    node: &'a Node,
    policy: &'a Policy,
    /// By first and last device.
    host: Vec<Vec<Option<Path>>>,
    nvlink: Vec<Vec<Option<Path>>>,
}

impl Finder<'_> {
    fn host_path(&self, from: DeviceId, to: DeviceId) -> Option<&Path> {
        self.host[from.index()][to.index()].as_ref()
    }

    /// A device's nearest CPU, and the path to it.
    fn to_host(&self, from: DeviceId) -> Option<(DeviceId, &Path)> {
        let cpus = self.node.graph.node_indices().filter(|&id| self.node.graph[id].kind == DeviceKind::Cpu);
        cpus.filter_map(|cpu| Some((cpu, self.host_path(from, cpu)?))).min_by_key(|(_, path)| path.len())
    }

    /// Up to the sender's CPU, and from there to `to`.
    fn by_way_of_host(&self, from: DeviceId, to: DeviceId) -> Option<Path> {
        let (cpu, up) = self.to_host(from)?;
        let up = if self.policy.from_host { &[][..] } else { up };
        Some([up, self.host_path(cpu, to)?].concat())
    }

    fn over_nvlink(&self, from: u32, to: u32) -> Option<Route> {
        let links = self.nvlink[from as usize][to as usize].clone().filter(|_| !self.policy.from_host)?;
        let distance = match self.node.passes(&links, DeviceKind::Gpu) {
            0 => Distance::Nvl,
            1 => Distance::Nvb,
            // Infinity Fabric routes in hardware over any number of dies.
            _ if self.node.gpu.family.is_amd() => Distance::Nvb,
            _ => return None,
        };
        (distance <= self.policy.p2p_level).then_some(Route { links, transport: Transport::NvLink, distance })
    }

    fn peer(&self, from: u32, to: u32) -> Option<Route> {
        self.over_nvlink(from, to).or_else(|| {
            let (from, to) = (self.node.gpu_id(from), self.node.gpu_id(to));
            let end = if self.policy.from_host { self.to_host(to)?.0 } else { to };
            let allowed = if self.node.p2p { self.policy.p2p_level } else { Distance::Loc };
            self.over_pcie(from, to, end, allowed, [Transport::P2p, Transport::Shm])
        })
    }

    fn to_nic(&self, gpu: u32, nic: u32) -> Option<Route> {
        let allowed = if self.node.gdr { self.policy.gdr_level } else { Distance::Loc };
        let nic = self.node.nic_id(nic);
        self.over_pcie(self.node.gpu_id(gpu), nic, nic, allowed, [Transport::Gdr, Transport::Staged])
    }

    /// Direct if the ends are no farther than `allowed`, else through host memory to `end`.
    fn over_pcie(
        &self,
        from: DeviceId,
        to: DeviceId,
        end: DeviceId,
        allowed: Distance,
        [direct, staged]: [Transport; 2],
    ) -> Option<Route> {
        let shortest = self.host_path(from, to)?;
        let distance = self.node.distance(shortest);
        let is_direct = distance <= allowed && !self.policy.from_host;
        let links =
            if is_direct && !self.node.acs { shortest.clone() } else { self.by_way_of_host(from, end)? };
        Some(Route { links, transport: if is_direct { direct } else { staged }, distance })
    }

    /// PXN: over NVLink to a GPU beside the NIC, when the sender's own path would cross a CPU.
    fn relayed(&self, gpu: u32, nic: u32, direct: &[Vec<Option<Route>>]) -> Option<Route> {
        let own = direct[gpu as usize][nic as usize].as_ref()?;
        // Starting from the NIC's number spreads NICs over the GPUs that share their switch.
        let relays =
            (0..self.node.gpus).map(|step| (nic * self.node.gpus / self.node.nics + step) % self.node.gpus);
        let through = relays.filter(|_| self.policy.pxn && own.distance > Distance::Pxn).find_map(|relay| {
            let last = direct[relay as usize][nic as usize]
                .as_ref()
                .filter(|last| last.distance < Distance::Pxn && last.transport == Transport::Gdr)?;
            let first = self.over_nvlink(gpu, relay).filter(|first| first.distance == Distance::Nvl)?;
            Some(Route {
                links: [first.links, last.links.clone()].concat(),
                transport: Transport::Gdr,
                distance: Distance::Pxn,
            })
        });
        through.or_else(|| Some(own.clone()))
    }
}
