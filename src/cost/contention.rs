//! What other jobs, and the switches' limit on SHARP trees, take from a collective.
//!
//! A collective waits for its unluckiest link and its slowest rank. The worst of `m` independent
//! draws is below `x` with probability `F(x)^m`, so its quantiles have a closed form.

use statrs::distribution::{ContinuousCDF, Normal};

use super::route::{Hop, StageLoads};
use crate::topology::{LinkKind, Topology};
use crate::units::Time;

const MEDIAN: f64 = 0.5;

#[derive(Clone, Copy, Debug)]
pub struct Contention {
    background: f64,
    /// The standard deviation of the background that one flow meets.
    deviation: f64,
    jitter: Time,
    sharp_trees: u32,
    nodes: u32,
    /// Which call of many this is: 0.5 for the median.
    quantile: f64,
}

impl Contention {
    pub fn new(topology: &Topology, nodes: u32) -> Self {
        let quiet = Self {
            background: 0.0,
            deviation: 0.0,
            jitter: Time::ZERO,
            sharp_trees: 1,
            nodes,
            quantile: MEDIAN,
        };
        let Some(fabric) = topology.fabric() else { return quiet };
        // A cable is busy with another job or it is not; a flow that is spread meets the mean of
        // a switch's uplinks, and a pinned one shares its one cable equally with the other job.
        let busy = (fabric.background * (1.0 - fabric.background)).sqrt();
        let deviation =
            busy / if fabric.routing.is_static() { 2.0 } else { f64::from(fabric.radix / 2).sqrt() };
        Self {
            background: fabric.background,
            deviation,
            jitter: fabric.jitter,
            sharp_trees: fabric.sharp_trees.unwrap_or(1),
            ..quiet
        }
    }

    /// The call that only one in a hundred is slower than.
    pub fn unlucky(self) -> Self {
        Self { quantile: 0.99, ..self }
    }

    /// Whether calls differ from one another.
    pub fn is_noisy(&self) -> bool {
        self.background > 0.0 || self.jitter > Time::ZERO
    }

    /// The share of the fabric's rates that is left to the unluckiest sender. Flow control holds
    /// a flow that leaves its leaf to the pace of the queues it shares, however wide the fabric.
    /// A sender with many peers meets the mean of their routes.
    pub fn share_left(&self, stage: &StageLoads) -> f64 {
        if self.background == 0.0 || !stage.leaves_a_leaf() {
            return 1.0;
        }
        let nics = stage.worst.iter().find(|load| load.kind == LinkKind::Nic).map_or(0, |load| load.cables);
        let deviation = self.deviation / f64::from(stage.remote_peers.max(1)).sqrt();
        let free = 1.0 - self.background;
        free / (1.0 + worst_of((nics / 2).min(self.nodes), self.quantile) * deviation / free)
    }

    /// The slowest node's sum of exponential delays, one for each network hop of the chain: a
    /// gamma quantile, by Wilson and Hilferty's formula. Luck evens out over repeated steps.
    pub fn delay(&self, stage: &StageLoads) -> Time {
        if self.jitter == Time::ZERO {
            return Time::ZERO;
        }
        let hops = f64::from(stage.chain.network_hops() + stage.chain.count(Hop::Sharp));
        let spread = 1.0 / (9.0 * hops.max(1.0));
        let at = |quantile| (1.0 - spread + worst_of(self.nodes, quantile) * spread.sqrt()).powi(3);
        let median = at(MEDIAN);
        self.jitter * hops * (median + (at(self.quantile) - median) / f64::from(stage.repeats).sqrt())
    }

    /// Reductions beyond what a switch can stream at once take turns.
    pub fn sharp_turns(&self, stage: &StageLoads) -> f64 {
        f64::from(stage.sharp_trees.div_ceil(self.sharp_trees).max(1))
    }
}

/// How many standard deviations above the mean the worst of `draws` is.
fn worst_of(draws: u32, quantile: f64) -> f64 {
    Normal::standard().inverse_cdf(quantile.powf(1.0 / f64::from(draws.max(1))))
}
