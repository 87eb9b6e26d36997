//! The order in which rank 0 computes and communicates. It is the last rank to finish a step.

use super::clock::{Activity, Clock, Cost, Direction, Lane, Spent};
use super::model::{Part, PerPart};
use super::prices::{Network, Prices};
use super::stages::Stage;
use super::traffic::{Bucket, CallId, Data, Exchange, Inline};

/// Rank 0's idle time in a 1F1B pipeline, in seconds.
#[derive(Default)]
struct Bubble {
    /// Before its first backward.
    fill: f64,
    /// After each backward that a forward follows.
    steady: f64,
    /// After each later backward but the last.
    drain: f64,
}

impl Prices<'_> {
    /// Runs a whole step: warm-up forwards, then a backward and a forward in turn, then the rest.
    pub fn run(&self, record: bool) -> Clock {
        let layout = &self.step.workload.layout;
        let warm_up = layout.pp.min(layout.grad_accum);
        let (every, bubble) = (layout.reduces_every_micro_batch(), self.bubble(warm_up));
        let mut clock = Clock::new(self.slowdown, record);
        self.forward(&mut clock, true);
        clock.repeat(warm_up - 1, |clock| self.forward(clock, every));
        clock.wait(Cost::Bubble, bubble.fill);
        clock.repeat(layout.grad_accum - warm_up, |clock| {
            self.backward(clock, every);
            clock.wait(Cost::Bubble, bubble.steady);
            self.forward(clock, every);
        });
        clock.repeat(warm_up - 1, |clock| {
            self.backward(clock, every);
            clock.wait(Cost::Bubble, bubble.drain);
        });
        self.backward(&mut clock, true);
        self.finish(&mut clock);
        clock
    }

    /// Records the last micro-batch and the end of the step.
    pub fn run_last_micro_batch(&self) -> Clock {
        let layout = &self.step.workload.layout;
        let mut clock = Clock::new(self.slowdown, true);
        self.forward(&mut clock, layout.grad_accum == 1 || layout.reduces_every_micro_batch());
        self.backward(&mut clock, true);
        self.finish(&mut clock);
        clock
    }

    /// The slowest stage sets the pace, and the others' first and last chunks come on top.
    fn bubble(&self, warm_up: u32) -> Bubble {
        let (layout, stages) = (&self.step.workload.layout, &self.step.workload.stages);
        if layout.pp == 1 {
            return Bubble::default();
        }
        let one_way =
            |stage: &Stage, way: usize| stage.sum(|part| self.blocks[part][way].seconds) + self.boundary;
        let time = |stage: &Stage| one_way(stage, 0) + one_way(stage, 1);
        let (own, slowest) = (time(&stages[0]), stages.iter().map(time).fold(0.0, f64::max));
        let all: f64 = stages.iter().map(|stage| f64::from(stage.ranks) * time(stage)).sum();
        let [batches, chunks, later] = [layout.grad_accum, layout.virtual_stages, warm_up - 1].map(f64::from);
        let full = batches * slowest + (all - slowest) / chunks;
        let idle = full.max(all + (batches - 1.0) * slowest / chunks) - batches * own;
        let steady = slowest - own;
        let ends = idle - steady * f64::from(layout.grad_accum - warm_up);
        let fill = if warm_up > 1 {
            ((all - own - later * one_way(&stages[0], 0)) / chunks).min(ends).max(0.0)
        } else {
            ends
        };
        Bubble { fill, steady, drain: (ends - fill) / later.max(1.0) }
    }

    fn forward(&self, clock: &mut Clock, gathers: bool) {
        match &self.step.traffic.data {
            Data::Layers(units) if gathers => {
                self.gather(clock, &units[Part::Embedding]);
                clock.await_gather();
                self.sharded_pass(clock, units, Direction::Forward);
            }
            _ => self.plain_pass(clock, Direction::Forward),
        }
        self.cross_boundary(clock);
    }

    fn backward(&self, clock: &mut Clock, reduces: bool) {
        self.cross_boundary(clock);
        match &self.step.traffic.data {
            _ if !reduces => self.plain_pass(clock, Direction::Backward),
            Data::Layers(units) => {
                self.sharded_pass(clock, units, Direction::Backward);
                self.reduce(clock, &units[Part::Embedding]);
            }
            Data::Buckets(buckets) => self.bucketed_backward(clock, buckets),
        }
        clock.await_all();
    }

    /// The first stage's parts, in the order that a pass meets them.
    fn parts(&self, direction: Direction) -> [(Part, u32); 4] {
        let mut parts = Part::ALL.map(|part| (part, self.step.workload.stages[0].parts[part]));
        if direction == Direction::Backward {
            parts.reverse();
        }
        parts
    }

    fn plain_pass(&self, clock: &mut Clock, direction: Direction) {
        for (part, count) in self.parts(direction) {
            clock.repeat(count, |clock| self.compute(clock, part, direction));
        }
    }

    /// Each layer waits for its own weights, asks for the next layer's, and in backward hands on
    /// its gradients.
    fn sharded_pass(&self, clock: &mut Clock, units: &PerPart<[Exchange; 2]>, direction: Direction) {
        let gathers = direction == Direction::Forward || self.step.workload.layout.reshards();
        let prefetch = |clock: &mut Clock, part: Option<Part>| {
            if let Some(part) = part.filter(|_| gathers) {
                self.gather(clock, &units[part]);
            }
        };
        let layer = |clock: &mut Clock, part: Part, next: Option<Part>| {
            clock.await_gather();
            prefetch(clock, next);
            self.compute(clock, part, direction);
            if direction == Direction::Backward {
                self.reduce(clock, &units[part]);
            }
        };
        let [opening, early, late, closing] = self.parts(direction);
        let mut runs = [early, late].into_iter().filter(|&(_, count)| count > 0).peekable();
        prefetch(clock, runs.peek().map(|run| run.0));
        clock.repeat(opening.1, |clock| self.compute(clock, opening.0, direction));
        while let Some((part, count)) = runs.next() {
            clock.repeat(count - 1, |clock| layer(clock, part, Some(part)));
            layer(clock, part, runs.peek().map(|run| run.0));
        }
        clock.repeat(closing.1, |clock| self.compute(clock, closing.0, direction));
    }

    fn bucketed_backward(&self, clock: &mut Clock, buckets: &[Bucket]) {
        let mut waiting = buckets.iter().peekable();
        if self.step.workload.layout.overlaps_buckets() {
            let parts = self.parts(Direction::Backward).into_iter();
            for (part, passed) in parts.flat_map(|(part, count)| (0..count).map(move |_| part)).zip(1..) {
                self.compute(clock, part, Direction::Backward);
                while let Some(bucket) = waiting.next_if(|bucket| bucket.full_after <= passed) {
                    self.reduce(clock, &[bucket.exchange]);
                }
            }
        } else {
            self.plain_pass(clock, Direction::Backward);
        }
        waiting.for_each(|bucket| self.reduce(clock, &[bucket.exchange]));
    }

    /// The optimizer, and the gathering of what it updated.
    fn finish(&self, clock: &mut Clock) {
        let workload = &self.step.workload;
        if let Some(call) = self.step.traffic.tied {
            clock.note_model_call(call, self.calls[call.0]);
            clock.wait(Cost::Pipeline, self.calls[call.0]);
        }
        clock.wait(Cost::Data, self.heavier_stages_delay());
        let optimizer = workload.price(&workload.optimizer(), self.constants).total() / self.step.gpu_speed;
        clock.compute(
            Activity::Other(Cost::Optimizer),
            &Spent::of(Cost::Optimizer, optimizer),
            optimizer,
            optimizer,
        );
        if let Data::Buckets(buckets) = &self.step.traffic.data {
            self.gather_updated(clock, buckets);
        }
        if workload.model.transformer().is_some() {
            clock.wait(Cost::Launch, self.constants.get(workload.knobs.step_overhead));
        }
        if self.network != Network::Free && workload.layout.gpus > 1 {
            let doublings = f64::from(workload.layout.gpus).log2();
            clock.wait(
                Cost::Stragglers,
                clock.now * doublings * self.constants.get(workload.knobs.straggling),
            );
        }
    }

    /// A later stage with more to exchange has its own pass to hide that in, and the passes of the
    /// stages before it.
    fn heavier_stages_delay(&self) -> f64 {
        let Some((stage, pools)) = &self.step.traffic.heavier else { return 0.0 };
        let layout = &self.step.workload.layout;
        let passes =
            f64::from(layout.overlaps_buckets()) + f64::from(stage.rank) / f64::from(layout.virtual_stages);
        let delay = |way: usize, calls: fn(&Exchange) -> [Option<CallId>; 2]| {
            let seconds: f64 = pools.iter().flat_map(calls).flatten().map(|call| self.calls[call.0]).sum();
            (seconds - passes * stage.sum(|part| self.blocks[part][way].seconds)).max(0.0)
        };
        delay(0, |pool| [pool.gather, None]) + delay(1, |pool| [pool.reduce, pool.replicas])
    }

    /// Megatron waits for the first bucket, and gathers the others during the next step's forward.
    fn gather_updated(&self, clock: &mut Clock, buckets: &[Bucket]) {
        let workload = &self.step.workload;
        let gathers = || buckets.iter().rev().filter_map(|bucket| bucket.exchange.gather);
        gathers().for_each(|call| self.launch(clock, Lane::Shards, Some(call)));
        if workload.layout.is_tuned_megatron() {
            let forward = workload.stages[0].sum(|part| self.blocks[part][0].seconds);
            clock.spill(forward.min(gathers().skip(1).map(|call| self.calls[call.0]).sum()));
        } else {
            clock.await_all();
        }
    }

    fn compute(&self, clock: &mut Clock, part: Part, direction: Direction) {
        let block = &self.blocks[part][direction as usize];
        self.note(clock, &self.step.traffic.inline[part][direction as usize]);
        clock.compute(Activity::Pass(part, direction), &block.spent, block.seconds, block.busy);
    }

    fn cross_boundary(&self, clock: &mut Clock) {
        self.note(clock, &self.step.traffic.boundary);
        clock.wait(Cost::Pipeline, self.boundary);
    }

    fn note(&self, clock: &mut Clock, inline: &[Inline]) {
        if !clock.is_recording() {
            return;
        }
        for calls in inline {
            (0..calls.count).for_each(|_| clock.note_model_call(calls.call, self.calls[calls.call.0]));
        }
    }

    fn gather(&self, clock: &mut Clock, unit: &[Exchange]) {
        unit.iter().for_each(|pool| self.launch(clock, Lane::Shards, pool.gather));
        clock.expect_gather();
    }

    fn reduce(&self, clock: &mut Clock, unit: &[Exchange]) {
        for pool in unit {
            self.launch(clock, Lane::Shards, pool.reduce);
            self.launch(clock, Lane::Replicas, pool.replicas);
        }
    }

    fn launch(&self, clock: &mut Clock, lane: Lane, call: Option<CallId>) {
        if let Some(call) = call {
            clock.launch(lane, call, self.calls[call.0]);
        }
    }
}
