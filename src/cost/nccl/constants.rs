//! The catalog's constants for one GPU on one fabric, looked up once. `comm.toml` explains each.

use crate::catalog::{ConstantId, Constants, Technology, constant};
use crate::topology::{LinkKind, Topology};

macro_rules! timing_constants {
    (by gpu { $($of_gpu:ident),+ $(,)? } by fabric { $($of_fabric:ident),+ $(,)? }) => {
        #[derive(Clone, Debug)]
        pub struct TimingConstants {
            $(pub(super) $of_gpu: ConstantId,)+
            $(pub(super) $of_fabric: ConstantId,)+
            pub(super) technology: Option<Technology>,
            pub(super) memory_bandwidth: f64,
        }

        impl TimingConstants {
            pub fn new(topology: &Topology, technology: Option<Technology>) -> Self {
                let (gpu, fabric) = (topology.gpu().kinds(), [technology.map_or("any", Technology::name)]);
                let find = |field: &str, kinds: &[&str]| constant(&format!("comm.{}", field.replace('_', "-")), kinds);
                Self {
                    $($of_gpu: find(stringify!($of_gpu), &gpu),)+
                    $($of_fabric: find(stringify!($of_fabric), &fabric),)+
                    technology,
                    memory_bandwidth: topology.gpu().memory_bandwidth.0,
                }
            }
        }
    };
}

timing_constants! {
    by gpu {
        launch, buffered_launch, p2p_launch, enqueue,
        nvlink_hop, pcie_hop, ll128_hop, simple_hop, nvls_hop, nvls_peer, local_peer, remote_peer,
        nvlink_efficiency, nvls_efficiency, p2p_efficiency, pcie_efficiency, root_efficiency,
        duplex_efficiency, socket_efficiency,
        channel_rate, ll_share, ll128_share, p2p_share, switch_channel_rate, peer_channel_rate, net_channel_rate,
        nvls_net_rate,
        ring_fill, chain_fill, tree_fill, net_tree_fill, switch_fill, chain_wait, ring_overlap, simple_overlap, ramp,
    }
    by fabric {
        net_hop, ll128_net_hop, simple_net_hop, p2p_net_hop, staged_hop, sharp_hop, rendezvous, step_share,
        net_efficiency, sharp_efficiency, exchange_efficiency, shared_nic_efficiency,
        net_ll_rate, socket_rate,
    }
}

impl TimingConstants {
    /// The share of its nominal rate that a link reaches.
    pub fn efficiency(&self, kind: LinkKind, constants: &Constants) -> f64 {
        constants.get(match kind {
            LinkKind::NvLink => self.nvlink_efficiency,
            LinkKind::Pcie | LinkKind::Coherent => self.pcie_efficiency,
            LinkKind::PcieRoot => self.root_efficiency,
            LinkKind::Socket => self.socket_efficiency,
            _ => self.net_efficiency,
        })
    }
}
