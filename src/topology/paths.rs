//! Paths inside a node, and their names as `nvidia-smi` and NCCL give them.

use std::collections::VecDeque;

use petgraph::visit::EdgeRef;

use super::graph::{DeviceId, DeviceKind, LinkId, LinkKind};
use super::node::Node;
use crate::names::named_enum;

named_enum! {
    /// NCCL's classes of path, nearest first.
    pub enum Distance: "path level" {
        Loc = "LOC", Nvl = "NVL", Nvb = "NVB", C2c = "C2C", Pix = "PIX", Pxb = "PXB", P2c = "P2C",
        Pxn = "PXN", Phb = "PHB", Sys = "SYS",
    }
}

/// Links of a node's own graph, in order.
pub type Path = Vec<LinkId>;

impl Node {
    /// The shortest path from `from` to every device, over PCIe and between CPUs.
    pub(super) fn host_paths(&self, from: DeviceId, alive: &dyn Fn(LinkId) -> bool) -> Vec<Option<Path>> {
        let forwards = |kind| kind > DeviceKind::Nic;
        self.shortest_paths(from, forwards, |link| self.graph[link].kind != LinkKind::NvLink && alive(link))
    }

    /// The shortest path from a GPU to every other over NVLinks, through other GPUs if need be.
    pub(super) fn nvlink_paths(&self, from: DeviceId, alive: &dyn Fn(LinkId) -> bool) -> Vec<Option<Path>> {
        self.shortest_paths(from, |_| true, |link| self.graph[link].kind == LinkKind::NvLink && alive(link))
    }

    /// Breadth first. Of two paths equally long, the one with the faster slowest link wins.
    fn shortest_paths(
        &self,
        from: DeviceId,
        forwards: impl Fn(DeviceKind) -> bool,
        usable: impl Fn(LinkId) -> bool,
    ) -> Vec<Option<Path>> {
        let mut paths: Vec<Option<Path>> = vec![None; self.graph.node_count()];
        paths[from.index()] = Some(Path::new());
        let mut queue = VecDeque::from([from]);
        while let Some(at) = queue.pop_front() {
            for link in self.graph.edges(at).filter(|link| usable(link.id())) {
                let path: Path = paths[at.index()].iter().flatten().copied().chain([link.id()]).collect();
                let known = &mut paths[link.target().index()];
                if known.is_none() && forwards(self.graph[link.target()].kind) {
                    queue.push_back(link.target());
                }
                if known.as_ref().is_none_or(|known| {
                    known.len() == path.len() && self.slowest(known) < self.slowest(&path)
                }) {
                    *known = Some(path);
                }
            }
        }
        paths
    }

    /// The bandwidth of a path's slowest link, in bytes per second.
    pub(super) fn slowest(&self, path: &[LinkId]) -> f64 {
        path.iter().map(|&link| self.graph[link].bandwidth.0).fold(f64::INFINITY, f64::min)
    }

    pub(super) fn target(&self, link: LinkId) -> DeviceId {
        self.graph.raw_edges()[link.index()].target()
    }

    /// How many devices of a kind a path passes through.
    pub(super) fn passes(&self, path: &[LinkId], kind: DeviceKind) -> usize {
        path.iter().rev().skip(1).filter(|&&link| self.graph[self.target(link)].kind == kind).count()
    }

    /// NCCL's class for a path from [`Self::host_paths`].
    pub(super) fn distance(&self, path: &[LinkId]) -> Distance {
        match self.host_label(path) {
            "SYS" => Distance::Sys,
            "NODE" | "PHB" if self.gpu.host_link.is_some() => Distance::P2c,
            "NODE" | "PHB" => Distance::Phb,
            "PXB" => Distance::Pxb,
            _ => Distance::Pix,
        }
    }

    fn host_label(&self, path: &[LinkId]) -> &'static str {
        let kinds = [DeviceKind::Cpu, DeviceKind::HostBridge, DeviceKind::PcieSwitch];
        match kinds.map(|kind| self.passes(path, kind)) {
            [(2..), _, _] => "SYS",
            [1, _, _] => "NODE",
            [_, (1..), _] => "PHB",
            [_, _, (2..)] => "PXB",
            _ => "PIX",
        }
    }

    /// The matrix of `nvidia-smi topo -m`: the GPUs, then the NICs.
    pub(super) fn labels(&self) -> Vec<Vec<String>> {
        let devices = || (0..(self.gpus + self.nics) as usize).map(DeviceId::new);
        let row = |from: DeviceId| {
            let (host, nvlink) = (self.host_paths(from, &|_| true), self.nvlink_paths(from, &|_| true));
            let cell = |to: DeviceId| {
                let direct =
                    nvlink[to.index()].as_ref().filter(|path| self.passes(path, DeviceKind::Gpu) == 0);
                match direct.map(|path| path.iter().map(|&link| self.graph[link].count).min()) {
                    Some(None) => "X".to_owned(),
                    Some(Some(_)) if self.gpu.family.is_amd() => "XGMI".to_owned(),
                    Some(Some(links)) => format!("NV{links}"),
                    None => self.host_label(host[to.index()].as_deref().unwrap_or_default()).to_owned(),
                }
            };
            devices().map(cell).collect()
        };
        devices().map(row).collect()
    }
}
