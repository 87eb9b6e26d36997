//! The vertices and edges of a topology.

use petgraph::graph::{DiGraph, EdgeIndex, NodeIndex};

use crate::names::named_enum;
use crate::units::{Rate, Time};

/// Links are added in pairs, one for each direction: see [`reverse`].
pub type Graph = DiGraph<Device, Link>;
pub type DeviceId = NodeIndex;
pub type LinkId = EdgeIndex;

named_enum! {
    /// A device's name is its kind and its index, as in `gpu3`.
    pub enum DeviceKind: "device" {
        Gpu = "gpu",
        Nic = "nic",
        /// A NUMA node, with its memory and root complex.
        Cpu = "cpu",
        /// A PCIe host bridge that several devices share.
        HostBridge = "bridge",
        PcieSwitch = "pcie",
        /// All the NVSwitch chips of a board.
        NvSwitch = "nvswitch",
        /// The switch trays of an NVLink domain that spans nodes.
        NvDomain = "nvdomain",
        /// A switch with NICs on it.
        Leaf = "leaf",
        Spine = "spine",
        Core = "core",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    pub kind: DeviceKind,
    /// Among its kind, in its node or in the fabric.
    pub index: u32,
    /// `None` for a part of the fabric.
    pub node: Option<u32>,
}

named_enum! {
    /// Links of one kind share their efficiency, and are reported together.
    pub enum LinkKind: "link kind" {
        /// NVLink, or Infinity Fabric.
        NvLink = "nvlink",
        Pcie = "pcie",
        /// PCIe into a CPU.
        PcieRoot = "pcie-root",
        /// Inside a CPU, or its coherent link to a GPU.
        Coherent = "coherent",
        Socket = "socket",
        /// From a NIC to its leaf.
        Nic = "nic",
        Uplink = "leaf-spine",
        Core = "spine-core",
        /// Between two switches of a dragonfly group.
        Local = "group-local",
        Global = "global",
    }
}

impl LinkKind {
    /// Whether it joins two switches of the fabric, and so is shared with other jobs.
    pub fn is_between_switches(self) -> bool {
        self > Self::Nic
    }
}

/// One direction of one or more parallel links.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    pub kind: LinkKind,
    /// Of all `count` links together, after faults. Zero is dead.
    pub bandwidth: Rate,
    pub latency: Time,
    pub count: u32,
}

impl Link {
    pub fn new(kind: LinkKind, bandwidth: Rate, latency: Time) -> Self {
        Self { kind, bandwidth, latency, count: 1 }
    }

    /// `count` of this link side by side.
    pub fn times(self, count: u32) -> Self {
        Self { bandwidth: self.bandwidth * f64::from(count), count, ..self }
    }

    pub fn is_alive(&self) -> bool {
        self.bandwidth.0 > 0.0
    }
}

/// Adds both directions of a link, and returns the one from `a` to `b`.
pub(super) fn join(graph: &mut Graph, a: DeviceId, b: DeviceId, link: Link) -> LinkId {
    let forward = graph.add_edge(a, b, link);
    graph.add_edge(b, a, link);
    forward
}

/// The other direction of a link.
pub fn reverse(link: LinkId) -> LinkId {
    LinkId::new(link.index() ^ 1)
}

impl Device {
    /// Reads a name such as `gpu3`.
    pub(super) fn named(name: &str) -> Option<Self> {
        let (kind, index) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
        Some(Self { kind: kind.parse().ok()?, index: index.parse().ok()?, node: None })
    }

    /// The name without its host.
    pub fn short_name(&self) -> String {
        format!("{}{}", self.kind, self.index)
    }
}
