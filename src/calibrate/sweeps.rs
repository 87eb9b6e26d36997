//! Sweeps as evidence: routed on the cluster's graph, with a model of how the engine errs.
//!
//! The engine's errors are not independent. Taken as such, thirty sizes would pin constants that
//! they only happen to touch, and the error would be extrapolated. But a strong correlation makes a
//! fit trust a sweep's shape over its level, and shape is what the engine gets least right. So the
//! correlation is mild, and the rest of the allowance is made by weights.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::refit::Site;
use super::series::{Observation, Scatter, Series};
use super::trust::TRUST;
use crate::catalog::Constants;
use crate::cost::{Band, Engine, Env, Library, Routed, Settings};
use crate::error::Result;
use crate::import::Sweep;
use crate::topology::Topology;
use crate::units::{Bytes, Time};

/// A sweep, with its collective routed.
pub struct RoutedSweep {
    pub sweep: Sweep,
    pub routed: Arc<Routed>,
}

/// What there is to fit. One rank's collective is a local copy, which shows the cost of a call only
/// while it is small.
pub fn informative(mut sweeps: Vec<Sweep>) -> Vec<Sweep> {
    const SMALL: Bytes = Bytes(256 << 10);
    for sweep in sweeps.iter_mut().filter(|sweep| (sweep.nodes, sweep.gpus_per_node) == (1, 1)) {
        sweep.points.retain(|(bytes, _)| *bytes <= SMALL);
    }
    sweeps.retain(|sweep| !sweep.points.is_empty());
    sweeps
}

/// Routes each sweep under its own `env`.
pub fn route(topology: &Arc<Topology>, library: Library, sweeps: Vec<Sweep>) -> Result<Vec<RoutedSweep>> {
    let mut engines: BTreeMap<Vec<String>, Engine> = BTreeMap::new();
    let mut route = |Sweep { op, nodes, gpus_per_node, env, .. }: &Sweep| {
        let settings = Settings { library, env: Env::parse(env)?, ..Settings::default() };
        let engine =
            engines.entry(env.clone()).or_insert_with(|| Engine::new(Arc::clone(topology), settings));
        engine.route(*op, topology.job_of(None, Some(*nodes), Some(*gpus_per_node))?, None)
    };
    let routed = |sweep: Sweep| match route(&sweep) {
        Ok(routed) => Ok(RoutedSweep { sweep, routed }),
        Err(error) => Err(error.origin(sweep.origin)),
    };
    sweeps.into_iter().map(routed).collect()
}

impl RoutedSweep {
    /// As in `all-reduce on 2 x 8 GPUs`.
    pub fn name(&self) -> String {
        let Sweep { op, nodes, gpus_per_node, .. } = self.sweep;
        format!("{op} on {nodes} x {gpus_per_node} GPUs")
    }

    pub fn predicted(&self, bytes: Bytes, constants: &Constants) -> Time {
        self.routed.time(bytes, constants)
    }

    fn observations<'a>(&'a self, points: &[(Bytes, Time)]) -> Vec<Observation<'a>> {
        let observe = |&(bytes, time): &(Bytes, Time)| {
            Observation::new(time, move |constants| self.predicted(bytes, constants))
                .scattered(self.routed.scatter(bytes))
        };
        points.iter().map(observe).collect()
    }

    /// The median point of each half octave, which bounds the work however many sizes were run.
    fn thinned(&self) -> Vec<(Bytes, Time)> {
        let mut bins: BTreeMap<i32, Vec<(Bytes, Time)>> = BTreeMap::new();
        for &point in &self.sweep.points {
            bins.entry((2.0 * octave(point.0)).round() as i32).or_default().push(point);
        }
        let median = |mut bin: Vec<(Bytes, Time)>| {
            bin.sort_by(|a, b| a.1.0.total_cmp(&b.1.0));
            bin[(bin.len() - 1) / 2]
        };
        bins.into_values().map(median).collect()
    }

    pub(super) fn series(&self, weight: f64) -> Series<'_> {
        let (trust, points) = (&TRUST.sweeps, self.thinned());
        let regimes: Vec<_> = points.iter().map(|(bytes, _)| self.routed.choice(*bytes)).collect();
        let correlation = |a: usize, b: usize| {
            let distance = (octave(points[a].0) - octave(points[b].0)).abs() / trust.correlation_octaves;
            if regimes[a] == regimes[b] { trust.correlation * (-distance).exp() } else { 0.0 }
        };
        let deviations = if self.routed.uses_network() { trust.across_network } else { trust.within_node };
        let scatter = |index: usize| {
            let deviation = deviations[Band::of(points[index].0) as usize];
            Scatter { deviation, knee: trust.knee * deviation }
        };
        Series::uneven(self.observations(&points), scatter, weight * trust.weight).correlated(correlation)
    }
}

fn octave(bytes: Bytes) -> f64 {
    bytes.as_f64().max(1.0).log2()
}

/// A series for each sweep. Sweeps of one collective share the engine's errors, so repeats of a
/// layout count once together, and further layouts count less than in full.
pub fn sweep_series(sweeps: &[RoutedSweep]) -> Vec<Series<'_>> {
    let weight = |own: &Sweep| {
        let alike = sweeps
            .iter()
            .map(|other| &other.sweep)
            .filter(|other| other.op == own.op && (other.nodes > 1) == (own.nodes > 1));
        let mut layouts: Vec<(u32, u32)> = alike.map(|other| (other.nodes, other.gpus_per_node)).collect();
        let repeats = layouts.iter().filter(|layout| **layout == (own.nodes, own.gpus_per_node)).count();
        layouts.sort_unstable();
        layouts.dedup();
        1.0 / (repeats as f64 * (layouts.len() as f64).sqrt())
    };
    sweeps.iter().map(|routed| routed.series(weight(&routed.sweep))).collect()
}

/// One cluster's sweeps, for a refit. Its points are in the order of the sweeps and of theirs.
pub fn sweep_site(sweeps: &[RoutedSweep]) -> Site<'_> {
    let points = sweeps.iter().flat_map(|routed| routed.observations(&routed.sweep.points));
    Site::new(points.collect(), sweep_series(sweeps))
}
