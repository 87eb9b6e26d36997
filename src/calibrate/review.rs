//! How well a fit explains each sweep, and which measurements to distrust.

use serde::Serialize;

use super::sweeps::RoutedSweep;
use crate::catalog::Constants;
use crate::collective::Op;
use crate::units::{Bytes, Time};

/// A point is an outlier if the fit misses it by this factor, either way.
const OUTLIER: f64 = 1.5;
/// A sweep is suspect if its largest sizes are this many times off a typical cluster's.
const SUSPECT: f64 = 1.6;
/// The same for a sweep that stops below [`BANDWIDTH_BOUND`], as latencies differ more.
const SUSPECT_IF_SMALL: f64 = 5.0;
const BANDWIDTH_BOUND: Bytes = Bytes(64 << 20);

/// One measured point beside its predictions.
#[derive(Clone, Debug, Serialize)]
pub struct Residual {
    pub op: Op,
    pub nodes: u32,
    pub gpus_per_node: u32,
    pub bytes: u64,
    pub measured_us: f64,
    pub uncalibrated_us: f64,
    pub calibrated_us: f64,
    pub outlier: bool,
}

impl Residual {
    /// The calibrated prediction's error, as a share of the measurement.
    pub fn error(&self) -> f64 {
        self.calibrated_us / self.measured_us - 1.0
    }

    pub fn uncalibrated_error(&self) -> f64 {
        self.uncalibrated_us / self.measured_us - 1.0
    }
}

impl RoutedSweep {
    pub fn residuals(&self, calibrated: &Constants) -> Vec<Residual> {
        let residual = |&(bytes, measured): &(Bytes, Time)| {
            let predicted = self.predicted(bytes, calibrated);
            Residual {
                op: self.sweep.op,
                nodes: self.sweep.nodes,
                gpus_per_node: self.sweep.gpus_per_node,
                bytes: bytes.0,
                measured_us: measured.us(),
                uncalibrated_us: self.predicted(bytes, Constants::catalog()).us(),
                calibrated_us: predicted.us(),
                outlier: (predicted / measured).max(measured / predicted) > OUTLIER,
            }
        };
        self.sweep.points.iter().map(residual).collect()
    }

    /// A warning if the largest sizes are far from what this hardware should give.
    pub fn suspicion(&self) -> Option<String> {
        let mut large = self.sweep.points.clone();
        large.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
        let largest = large.first()?.0;
        large.truncate(3);
        large.retain(|(bytes, _)| bytes.0 >= largest.0 / 16);
        let limit = if largest >= BANDWIDTH_BOUND { SUSPECT } else { SUSPECT_IF_SMALL };
        let slowdown = |&(bytes, time): &(Bytes, Time)| time / self.predicted(bytes, Constants::catalog());
        large.sort_by(|a, b| slowdown(a).total_cmp(&slowdown(b)));
        let point = &large[(large.len() - 1) / 2];
        let (verdict, advice) = match slowdown(point) {
            ratio if ratio > limit => (
                "far below",
                "A fault would be extrapolated with the rest: check that figure with `ringcast diagnose --busbw` first",
            ),
            ratio if ratio < 1.0 / limit => {
                ("far above", "Check that the topology describes this machine, and the unit of the times")
            }
            _ => return None,
        };
        let ranks = self.sweep.nodes * self.sweep.gpus_per_node;
        let measured = point.0 / point.1 * if ranks > 1 { self.sweep.op.bus_factor(ranks) } else { 1.0 };
        Some(format!(
            "{}: {} reaches {measured} at {}, {verdict} the {} that this hardware should give. {advice}",
            self.sweep.origin,
            self.name(),
            point.0,
            measured * slowdown(point)
        ))
    }
}
