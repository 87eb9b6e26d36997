//! The collectives of a step, each routed on its real groups of ranks.

use std::sync::Arc;

use super::Workload;
use super::clock::Cost;
use super::model::{Part, PerPart, Transformer};
use super::options::{Framework, Recompute, Strategy};
use super::racks::Racks;
use super::share::{Holders, Pool};
use super::stages::Stage;
use crate::collective::Op;
use crate::cost::{Engine, Groups, Routed};
use crate::error::Result;
use crate::topology::Job;
use crate::units::Bytes;

/// A place in [`Traffic::calls`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallId(pub usize);

/// A collective of one size, which a step may make many times.
#[derive(Clone, Debug)]
pub struct Call {
    pub op: Op,
    /// As nccl-tests counts them.
    pub bytes: Bytes,
    pub ranks: u32,
    /// The parallel axis that it serves.
    pub axis: Cost,
    pub routed: Arc<Routed>,
}

/// Calls in the middle of a pass, which wait for them unless the framework hides them.
#[derive(Clone, Copy, Debug)]
pub struct Inline {
    pub call: CallId,
    pub count: u32,
    /// Nothing waits for it at once, so it hides in any framework.
    pub prefetched: bool,
}

/// The calls that keep some parameters in step across the ranks that hold them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exchange {
    pub gather: Option<CallId>,
    pub reduce: Option<CallId>,
    /// Follows `reduce`, across the replicas of a shard.
    pub replicas: Option<CallId>,
}

#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    /// How many parts backward has passed when the bucket is full.
    pub full_after: u32,
    pub exchange: Exchange,
}

/// The first stage's data-parallel traffic.
#[derive(Clone, Debug)]
pub enum Data {
    /// For each pool. The embedding's entry is the root unit, which has the head too.
    Layers(Box<PerPart<[Exchange; 2]>>),
    Buckets(Vec<Bucket>),
}

#[derive(Clone, Debug)]
pub struct Traffic {
    pub calls: Vec<Call>,
    /// In forward and in backward.
    pub inline: PerPart<[Vec<Inline>; 2]>,
    /// What a stage passes on for one micro-batch, in either direction.
    pub boundary: Vec<Inline>,
    /// The gradient that the two copies of a tied embedding swap.
    pub tied: Option<CallId>,
    pub data: Data,
    /// Where a model opens with dense layers: the next stage that has more experts than the first,
    /// and what it exchanges beyond the first's share.
    pub heavier: Option<(Stage, [Exchange; 2])>,
    pub racks: Racks,
}

impl Traffic {
    pub fn new(workload: &Workload, job: Job, engine: &Engine) -> Result<Self> {
        let racks = Racks::of(&workload.layout, job, engine)?;
        let mut router = Router { workload, job, racks, engine, calls: Vec::new(), groups: Vec::new() };
        let (mut inline, mut boundary, mut tied) = (PerPart::<[Vec<Inline>; 2]>::default(), Vec::new(), None);
        if let Some(shape) = workload.model.transformer() {
            for part in Part::ALL.into_iter().filter(|&part| workload.model.counts()[part] > 0) {
                inline.0[part as usize] = router.inline(shape, part)?;
            }
            boundary = router.boundary(shape)?;
            let gradient = workload.whole(Part::Embedding) * workload.layout.reduced_bytes();
            tied = if shape.tied { router.along(Cost::Pipeline, Op::SendRecv, gradient)? } else { None };
        }
        let data = if workload.layout.gathers_layers() { router.layers()? } else { router.buckets()? };
        let heavier = router.heavier()?;
        Ok(Self { calls: router.calls, inline, boundary, tied, data, heavier, racks })
    }
}

struct Router<'a> {
    workload: &'a Workload,
    job: Job,
    racks: Racks,
    engine: &'a Engine,
    calls: Vec<Call>,
    /// Each call's size and stride.
    groups: Vec<[u32; 2]>,
}

fn inline(call: Option<CallId>, count: u32) -> Option<Inline> {
    call.filter(|_| count > 0).map(|call| Inline { call, count, prefetched: false })
}

impl Router<'_> {
    /// A call in all groups of this size and stride at once. Groups of one make none.
    fn call(&mut self, axis: Cost, op: Op, [size, stride]: [u32; 2], bytes: f64) -> Result<Option<CallId>> {
        if size < 2 || bytes < 1.0 {
            return Ok(None);
        }
        let (bytes, mut routed) = (Bytes(bytes.min(Bytes::MAX.as_f64()) as u64), None);
        for (index, call) in self.calls.iter().enumerate() {
            if call.op == op && self.groups[index] == [size, stride] {
                if call.bytes == bytes && call.axis == axis {
                    return Ok(Some(CallId(index)));
                }
                routed = Some(&call.routed);
            }
        }
        let routed = match routed {
            Some(routed) => Arc::clone(routed),
            None => {
                let job = self.racks.job_for(size * stride, self.job);
                self.engine.route(op, Groups { job, size, stride }, None)?
            }
        };
        self.calls.push(Call { op, bytes, ranks: size, axis, routed });
        self.groups.push([size, stride]);
        Ok(Some(CallId(self.calls.len() - 1)))
    }

    /// A call along one axis of model parallelism.
    fn along(&mut self, axis: Cost, op: Op, bytes: f64) -> Result<Option<CallId>> {
        let layout = &self.workload.layout;
        let group = match axis {
            Cost::Tensor => [layout.tp, 1],
            Cost::Context => [layout.cp, layout.tp],
            Cost::Expert => [layout.ep, 1],
            _ => [layout.pp, layout.gpus / layout.pp],
        };
        self.call(axis, op, group, bytes)
    }

    /// The bytes of one micro-batch's residual stream.
    fn stream(&self, shape: &Transformer) -> f64 {
        let layout = &self.workload.layout;
        layout.local_tokens() * f64::from(shape.hidden) * layout.element_bytes()
    }

    fn inline(&mut self, shape: &Transformer, part: Part) -> Result<[Vec<Inline>; 2]> {
        let layout = self.workload.layout;
        // How often the stream enters a sliced region, and how often it leaves one.
        let (entries, exits) = match part {
            Part::Embedding => (0, 1),
            Part::Head => (1, 0),
            Part::Sparse if layout.ep > 1 && shape.experts.is_some_and(|e| e.shared_ffn == 0) => (1, 1),
            Part::Dense | Part::Sparse => (2, 2),
        };
        let [mut forward, mut backward] = self.tensor(self.stream(shape), entries, exits)?;
        if matches!(part, Part::Embedding | Part::Head) {
            return Ok([forward, backward]);
        }
        let [context, context_back] = self.context(shape)?;
        forward.extend(context.into_iter().flatten());
        backward.extend(context_back.into_iter().flatten());
        if let Some(experts) = shape.experts.filter(|_| part == Part::Sparse) {
            let routed = self.stream(shape) * f64::from(experts.per_token) / f64::from(layout.tp);
            let there_and_back = inline(self.along(Cost::Expert, Op::AllToAll, routed)?, 2);
            forward.extend(there_and_back);
            backward.extend(there_and_back);
        }
        match layout.recompute {
            Recompute::Full => backward.extend(&forward),
            Recompute::Selective if !layout.is_plain_pytorch() => backward.extend(context[0]),
            _ => {}
        }
        Ok([forward, backward])
    }

    /// With sequence parallelism an all-reduce becomes a reduce-scatter and an all-gather, and
    /// backward gathers each region's input again.
    fn tensor(&mut self, bytes: f64, entries: u32, exits: u32) -> Result<[Vec<Inline>; 2]> {
        if !self.workload.layout.sequence_parallel {
            let reduce = self.along(Cost::Tensor, Op::AllReduce, bytes)?;
            return Ok([exits, entries].map(|count| inline(reduce, count).into_iter().collect()));
        }
        let gather = self.along(Cost::Tensor, Op::AllGather, bytes)?;
        let scatter = self.along(Cost::Tensor, Op::ReduceScatter, bytes)?;
        let again = inline(gather, entries).map(|calls| Inline { prefetched: true, ..calls });
        let forward = [inline(gather, entries), inline(scatter, exits), None];
        let backward = [inline(gather, exits), again, inline(scatter, entries)];
        Ok([forward, backward].map(|calls| calls.into_iter().flatten().collect()))
    }

    /// Megatron passes keys and values round a ring during attention; PyTorch gathers them first.
    fn context(&mut self, shape: &Transformer) -> Result<[[Option<Inline>; 2]; 2]> {
        let layout = self.workload.layout;
        let (key, value) = shape.head_dims();
        let width = f64::from(shape.kv_heads.div_ceil(layout.tp)) * (key + value) as f64;
        let bytes = layout.local_tokens() * width * layout.element_bytes();
        if layout.is_plain_pytorch() {
            let all = bytes * f64::from(layout.cp);
            let gather = inline(self.along(Cost::Context, Op::AllGather, all)?, 1);
            let scatter = inline(self.along(Cost::Context, Op::ReduceScatter, all)?, 1);
            return Ok([[gather, None], [gather, scatter]]);
        }
        let mut ring = |bytes| -> Result<_> {
            let steps = inline(self.along(Cost::Context, Op::SendRecv, bytes)?, layout.cp - 1);
            Ok([steps.map(|steps| Inline { prefetched: true, ..steps }), None])
        };
        Ok([ring(bytes)?, ring(2.0 * bytes)?])
    }

    /// Each tensor-parallel rank sends its slice. Without sequence parallelism the next stage
    /// gathers the slices.
    fn boundary(&mut self, shape: &Transformer) -> Result<Vec<Inline>> {
        let (layout, bytes) = (self.workload.layout, self.stream(shape));
        let send = self.along(Cost::Pipeline, Op::SendRecv, bytes / f64::from(layout.tp))?;
        let gathers = send.is_some() && !layout.sequence_parallel;
        let gather =
            if gathers { self.call(Cost::Pipeline, Op::AllGather, [layout.tp, 1], bytes)? } else { None };
        Ok([send, gather].into_iter().filter_map(|call| inline(call, layout.virtual_stages)).collect())
    }

    fn exchange(&mut self, pool: Pool, elements: f64) -> Result<Exchange> {
        let layout = self.workload.layout;
        let Holders { ranks, shards, stride } = self.workload.holders[pool as usize];
        let weight = if layout.gathers_layers() { layout.element_bytes() } else { layout.stored().weight };
        let gradients = elements * layout.reduced_bytes();
        let gather = self.call(Cost::Data, Op::AllGather, [shards, stride], elements * weight)?;
        // DDP, PyTorch's sharded optimizer and DeepSpeed's first two stages all-reduce whole buckets.
        let scatters = layout.gathers_layers()
            || layout.framework == Framework::Megatron && layout.strategy != Strategy::Ddp;
        if !scatters {
            let reduce = self.call(Cost::Data, Op::AllReduce, [ranks, stride], gradients)?;
            return Ok(Exchange { gather, reduce, replicas: None });
        }
        let (replicas, shard) = ([ranks / shards, stride * shards], gradients / f64::from(shards));
        Ok(Exchange {
            gather,
            reduce: self.call(Cost::Data, Op::ReduceScatter, [shards, stride], gradients)?,
            replicas: self.call(Cost::Data, Op::AllReduce, replicas, shard)?,
        })
    }

    fn heavier(&mut self) -> Result<Option<(Stage, [Exchange; 2])>> {
        let Workload { stages, weights, .. } = self.workload;
        let first = &stages[0];
        let has_more = |stage: &&Stage| stage.parts[Part::Sparse] > first.parts[Part::Sparse];
        let Some(stage) = stages.iter().find(has_more).filter(|_| first.parts[Part::Dense] > 0) else {
            return Ok(None);
        };
        let [dense, experts] = Pool::ALL.map(|pool| {
            let held = |stage: &Stage| stage.sum(|part| weights[part][pool as usize]);
            self.exchange(pool, held(stage) - held(first))
        });
        Ok(Some((*stage, [dense?, experts?])))
    }

    fn layers(&mut self) -> Result<Data> {
        let (weights, stage) = (&self.workload.weights, &self.workload.stages[0]);
        let mut units = PerPart::<[Exchange; 2]>::default();
        for part in stage.held().filter(|&part| part != Part::Head) {
            let head = if part == Part::Embedding { stage.parts[Part::Head] } else { 0 };
            for pool in Pool::ALL {
                let elements =
                    weights[part][pool as usize] + f64::from(head) * weights[Part::Head][pool as usize];
                units.0[part as usize][pool as usize] = self.exchange(pool, elements)?;
            }
        }
        Ok(Data::Layers(Box::new(units)))
    }

    /// Tensors join a bucket in the order that their gradients arrive, and are never split.
    fn buckets(&mut self) -> Result<Data> {
        let Workload { layout, pieces, stages, .. } = self.workload;
        let [mut cap, later_cap] = layout.bucket_caps().map(|bytes| bytes / layout.stored().gradient);
        let (mut buckets, mut known) = (Vec::new(), Vec::<(Pool, f64, Exchange)>::new());
        let mut close = |pool: Pool, elements: f64, full_after: u32| -> Result<()> {
            let seen = known.iter().find(|(of, size, _)| (*of, *size) == (pool, elements)).map(|seen| seen.2);
            let exchange = seen.map_or_else(|| self.exchange(pool, elements), Ok)?;
            known.extend(seen.is_none().then_some((pool, elements, exchange)));
            buckets.push(Bucket { full_after, exchange });
            Ok(())
        };
        let (mut filling, mut passed) = ([0.0; 2], 0);
        for part in stages[0].held().rev() {
            for _ in 0..stages[0].parts[part] {
                passed += 1;
                for piece in pieces[part].iter().rev() {
                    let filled = &mut filling[piece.pool as usize];
                    *filled += piece.elements;
                    if *filled >= cap {
                        close(piece.pool, std::mem::take(filled), passed)?;
                        cap = later_cap;
                    }
                }
            }
        }
        Pool::ALL.into_iter().try_for_each(|pool| close(pool, filling[pool as usize], passed))?;
        Ok(Data::Buckets(buckets))
    }
}
