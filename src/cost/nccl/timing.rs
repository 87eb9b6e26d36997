//! How long NCCL takes over a routed schedule. `docs/cost-model.md` gives the equations.

use super::constants::TimingConstants;
use super::env::{Env, Protocol};
use super::tuner::Tuner;
use crate::catalog::{ConstantId, Constants, Technology};
use crate::collective::{Algorithm, Op};
use crate::cost::contention::Contention;
use crate::cost::route::{Hop, Site, StageLoads};
use crate::cost::terms::{Limit, Pace, Terms};
use crate::topology::LinkKind;
use crate::units::Time;

const KIB: f64 = 1024.0;
/// By protocol: the share of the wire that is payload, the least bytes worth a channel, and the
/// most that a channel moves in one piece (NCCL's `device.h` and `enqueue.cc`).
const PAYLOAD: [f64; 3] = [0.5, 120.0 / 128.0, 1.0];
const BYTES_PER_CHANNEL: [f64; 3] = [4.0 * KIB, 5.0 * KIB, 32.0 * KIB];
const LARGEST_PIECE: [f64; 3] = [32.0 * KIB, 562.5 * KIB, 512.0 * KIB];
/// The range in which NCCL shrinks pieces to keep a pipeline full: LL128 trees, and each head's
/// piece where a switch adds.
const SMALLEST_LL128_PIECE: f64 = 32.0 * KIB;
const SWITCH_PIECE: (f64, f64) = (16.0 * KIB, 128.0 * KIB);
/// Slingshot sends messages from this size on by rendezvous (`FI_CXI_RDZV_THRESHOLD`).
const EAGER_LIMIT: f64 = 16.0 * KIB;
/// Peers whose sends and receives share one launch of a channel.
const PEERS_PER_BATCH: u32 = 8;
/// A network peer gets a channel for each this many bytes per second of NIC.
const NIC_RATE_PER_PEER_CHANNEL: f64 = 14e9;

/// How a kernel moves its pieces.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kernel {
    Ring,
    /// Broadcast or reduce along a ring.
    Chain,
    Tree,
    /// Scatter to the heads, add in a switch, gather.
    Switch,
    PointToPoint,
}

/// One algorithm and protocol on one site.
#[derive(Clone, Debug)]
pub struct Timing {
    op: Op,
    algorithm: Algorithm,
    pub protocol: Protocol,
    kernel: Kernel,
    ranks: u32,
    /// Ranks on one island, and those of them beside a NIC.
    local_ranks: u32,
    heads: u32,
    shares_nics: bool,
    /// Ranks that one process might drive: all, if they are on one node.
    driven_together: u32,
    most_channels: u32,
    channels_per_peer: u32,
}

impl Timing {
    pub fn new(
        op: Op,
        algorithm: Algorithm,
        protocol: Protocol,
        site: &Site,
        tuner: &Tuner,
        env: &Env,
    ) -> Self {
        let (ranks, local_ranks, wiring) =
            (site.layout.ranks, site.layout.islands[0].ranks.len() as u32, &site.wiring);
        let kernel = match algorithm {
            Algorithm::Ring if matches!(op, Op::Broadcast | Op::Reduce) => Kernel::Chain,
            Algorithm::Ring | Algorithm::Hierarchical => Kernel::Ring,
            Algorithm::Tree | Algorithm::CollnetChain | Algorithm::Pat => Kernel::Tree,
            Algorithm::Nvls | Algorithm::NvlsTree | Algorithm::Sharp => Kernel::Switch,
            _ => Kernel::PointToPoint,
        };
        let channels = match algorithm {
            Algorithm::Nvls | Algorithm::NvlsTree => tuner.nvls_channels().unwrap_or(tuner.channels),
            // CollNet adds half as many again.
            Algorithm::Sharp | Algorithm::CollnetChain => tuner.channels + tuner.channels / 2,
            _ => tuner.channels,
        };
        // A peer's channels are halved until all peers fit one batch.
        let wanted =
            (wiring.nic_bandwidth / f64::from(wiring.heads) / NIC_RATE_PER_PEER_CHANNEL).ceil() as u32;
        let room = (tuner.channels.next_power_of_two() / ranks.div_ceil(PEERS_PER_BATCH)).max(1);
        Self {
            op,
            algorithm,
            protocol,
            kernel,
            ranks,
            local_ranks,
            heads: wiring.heads,
            shares_nics: wiring.shares_nics,
            driven_together: if ranks == local_ranks && wiring.is_one_node { ranks } else { 1 },
            most_channels: channels.min(env.max_channels.unwrap_or(channels)),
            channels_per_peer: env
                .channels_per_net_peer
                .unwrap_or(wanted.max(2))
                .next_power_of_two()
                .min(1 << room.ilog2()),
        }
    }

    /// Small messages use fewer channels.
    pub fn channels(&self, bytes: f64) -> u32 {
        if matches!(self.kernel, Kernel::Switch | Kernel::PointToPoint) {
            return self.most_channels;
        }
        let per_rank =
            if self.algorithm == Algorithm::Ring && self.protocol == Protocol::Ll { self.ranks } else { 1 };
        ((bytes / BYTES_PER_CHANNEL[self.protocol as usize] / f64::from(per_rank)) as u32)
            .clamp(1, self.most_channels)
    }

    pub fn terms(
        &self,
        stages: &[StageLoads],
        bytes: f64,
        ids: &TimingConstants,
        constants: &Constants,
        contention: &Contention,
    ) -> Terms {
        let call = Call {
            timing: self,
            ids,
            constants,
            contention,
            bytes,
            channels: f64::from(self.channels(bytes)),
        };
        let mut terms = Terms::default();
        if stages.is_empty() {
            let copy = Pace::default().or_slower(2.0 / ids.memory_bandwidth, Limit::Other("GPU memory"));
            (terms.launch, terms.transfer) = (Time(constants.get(ids.launch)), terms.limited(copy, bytes));
        }
        stages.iter().for_each(|stage| call.add(stage, &mut terms));
        // The host enqueues the next call while this one runs, so the slower sets the pace.
        let (kernel, host) = (terms.total().0, f64::from(self.driven_together) * constants.get(ids.enqueue));
        terms.launch += Time((kernel.powi(4) + host.powi(4)).sqrt().sqrt() - kernel).max(Time::ZERO);
        terms
    }
}

/// One call of one size.
struct Call<'a> {
    timing: &'a Timing,
    ids: &'a TimingConstants,
    constants: &'a Constants,
    contention: &'a Contention,
    bytes: f64,
    channels: f64,
}

impl Call<'_> {
    fn get(&self, id: ConstantId) -> f64 {
        self.constants.get(id)
    }

    /// `count` times a cost, which is not looked at if there are none.
    fn each(&self, count: u32, id: ConstantId) -> f64 {
        if count == 0 { 0.0 } else { f64::from(count) * self.get(id) }
    }

    fn payload(&self) -> f64 {
        PAYLOAD[self.timing.protocol as usize]
    }

    fn add(&self, stage: &StageLoads, terms: &mut Terms) {
        let (repeats, pace) = (f64::from(stage.repeats), self.pace(stage));
        let transfer = terms.limited(pace, self.bytes * repeats * self.contention.sharp_turns(stage)).0;
        let (latency, fill) = (self.latency(stage) * repeats, self.fill(stage, pace) * repeats);
        // Every link of a ring is busy from the first step, so waiting and sending overlap.
        let exposed = if self.timing.kernel == Kernel::Ring {
            let power = self.get(self.ids.ring_overlap);
            (((latency + fill).powf(power) + transfer.powf(power)).powf(power.recip()) - transfer).max(0.0)
                / (latency + fill)
        } else {
            1.0
        };
        let ramp = if self.timing.protocol == Protocol::Simple {
            (self.get(self.ids.ramp) * transfer * repeats).sqrt()
        } else {
            0.0
        };
        terms.launch += Time(self.launch() * repeats);
        terms.latency += Time(latency * exposed);
        terms.transfer += Time(transfer);
        terms.fill += Time(fill * exposed + ramp);
    }

    fn launch(&self) -> f64 {
        self.get(self.ids.launch)
            + match (self.timing.kernel, self.timing.protocol) {
                (Kernel::PointToPoint, _) => self.get(self.ids.p2p_launch),
                (_, Protocol::Ll) => 0.0,
                _ => self.get(self.ids.buffered_launch),
            }
    }

    fn latency(&self, stage: &StageLoads) -> f64 {
        let (ids, timing, chain) = (self.ids, self.timing, &stage.chain);
        let (local, remote) = (chain.count(Hop::NvLink) + chain.count(Hop::Pcie), chain.network_hops());
        let by_hop = self.each(chain.count(Hop::NvLink), ids.nvlink_hop)
            + self.each(chain.count(Hop::Pcie), ids.pcie_hop)
            + self.each(remote, ids.net_hop)
            + self.each(chain.count(Hop::Staged), ids.staged_hop)
            + self.each(chain.count(Hop::NvSwitch), ids.nvls_hop)
            + self.each(chain.count(Hop::NvSwitch) * timing.local_ranks, ids.nvls_peer)
            + self.each(chain.count(Hop::Sharp), ids.sharp_hop);
        let by_protocol = match (timing.kernel, timing.protocol) {
            (Kernel::PointToPoint, _) => {
                self.each(local, ids.simple_hop) + self.each(remote, ids.p2p_net_hop)
            }
            (_, Protocol::Ll) => 0.0,
            (_, Protocol::Ll128) => self.each(local, ids.ll128_hop) + self.each(remote, ids.ll128_net_hop),
            (_, Protocol::Simple) => self.each(local, ids.simple_hop) + self.each(remote, ids.simple_net_hop),
        };
        let by_peer = match (timing.algorithm, timing.op) {
            (Algorithm::Pat, _) => self.each(timing.ranks - 1, ids.remote_peer),
            (Algorithm::Direct, op) if op != Op::SendRecv => {
                self.each(timing.ranks - 1 - stage.remote_peers, ids.local_peer)
                    + self.each(stage.remote_peers.saturating_sub(1), ids.remote_peer)
            }
            _ => 0.0,
        };
        let is_rendezvous = ids.technology == Some(Technology::Slingshot)
            && timing.kernel != Kernel::PointToPoint
            && self.piece(stage) / self.payload() >= EAGER_LIMIT;
        let handshakes = self.each(if is_rendezvous { remote } else { 0 }, ids.rendezvous);
        let whole =
            (chain.wire + self.contention.delay(stage)).0 + by_hop + by_protocol + by_peer + handshakes;
        // A root starts its next call without waiting for the far end of the chain.
        let is_long_chain = timing.kernel == Kernel::Chain && chain.hops() > 1;
        whole * if is_long_chain { self.get(ids.chain_wait) } else { 1.0 }
    }

    /// What one channel's thread block moves in a second.
    fn channel_rate(&self) -> f64 {
        self.get(self.ids.channel_rate)
            * match self.timing.protocol {
                Protocol::Ll => self.get(self.ids.ll_share),
                Protocol::Ll128 => self.get(self.ids.ll128_share),
                Protocol::Simple => 1.0,
            }
    }

    /// What all of an island's channels hand to the network in a second.
    fn network_rate(&self) -> f64 {
        match (self.timing.kernel, self.timing.protocol) {
            _ if self.ids.technology == Some(Technology::Tcp) => {
                self.channels * self.get(self.ids.socket_rate) * self.payload()
            }
            (Kernel::Switch, _) => self.get(self.ids.nvls_net_rate),
            (_, Protocol::Ll) => self.channels * self.get(self.ids.net_ll_rate),
            _ => self.channels * self.get(self.ids.net_channel_rate),
        }
    }

    fn efficiency(&self, kind: LinkKind, stage: &StageLoads) -> f64 {
        let (ids, usual) = (self.ids, || self.ids.efficiency(kind, self.constants));
        self.payload()
            * match kind {
                LinkKind::NvLink if stage.chain.count(Hop::NvSwitch) > 0 => self.get(ids.nvls_efficiency),
                LinkKind::NvLink if self.timing.kernel == Kernel::PointToPoint => {
                    usual() * self.get(ids.p2p_efficiency)
                }
                _ if kind < LinkKind::Nic => usual(),
                _ if stage.chain.count(Hop::Sharp) > 0 => self.get(ids.sharp_efficiency),
                _ if stage.remote_peers <= 1 => usual(),
                LinkKind::Nic if self.timing.shares_nics => {
                    usual() * self.get(ids.exchange_efficiency) * self.get(ids.shared_nic_efficiency)
                }
                _ => usual() * self.get(ids.exchange_efficiency),
            }
    }

    fn pace(&self, stage: &StageLoads) -> Pace {
        const CHANNELS: Limit = Limit::Other("the GPU's channels");
        let (ids, timing) = (self.ids, self.timing);
        let mut pace = Pace::of_links(stage, self.contention, |kind| self.efficiency(kind, stage));
        if let Some(duplex) = stage.duplex {
            pace = pace.or_slower(
                duplex.seconds_per_byte / (self.payload() * self.get(ids.duplex_efficiency)),
                Limit::Link(duplex),
            );
        }
        if timing.kernel == Kernel::PointToPoint {
            if stage.largest_remote_flow == 0.0 {
                return pace.or_slower(stage.sent / (self.channels * self.channel_rate()), CHANNELS);
            }
            let rate = self.get(if ids.technology == Some(Technology::Tcp) {
                ids.socket_rate
            } else {
                ids.peer_channel_rate
            });
            let per_peer = stage.largest_remote_flow / (rate * f64::from(timing.channels_per_peer));
            let to_all = stage.largest_remote_flow * f64::from(stage.remote_peers) / (rate * self.channels);
            return pace
                .or_slower(per_peer, Limit::Other("the channels to a peer"))
                .or_slower(to_all, CHANNELS);
        }
        if stage.sent_remotely > 0.0 {
            pace = pace.or_slower(
                stage.sent_remotely / self.network_rate(),
                Limit::Other("the channels to the NICs"),
            );
        }
        let per_channel = match timing.kernel {
            Kernel::Switch => self.get(ids.switch_channel_rate).recip(),
            // A ring's last step stores a rank's share without sending it.
            Kernel::Ring => (stage.sent + f64::from(timing.ranks).recip()) / self.channel_rate(),
            _ => stage.sent.max(f64::from(stage.fan_out)) / self.channel_rate(),
        };
        pace.or_slower(per_channel / self.channels, CHANNELS)
    }

    /// What one channel moves in one step.
    fn piece(&self, stage: &StageLoads) -> f64 {
        let (timing, per_channel) = (self.timing, self.bytes / self.channels);
        let largest = LARGEST_PIECE[timing.protocol as usize];
        match (timing.kernel, timing.protocol) {
            (Kernel::Ring, _) => (per_channel / f64::from(timing.ranks)).min(largest),
            (Kernel::Switch, _) => {
                let heads = f64::from(timing.heads);
                (per_channel / heads / 4.0).clamp(SWITCH_PIECE.0, SWITCH_PIECE.1).min(per_channel / heads)
                    * heads
            }
            (_, Protocol::Ll128) => (per_channel / f64::from(2 * stage.chain.hops()))
                .clamp(SMALLEST_LL128_PIECE, largest)
                .min(per_channel),
            _ => per_channel.min(largest),
        }
    }

    /// The first piece must cross the whole chain before the last link has anything to do.
    fn fill(&self, stage: &StageLoads, pace: Pace) -> f64 {
        let (ids, chain, piece) = (self.ids, &stage.chain, self.piece(stage));
        let (local, remote) = (
            chain.count(Hop::NvLink) + chain.count(Hop::Pcie),
            chain.network_hops() + chain.count(Hop::Sharp),
        );
        // In the node a piece moves at its channel's rate; on the network, at the call's pace.
        let in_node = |id| if local == 0 { 0.0 } else { self.each(local, id) * piece / self.channel_rate() };
        let on_network = piece * self.channels * pace.seconds_per_byte;
        match self.timing.kernel {
            Kernel::PointToPoint => 0.0,
            Kernel::Ring => {
                in_node(ids.ring_fill) + self.each(remote, ids.ring_fill) * on_network / stage.sent
            }
            Kernel::Chain => in_node(ids.chain_fill) + self.each(remote, ids.net_tree_fill) * on_network,
            Kernel::Tree => in_node(ids.tree_fill) + self.each(remote, ids.net_tree_fill) * on_network,
            Kernel::Switch => self.each(remote, ids.switch_fill) * on_network,
        }
    }
}
