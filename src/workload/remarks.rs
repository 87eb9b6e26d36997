//! What a user should know about a step besides its figures.

use super::model::Transformer;
use super::options::{Attention, Framework, Precision, Recompute, Strategy};
use super::{Layout, Step, Workload};
use crate::catalog::Constants;
use crate::units::Count;

/// Several times the largest batch that a language model is known to have trained with.
const MOST_USUAL_TOKENS: f64 = 5e8;

impl Step {
    /// What was assumed, or allowed although it is unusual.
    pub(super) fn notes(&self, constants: &Constants) -> Vec<String> {
        let Workload { model, layout, knobs, .. } = &self.workload;
        let mut notes = model.notes.clone();
        if let Some(shape) = model.transformer() {
            notes.extend(shape_notes(shape, layout));
            notes.extend(self.workload.pipeline_notes());
        }
        if layout.strategy == Strategy::Hsdp && layout.shard_size == layout.data_ranks() {
            notes.push("there is one sharding group, so hsdp is the same as fsdp".into());
        }
        if layout.precision == Precision::Fp32 && self.workload.peaks.on_tensor_cores {
            notes.push("fp32 products are taken to run in TF32, as trainers set them to".into());
        }
        notes.extend(self.traffic.racks.note());
        let checked = constants.get(knobs.checked_gpus);
        if f64::from(layout.gpus) > checked {
            notes.push(format!(
                "steps are checked against runs on up to {checked} GPUs; more is an extrapolation"
            ));
        }
        for note in self.traffic.calls.iter().flat_map(|call| call.routed.notes()) {
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        notes
    }

    /// Reasons to doubt the figures, or that the run cannot happen.
    pub(super) fn warnings(&self, constants: &Constants) -> Vec<String> {
        let Workload { layout, predates_bf16, knobs, gpu, .. } = &self.workload;
        let mut warnings: Vec<String> = self.workload.memory_warning().into_iter().collect();
        if self.gpu_speed < 1.0 {
            let speed = self.gpu_speed * 100.0;
            warnings.push(format!("one GPU runs at {speed:.0}% of its speed, and every rank waits for it"));
        }
        warnings.extend(self.traffic.racks.warning());
        if layout.tokens() > MOST_USUAL_TOKENS {
            let tokens = Count(layout.tokens() as u64);
            warnings
                .push(format!("a step has {tokens} tokens; the global batch counts sequences, not tokens"));
        }
        let doubt = |constants: &Constants| constants.covariance(knobs.unchecked_pace, knobs.unchecked_pace);
        let is_anchored = doubt(constants) < doubt(Constants::catalog());
        if !knobs.are_checked() && !is_anchored && self.workload.model.transformer().is_some() {
            warnings.push(format!(
                "no published step has checked the compute model on {gpu}; anchor it on a run of your own \
                 with `ringcast calibrate`"
            ));
        }
        if *predates_bf16 && (layout.precision == Precision::Bf16 || layout.attention == Attention::Flash) {
            warnings.push("this GPU has neither bf16 nor flash attention; it is priced as if it had".into());
        }
        if layout.framework == Framework::Deepspeed && layout.gathers_layers() {
            warnings.push(
                "DeepSpeed's stage 3 is priced as FSDP; published runs on hundreds of GPUs were slower"
                    .into(),
            );
        }
        warnings
    }
}

fn shape_notes(shape: &Transformer, layout: &Layout) -> Vec<String> {
    let Layout { tp, seq_len, .. } = *layout;
    let mut notes = Vec::new();
    if let Some(context) = shape.context.filter(|&context| seq_len > context) {
        notes.push(format!("sequences of {seq_len} tokens are longer than the model's {context}"));
    }
    if !shape.vocabulary.is_multiple_of(tp) {
        let padded = layout.padded_vocabulary(shape.vocabulary);
        notes.push(format!("the vocabulary of {} is padded to {padded}, to divide by tp", shape.vocabulary));
    }
    if !shape.kv_heads.is_multiple_of(tp) {
        notes.push(format!(
            "{} key-value heads do not divide among {tp} ranks, so some are copied",
            shape.kv_heads
        ));
    }
    if shape.experts.is_some() {
        notes.push("tokens are taken to spread evenly over the experts".into());
    }
    notes
}

impl Workload {
    fn pipeline_notes(&self) -> Vec<String> {
        let Layout { pp, virtual_stages, grad_accum, .. } = self.layout;
        let (layers, mut notes) = (self.model.layers(), Vec::new());
        let held = || self.stages.iter().map(|stage| stage.layers());
        if let Some((fewest, most)) = held().min().zip(held().max()).filter(|(fewest, most)| fewest != most) {
            notes.push(format!("the {pp} pipeline stages are uneven, with {fewest} to {most} layers"));
        }
        if virtual_stages > 1 && !layers.is_multiple_of(pp * virtual_stages) {
            notes.push(format!("{layers} layers do not divide into {} equal chunks", pp * virtual_stages));
        }
        if grad_accum < pp {
            notes.push(format!(
                "with {grad_accum} micro-batches the {pp} pipeline stages never all work at once"
            ));
        }
        notes
    }

    /// Says that the step does not fit, and what would shrink its largest part.
    fn memory_warning(&self) -> Option<String> {
        let (memory, usable, layout) = (self.memory(), self.usable_memory(), &self.layout);
        let [parameters, gradients, optimizer, activations, logits, gathered, buffers] =
            memory.parts().map(|part| part.1.as_f64());
        let advice = if parameters + gradients + optimizer + gathered + buffers > activations + logits {
            if layout.reshards() {
                "shard over more GPUs, or raise tp or pp"
            } else {
                "shard the model with fsdp, or raise tp or pp"
            }
        } else if layout.recompute != Recompute::Full && activations > logits {
            "recompute activations, or use a smaller micro-batch"
        } else {
            "use a smaller micro-batch, or raise tp or cp"
        };
        let peak = memory.peak();
        (!self.fits())
            .then(|| format!("the step does not fit: a GPU needs {peak} and has {usable} to use; {advice}"))
    }
}
