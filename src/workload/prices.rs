//! The durations of a step's building blocks, under one set of constants.

use super::clock::{Cost, Direction, Spent};
use super::model::{Part, PerPart};
use super::stages::Stage;
use super::traffic::{Data, Inline};
use super::work::{Resource, Work};
use super::{Step, Workload};
use crate::catalog::Constants;

/// One pass over one part, with the calls inside it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Block {
    pub spent: Spent,
    pub seconds: f64,
    /// The seconds of it in which the GPU computes.
    pub busy: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    Real,
    /// Every call meets other jobs as only one in a hundred does.
    Unlucky,
    /// Every call takes no time.
    Free,
}

pub struct Prices<'a> {
    pub step: &'a Step,
    pub constants: &'a Constants,
    pub network: Network,
    /// Seconds for each of the step's calls.
    pub calls: Vec<f64>,
    /// Forward and backward.
    pub blocks: PerPart<[Block; 2]>,
    /// The seconds for which a stage waits on its neighbours, for one micro-batch in one direction.
    pub boundary: f64,
    /// The share by which communication slows the compute beside it.
    pub slowdown: f64,
}

impl<'a> Prices<'a> {
    pub fn new(step: &'a Step, constants: &'a Constants, network: Network) -> Self {
        let knobs = step.workload.knobs;
        let calls = step.traffic.calls.iter().map(|call| {
            let in_step =
                if call.axis == Cost::Data { knobs.background_slowdown } else { knobs.blocking_slowdown };
            match network {
                Network::Real => call.routed.time(call.bytes, constants).0 * constants.get(in_step),
                Network::Unlucky => call.routed.p99(call.bytes, constants).0 * constants.get(in_step),
                Network::Free => 0.0,
            }
        });
        let (calls, slowdown) = (calls.collect(), constants.get(knobs.overlap_slowdown));
        let mut prices =
            Self { step, constants, network, calls, blocks: PerPart::default(), boundary: 0.0, slowdown };
        let counts = step.workload.model.counts();
        for part in Part::ALL.into_iter().filter(|&part| counts[part] > 0) {
            prices.blocks.0[part as usize] =
                [Direction::Forward, Direction::Backward].map(|way| prices.block(part, way));
        }
        let mut cover = step.workload.stages[0].sum(|part| prices.blocks[part][0].busy);
        prices.boundary =
            step.traffic.boundary.iter().map(|calls| prices.exposed(calls, &mut cover).total()).sum();
        prices
    }

    /// What the average GPU spends a step on. The first stage's timeline shows the other stages'
    /// extra work, and the calls within it, only as a bubble.
    pub fn spent_on_average(&self) -> Spent {
        let (Workload { layout, stages, .. }, mut spent) = (&self.step.workload, self.run(false).spent);
        for part in Part::ALL {
            let held = |stage: &Stage| f64::from(stage.parts[part]);
            let all: f64 = stages.iter().map(|stage| f64::from(stage.ranks) * held(stage)).sum();
            let more = (all / f64::from(layout.pp) - held(&stages[0])) * f64::from(layout.grad_accum);
            for block in &self.blocks[part] {
                spent += block.spent * more;
                spent[Cost::Bubble] -= block.seconds * more;
            }
        }
        spent
    }

    fn block(&self, part: Part, direction: Direction) -> Block {
        let pass = &self.step.workload.passes[part];
        let work = if direction == Direction::Forward { &pass.forward } else { &pass.backward };
        let inline = &self.step.traffic.inline[part][direction as usize];
        let mut spent =
            self.step.workload.price_pass(part, work, self.constants) * self.step.gpu_speed.recip();
        let busy = spent.total();
        let (mut attention, mut products) = (spent[Cost::Attention], spent[Cost::Matrix]);
        for calls in inline {
            let is_context = self.step.traffic.calls[calls.call.0].axis == Cost::Context;
            spent += self.exposed(calls, if is_context { &mut attention } else { &mut products });
        }
        let on_gpu = spent.total();
        let seconds = slower_of(on_gpu, self.host_time(work, inline));
        spent[Cost::Launch] += seconds - on_gpu;
        Block { spent, seconds, busy }
    }

    /// What calls add to a pass, of which `cover` seconds of compute are left to hide them.
    fn exposed(&self, calls: &Inline, cover: &mut f64) -> Spent {
        let (knobs, layout) = (self.step.workload.knobs, &self.step.workload.layout);
        let axis = self.step.traffic.calls[calls.call.0].axis;
        let share = match axis {
            _ if calls.prefetched => 1.0,
            Cost::Tensor if layout.is_tuned_megatron() => self.constants.get(knobs.tuned_tensor_overlap),
            Cost::Tensor => self.constants.get(knobs.tensor_overlap),
            _ if !layout.is_tuned_megatron() => 0.0,
            Cost::Expert => self.constants.get(knobs.expert_overlap),
            Cost::Pipeline if layout.virtual_stages > 1 => self.constants.get(knobs.pipeline_overlap),
            _ => 0.0,
        };
        let seconds = self.calls[calls.call.0] * f64::from(calls.count);
        let hidden = (share * seconds).min(*cover * (1.0 + self.slowdown));
        let done_beside = hidden / (1.0 + self.slowdown);
        *cover -= done_beside;
        let mut spent = Spent::of(axis, seconds - hidden);
        spent[Cost::Contention] = hidden - done_beside;
        spent
    }

    /// The time that the CPU takes to launch a pass.
    fn host_time(&self, work: &Work, inline: &[Inline]) -> f64 {
        if work[Resource::Kernels] == 0.0 {
            return 0.0;
        }
        let knobs = self.step.workload.knobs;
        let sharded = if matches!(self.step.traffic.data, Data::Layers(_)) { 2 } else { 0 };
        let calls: u32 = inline.iter().map(|calls| calls.count).sum();
        work[Resource::Kernels] * self.constants.get(knobs.launch)
            + f64::from(calls + sharded) * self.constants.get(knobs.collective_launch)
    }
}

/// The CPU launches while the GPU runs, so the slower sets the pace. Neither is even, so each also
/// waits for the other now and then when they are close.
fn slower_of(gpu: f64, host: f64) -> f64 {
    if host > 0.0 { (gpu.powi(4) + host.powi(4)).sqrt().sqrt().max(gpu) } else { gpu }
}
