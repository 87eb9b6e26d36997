//! What the ways of getting from leaf to leaf have in common.

use crate::topology::LinkId;
use crate::units::Time;

/// Loads that rounding leaves behind when one product cancels another.
pub(super) const NOTHING: f64 = 1e-13;

/// Leaves with a weight each, sorted and distinct.
pub(super) type Weights = [(u32, f64)];

/// The ends of a flow, each as `(node, nic)`, and its two GPUs.
#[derive(Clone, Copy, Hash)]
pub(super) struct Connection {
    pub from: (u32, u32),
    pub to: (u32, u32),
    pub gpus: (u32, u32),
}

pub(super) trait Router {
    /// Adds one flow from leaf to leaf, and returns its latency.
    fn flow(&mut self, from: u32, to: u32, share: f64, connection: Connection) -> Time;

    /// Adds `share * source weight * sink weight` for every pair, and returns the longest latency.
    fn product(&mut self, sources: &Weights, sinks: &Weights, share: f64) -> Time;

    /// Says that the products stand for flows of this share each.
    fn made_of_flows(&mut self, _share: f64) {}

    /// Hands over the load on each link, and starts afresh.
    fn drain(&mut self, add: &mut dyn FnMut(LinkId, f64));
}
