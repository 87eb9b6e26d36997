//! A training step: prepared once, then priced as a pure function of the constants.

use std::sync::Arc;

use super::clock::{Activity, Cost};
use super::model::PerPart;
use super::prices::{Network, Prices};
use super::traffic::{Call, Traffic};
use super::{Layout, Memory, Model, TrainOptions, Workload};
use crate::catalog::{Constants, Interval};
use crate::collective::Op;
use crate::cost::{Engine, Routed};
use crate::error::Result;
use crate::units::{Bytes, Time};

/// A workload with its collectives routed.
#[derive(Clone, Debug)]
pub struct Step {
    pub(super) workload: Workload,
    pub(super) traffic: Traffic,
    /// The share of its speed that the job's slowest GPU has.
    pub(super) gpu_speed: f64,
}

/// A step's time and memory, and the reasons for them.
#[derive(Clone, Debug)]
pub struct StepEstimate {
    pub model: String,
    pub layout: Layout,
    pub time: Time,
    /// Where a real run's time falls nine times in ten.
    pub interval: Interval,
    /// Where other jobs make steps differ: a step whose calls all take their 99th percentile.
    pub p99: Option<Time>,
    /// The step with free communication.
    pub compute: Time,
    /// Parts that sum to `time`. Those that are not communication sum to `compute`.
    pub terms: Vec<(Cost, Time)>,
    /// The model's FLOPs over the datasheet's for its precision. Unknown for a custom model.
    pub mfu: Option<f64>,
    pub parameters: u64,
    pub memory: Memory,
    pub usable_memory: Bytes,
    /// Rank 0's calls from its last micro-batch to the end of the step, in order.
    pub calls: Vec<StepCall>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

/// One collective call of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepCall {
    pub op: Op,
    pub bytes: Bytes,
    pub ranks: u32,
    pub axis: Cost,
    pub time: Time,
}

impl StepEstimate {
    pub fn exposed_communication(&self) -> Time {
        self.time - self.compute
    }

    pub fn tokens_per_s(&self) -> f64 {
        self.layout.tokens() / self.time.0
    }

    /// The share of the throughput that the same GPUs would have with free communication.
    pub fn scaling_efficiency(&self) -> f64 {
        self.compute / self.time
    }

    pub fn fits(&self) -> bool {
        self.memory.peak() <= self.usable_memory
    }
}

impl Step {
    /// Checks the options and routes the step's collectives.
    pub fn new(model: &Arc<Model>, options: &TrainOptions, engine: &Engine) -> Result<Self> {
        Workload::new(model, options, engine.topology())?.route(engine)
    }

    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    /// The step's time alone, which is far quicker to find than a whole [`Self::estimate`].
    pub fn time(&self, constants: &Constants) -> Time {
        Time(Prices::new(self, constants, Network::Real).run(false).now)
    }

    /// The step's time with free communication.
    pub fn compute_time(&self, constants: &Constants) -> Time {
        Time(Prices::new(self, constants, Network::Free).run(false).now)
    }

    fn p99(&self, constants: &Constants) -> Option<Time> {
        let is_noisy = self.traffic.calls.iter().any(|call| call.routed.is_noisy());
        is_noisy.then(|| Time(Prices::new(self, constants, Network::Unlucky).run(false).now))
    }

    /// How far a real run is from the model even with the right constants, as the standard deviation
    /// of the logarithm. Waiting varies more than computing.
    pub fn scatter(&self, constants: &Constants) -> f64 {
        let [of_run, of_waiting] = self.scatters(constants);
        let spent = Prices::new(self, constants, Network::Real).spent_on_average();
        let waits = Cost::ALL.iter().map(|&(cost, ..)| cost).filter(|cost| cost.is_waiting());
        of_run.hypot(of_waiting * waits.map(|cost| spent[cost]).sum::<f64>() / spent.total())
    }

    /// The scatter of any step, and that of one in which the GPU only waits.
    pub fn scatters(&self, constants: &Constants) -> [f64; 2] {
        let knobs = self.workload.knobs;
        [knobs.run_scatter, knobs.waiting_scatter].map(|id| constants.get(id))
    }

    /// The 90% interval of the step's time. However lucky the network, compute bounds it from below.
    pub fn interval(&self, constants: &Constants) -> Interval {
        let of = |time: fn(&Self, &Constants) -> Time, scatter: f64| {
            let (median, slopes) = constants.sensitivities(|constants| time(self, constants).0);
            let skew = constants.get(self.workload.knobs.skew);
            Interval::skewed(Time(median), constants.log_variance(&slopes) + scatter.powi(2), skew)
        };
        let whole = of(Self::time, self.scatter(constants));
        Interval { low: whole.low.max(of(Self::compute_time, self.scatters(constants)[0]).low), ..whole }
    }

    /// Parts that sum to the step's time on the average GPU, leaving out those that are nothing.
    pub fn terms(&self, constants: &Constants) -> Vec<(Cost, Time)> {
        let [real, free] = [Network::Real, Network::Free]
            .map(|network| Prices::new(self, constants, network).spent_on_average());
        // Communication also lengthens the bubble and hides launches, so its parts are scaled to
        // what it adds in all.
        let costs = Cost::ALL.map(|(cost, ..)| cost);
        let is_traffic = |cost: &Cost| cost.is_communication() && *cost != Cost::Stragglers;
        let waited: f64 = costs.into_iter().filter(is_traffic).map(|cost| real[cost]).sum();
        let added = real.total() - real[Cost::Stragglers] - free.total();
        let scale = if waited > 0.0 { added / waited } else { 0.0 };
        let time = |cost: Cost| match cost {
            Cost::Stragglers => real[cost],
            _ if is_traffic(&cost) => real[cost] * scale,
            _ => free[cost],
        };
        costs
            .into_iter()
            .map(|cost| (cost, Time(time(cost))))
            .filter(|(_, time)| time.0 > 1e-12 * real.total())
            .collect()
    }

    /// The share of the datasheet's FLOP/s that a step of this length turns into the model's own.
    pub fn mfu(&self, time: Time) -> Option<f64> {
        let Workload { model, layout, peaks, .. } = &self.workload;
        let peak = peaks.fp8.unwrap_or(peaks.matrix) * f64::from(layout.gpus);
        model.transformer().map(|_| self.workload.flops() / peak / time.0)
    }

    /// Everything that is known about the step.
    pub fn estimate(&self, constants: &Constants) -> StepEstimate {
        let (workload, time) = (&self.workload, self.time(constants));
        StepEstimate {
            model: workload.model.name().to_owned(),
            layout: workload.layout,
            time,
            interval: self.interval(constants),
            p99: self.p99(constants),
            compute: Time(self.compute_time(constants).0.min(time.0)),
            terms: self.terms(constants),
            mfu: self.mfu(time),
            parameters: workload.model.parameters(workload.layout.seq_len) as u64,
            memory: workload.memory(),
            usable_memory: workload.usable_memory(),
            calls: self.last_calls(constants),
            notes: self.notes(constants),
            warnings: self.warnings(constants),
        }
    }

    /// The largest call of each operation on each axis, with its routing.
    pub fn largest_calls(&self) -> Vec<(Cost, Bytes, &Routed)> {
        let mut calls: Vec<&Call> = self.traffic.calls.iter().collect();
        calls.sort_by_key(|call| (call.axis.name(), call.op, std::cmp::Reverse(call.bytes)));
        calls.dedup_by_key(|call| (call.axis, call.op));
        calls.into_iter().map(|call| (call.axis, call.bytes, &*call.routed)).collect()
    }

    fn last_calls(&self, constants: &Constants) -> Vec<StepCall> {
        let prices = Prices::new(self, constants, Network::Real);
        let call = |activity| {
            let Activity::Call(id) = activity else { return None };
            let Call { op, bytes, ranks, axis, .. } = self.traffic.calls[id.0];
            Some(StepCall { op, bytes, ranks, axis, time: Time(prices.calls[id.0]) })
        };
        prices.run_last_micro_batch().spans.iter().filter_map(|span| call(span.activity)).collect()
    }
}

impl Workload {
    /// A time that the step cannot beat on any network, found without routing: the slowest stage's
    /// kernels, and the pipeline's fill.
    pub fn least_time(&self, constants: &Constants) -> Time {
        let passes = PerPart::from_fn(|part| {
            self.price_pass(part, &(self.passes[part].forward + self.passes[part].backward), constants)
                .total()
        });
        let times = || self.stages.iter().map(|stage| (stage.ranks, stage.sum(|part| passes[part])));
        let slowest = times().map(|(_, time)| time).fold(0.0, f64::max);
        let all: f64 = times().map(|(ranks, time)| f64::from(ranks) * time).sum();
        let Layout { grad_accum, virtual_stages, .. } = self.layout;
        Time(f64::from(grad_accum) * slowest + (all - slowest) / f64::from(virtual_stages))
    }

    /// Routes the collectives on the engine of the topology that this was laid out on.
    pub fn route(self, engine: &Engine) -> Result<Step> {
        let job = engine.topology().job(self.layout.gpus)?;
        let traffic = Traffic::new(&self, job, engine)?;
        Ok(Step { workload: self, traffic, gpu_speed: engine.slowest_gpu(job)? })
    }
}
