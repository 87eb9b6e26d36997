//! What one GPU of each pipeline stage holds and computes, before anything is routed.

use std::sync::Arc;

use super::clock::{Cost, Spent};
use super::kernels::Pass;
use super::layout::predates_bf16;
use super::model::{Model, Part, PerPart, Split, Tensor};
use super::options::{Framework, TrainOptions};
use super::work::{Knobs, Peaks, Resource, Work};
use super::{Layout, stages};
use crate::catalog::Constants;
use crate::error::Result;
use crate::topology::Topology;
use crate::units::Bytes;

/// Parameters are reduced and sharded among the ranks that hold the same ones, and under expert
/// parallelism those differ between the two pools.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pool {
    Dense,
    Experts,
}

impl Pool {
    pub const ALL: [Self; 2] = [Self::Dense, Self::Experts];
}

/// The ranks that hold a pool, `stride` apart, in groups of `shards` that share its state.
#[derive(Clone, Copy, Debug)]
pub struct Holders {
    pub ranks: u32,
    pub shards: u32,
    pub stride: u32,
}

/// One GPU's piece of a weight tensor, before data-parallel sharding.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub pool: Pool,
    /// With the padding that makes it divide among its shards.
    pub elements: f64,
}

/// A model laid out on a cluster. It knows its memory; a [`Step`](super::Step) adds the time.
#[derive(Clone, Debug)]
pub struct Workload {
    pub(super) model: Arc<Model>,
    pub(super) layout: Layout,
    pub(super) holders: [Holders; 2],
    /// In forward order.
    pub(super) pieces: PerPart<Vec<Piece>>,
    /// The pieces' elements, by pool.
    pub(super) weights: PerPart<[f64; 2]>,
    pub(super) passes: PerPart<Pass>,
    pub(super) stages: Vec<stages::Stage>,
    pub(super) peaks: Peaks,
    pub(super) knobs: &'static Knobs,
    pub(super) gpu: String,
    pub(super) capacity: Bytes,
    pub(super) predates_bf16: bool,
}

impl Workload {
    /// Checks the options. An error blames one of them by its name.
    pub fn new(model: &Arc<Model>, options: &TrainOptions, topology: &Topology) -> Result<Self> {
        let layout = Layout::new(model, options, topology)?;
        let (expert_ranks, expert_shards) = layout.expert_ranks();
        let holders = [
            Holders { ranks: layout.data_ranks(), shards: layout.shard_size, stride: layout.tp },
            Holders { ranks: expert_ranks, shards: expert_shards, stride: layout.ep },
        ];
        let vocabulary = model.transformer().map_or(0, |shape| layout.padded_vocabulary(shape.vocabulary));
        let tensors = model.tensors(vocabulary, layout.seq_len, layout.pp > 1);
        let pieces: PerPart<Vec<Piece>> = PerPart::from_fn(|part| {
            tensors[part].iter().map(|tensor| piece(tensor, &layout, &holders)).collect()
        });
        let weights = PerPart::from_fn(|part| {
            Pool::ALL.map(|pool| pieces[part].iter().filter(|p| p.pool == pool).map(|p| p.elements).sum())
        });
        let peaks = Peaks::new(topology.gpu(), layout.precision, layout.framework);
        let passes = PerPart::from_fn(|part| {
            let pass = Pass::new(model, part, &layout, &peaks);
            with_weight_traffic(pass, weights[part].iter().sum(), &layout, &peaks)
        });
        Ok(Self {
            stages: stages::divide(model, &passes, &layout),
            model: Arc::clone(model),
            knobs: Knobs::of(topology.gpu(), layout.framework, layout.compile),
            gpu: topology.gpu().name.clone(),
            capacity: topology.gpu().memory,
            predates_bf16: predates_bf16(topology.gpu()),
            layout,
            holders,
            pieces,
            weights,
            passes,
            peaks,
        })
    }

    /// The options, with every default filled in.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// A part's parameters on one GPU, when gathered.
    pub(super) fn whole(&self, part: Part) -> f64 {
        self.weights[part].iter().sum()
    }

    /// A part's parameters in one GPU's shard.
    pub(super) fn shard(&self, part: Part) -> f64 {
        self.weights[part].iter().zip(&self.holders).map(|(weights, of)| weights / f64::from(of.shards)).sum()
    }

    /// The time that a healthy GPU is busy with `work`, within a whole trainer.
    pub(super) fn price(&self, work: &Work, constants: &Constants) -> Spent {
        let (knobs, mut pace) = (self.knobs, 1.0);
        if work[Resource::Measured] == 0.0 {
            pace *= constants.get(knobs.pace);
            pace *= if knobs.are_checked() { 1.0 } else { constants.get(knobs.unchecked_pace) };
        }
        knobs.price(work, constants) * pace
    }

    /// The same for one pass over a part.
    pub(super) fn price_pass(&self, part: Part, work: &Work, constants: &Constants) -> Spent {
        let mut spent = self.price(work, constants);
        if part == Part::Sparse {
            for cost in [Cost::Matrix, Cost::MemoryBound] {
                spent[cost] *= constants.get(self.knobs.expert_pace);
            }
        }
        spent
    }

    /// AdamW over the first stage's shard, and the passes that go with it.
    pub(super) fn optimizer(&self) -> Work {
        /// Reading the gradient, and reading and writing the weight and both moments.
        const ADAM: f64 = 28.0;
        /// Measuring and clipping the gradient.
        const CLIPPING: f64 = 12.0;
        let (stage, stored) = (&self.stages[0], self.layout.stored());
        let (whole, shard) = (stage.sum(|part| self.whole(part)), stage.sum(|part| self.shard(part)));
        let bytes = match (self.layout.framework, self.layout.gathers_layers()) {
            _ if self.model.transformer().is_none() => shard * ADAM,
            (Framework::Transformers, true) => shard * ADAM,
            // DDP copies each gradient into its bucket and back.
            (Framework::Transformers, false) => shard * ADAM + whole * 4.0 * stored.gradient,
            (_, true) => shard * (ADAM + CLIPPING),
            // The master weights are copied to the model's, and the gradients cleared.
            (_, false) => shard * (ADAM + CLIPPING + 4.0 + stored.weight) + whole * stored.gradient,
        };
        Work::of(Resource::Stream, bytes / self.peaks.memory)
    }

    /// The FLOPs that the model's definition needs in one step, over all GPUs.
    pub(super) fn flops(&self) -> f64 {
        let Layout { gpus, pp, grad_accum, .. } = self.layout;
        let counts = self.model.counts();
        let replica: f64 =
            Part::ALL.iter().map(|&part| f64::from(counts[part]) * self.passes[part].flops).sum();
        replica * f64::from(gpus / pp) * f64::from(grad_accum)
    }
}

fn piece(tensor: &Tensor, layout: &Layout, holders: &[Holders; 2]) -> Piece {
    let (pool, slices) = match tensor.split {
        Split::Whole => (Pool::Dense, 1),
        Split::Expert if layout.ep > 1 => (Pool::Experts, layout.ep),
        Split::Sliced | Split::Expert => (Pool::Dense, layout.tp),
    };
    // FSDP2 shards each tensor by rows. A tensor sliced by tp is cut along its longer side.
    let pads = layout.gathers_layers() && layout.is_plain_pytorch();
    let multiple = if pads { holders[pool as usize].shards.into() } else { 1 };
    let (rows, columns) = if tensor.rows >= tensor.columns {
        (tensor.rows.div_ceil(slices.into()), tensor.columns)
    } else {
        (tensor.rows, tensor.columns.div_ceil(slices.into()))
    };
    Piece { pool, elements: rows.next_multiple_of(multiple) as f64 * columns as f64 }
}

/// Adds what each micro-batch does to a part's weights and gradients, besides multiplying them.
fn with_weight_traffic(mut pass: Pass, weights: f64, layout: &Layout, peaks: &Peaks) -> Pass {
    if pass.forward[Resource::Measured] > 0.0 {
        return pass;
    }
    let each = |resource, bytes: f64| Work::of(resource, weights * bytes / peaks.memory);
    let (element, gradient) = (layout.element_bytes(), layout.stored().gradient);
    if layout.autocasts() {
        pass.forward += each(Resource::Stream, 4.0 + element);
        pass.backward += each(Resource::Strided, 4.0 + element);
    }
    if layout.gathers_layers() && layout.pp == 1 {
        let gather = each(Resource::ShardCopies, 2.0 * element);
        pass.forward += gather;
        pass.backward += gather * f64::from(layout.reshards());
        pass.backward += each(Resource::Stream, element + layout.reduced_bytes());
    } else if layout.framework != Framework::Megatron && (layout.grad_accum > 1 || !layout.autocasts()) {
        // Megatron adds to its gradient buffer within the product.
        pass.backward += each(Resource::Stream, element + 2.0 * gradient);
    }
    pass
}
