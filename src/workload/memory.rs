//! The most memory that any GPU has allocated during a step, and what it holds at that moment.

use super::model::Part;
use super::options::{Framework, Recompute, Strategy};
use super::stages::Stage;
use super::{Layout, Workload};
use crate::catalog::Constants;
use crate::units::Bytes;

/// One GPU's memory at its peak, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Memory {
    parameters: f64,
    gradients: f64,
    optimizer: f64,
    activations: f64,
    logits: f64,
    /// Whole copies of weights: FSDP's gathered layers, or autocast's 16-bit ones.
    gathered: f64,
    /// Buckets, and gradients on their way to being reduced.
    buffers: f64,
}

impl Memory {
    /// Named parts that sum to the peak.
    pub fn parts(&self) -> [(&'static str, Bytes); 7] {
        [
            ("parameters", self.parameters),
            ("gradients", self.gradients),
            ("optimizer", self.optimizer),
            ("activations", self.activations),
            ("logits", self.logits),
            ("gathered", self.gathered),
            ("buffers", self.buffers),
        ]
        .map(|(name, bytes)| (name, Bytes(bytes as u64)))
    }

    /// The bytes that tensors take.
    pub fn peak(&self) -> Bytes {
        Bytes(self.parts().iter().fold(0, |sum, (_, part)| sum.saturating_add(part.0)))
    }
}

impl Workload {
    /// The fullest GPU at its fullest moment.
    pub fn memory(&self) -> Memory {
        let moments = self.stages.iter().flat_map(|stage| self.moments(stage));
        moments.max_by_key(Memory::peak).unwrap_or_default()
    }

    /// What tensors may take of a GPU's memory, after the CUDA context, NCCL and fragmentation.
    pub fn usable_memory(&self) -> Bytes {
        let [reserved, gaps] =
            [self.knobs.reserved_memory, self.knobs.fragmentation].map(|id| Constants::catalog().get(id));
        Bytes((self.capacity.as_f64() * (1.0 - gaps) - reserved) as u64)
    }

    /// Whether the peak is within the usable memory.
    pub fn fits(&self) -> bool {
        self.memory().peak() <= self.usable_memory()
    }

    /// The end of forward, the start of backward, backward through the last layer, and its end.
    fn moments(&self, stage: &Stage) -> [Memory; 4] {
        let (layout, base) = (&self.layout, self.state(stage));
        let element = layout.element_bytes();
        let of_layers = |size: &dyn Fn(Part) -> f64| {
            stage
                .held()
                .filter(|part| matches!(part, Part::Dense | Part::Sparse))
                .map(size)
                .fold(0.0, f64::max)
        };
        let held = |part| f64::from(stage.parts[part]);
        let (layer, working) =
            (of_layers(&|part| self.whole(part)), of_layers(&|part| self.passes[part].workspace[1]));
        let root =
            held(Part::Embedding) * self.whole(Part::Embedding) + held(Part::Head) * self.whole(Part::Head);
        let whole = stage.sum(|part| self.whole(part));
        let head = &self.passes[Part::Head];
        let logits = |direction: usize| held(Part::Head) * (head.saved + head.workspace[direction]);
        let activations = in_flight(layout, stage.rank)
            * stage.sum(|part| if part == Part::Head { 0.0 } else { self.passes[part].saved });

        // Whole weights at the end of forward and through backward, and FSDP's unreduced gradients.
        let [cached, gathered] =
            self.whole_weights(whole, root, root + layer).map(|weights| weights * element);
        let sharding = layout.gathers_layers() && layout.pp == 1;
        let unreduced = |computed: f64, queued: f64| {
            f64::from(sharding) * (computed * element + queued * layout.reduced_bytes())
        };
        let prefetched = if layout.reshards() { layer * element } else { 0.0 };
        // Hugging Face's loops free the gradients between steps.
        let frees = layout.framework == Framework::Transformers && layout.grad_accum == 1;
        let early = Memory { gradients: if frees { 0.0 } else { base.gradients }, activations, ..base };
        [
            Memory { logits: logits(0), gathered: cached, ..early },
            Memory { logits: logits(1), gathered, ..early },
            Memory {
                activations: activations + working,
                gathered: gathered + prefetched,
                buffers: base.buffers + unreduced(layer + self.output_weights(stage), 0.0),
                ..early
            },
            Memory {
                activations: if root > layer { 0.0 } else { working },
                gathered: if sharding { (root + layer) * element } else { 0.0 },
                buffers: base.buffers
                    + unreduced(root.max(layer), root.max(layer) + layer)
                    + self.tied_gradient(stage),
                ..base
            },
        ]
    }

    /// Parameters, gradients, optimizer state and buckets.
    fn state(&self, stage: &Stage) -> Memory {
        let (layout, stored) = (&self.layout, self.layout.stored());
        let (whole, shard) = (stage.sum(|part| self.whole(part)), stage.sum(|part| self.shard(part)));
        let shards_gradients = layout.gathers_layers() || layout.reduces_every_micro_batch();
        let buffers = match (layout.gathers_layers(), layout.framework) {
            (true, _) if layout.pp > 1 => whole * layout.reduced_bytes(),
            (true, _) => 0.0,
            (false, Framework::Transformers) if layout.data_ranks() > 1 => whole * stored.gradient,
            (false, _) if layout.strategy == Strategy::Zero2 => {
                layout.bucket_caps()[1].min(whole * stored.gradient)
            }
            (false, _) => 0.0,
        };
        Memory {
            parameters: stored.weight * if layout.gathers_layers() { shard } else { whole },
            gradients: stored.gradient * if shards_gradients { shard } else { whole },
            optimizer: stored.optimizer * shard,
            buffers,
            ..Memory::default()
        }
    }

    /// How many weights have a whole working copy at the end of forward, and early in backward.
    fn whole_weights(&self, all: f64, root: f64, root_and_layer: f64) -> [f64; 2] {
        let layout = &self.layout;
        if layout.reshards() {
            [root_and_layer; 2]
        } else if layout.gathers_layers() {
            [all; 2]
        } else if layout.autocasts() {
            // The embedding is looked up in fp32. A recomputed layer drops its copies after forward.
            let output = self.output_weights(&self.stages[self.stages.len() - 1]);
            let cast = all - root + output;
            [cast, if layout.recompute == Recompute::Full { output } else { cast }]
        } else {
            [0.0; 2]
        }
    }

    /// The weights of the output matrix, if this stage applies it.
    fn output_weights(&self, stage: &Stage) -> f64 {
        let tied = self.model.transformer().is_some_and(|shape| shape.tied) && self.layout.pp == 1;
        f64::from(stage.parts[Part::Head]) * self.whole(if tied { Part::Embedding } else { Part::Head })
    }

    /// A tied embedding gets two gradients, which are then summed.
    fn tied_gradient(&self, stage: &Stage) -> f64 {
        let tied = self.model.transformer().is_some_and(|shape| shape.tied);
        let bytes = if self.layout.autocasts() { 4.0 } else { self.layout.element_bytes() };
        f64::from(tied) * self.output_weights(stage) * bytes
    }
}

/// The micro-batches whose activations a pipeline rank holds at once.
fn in_flight(layout: &Layout, rank: u32) -> f64 {
    let [pp, chunks, rank] = [layout.pp, layout.virtual_stages, rank].map(f64::from);
    let started =
        if chunks > 1.0 { (2.0 * (pp - rank - 1.0) + (chunks - 1.0) * pp + 1.0) / chunks } else { pp - rank };
    started.min(layout.grad_accum.into())
}
