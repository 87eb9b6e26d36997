//! The work of one part of a model on one GPU over one micro-batch, operation by operation.

use super::Layout;
use super::model::{Biases, Body, Experts, Model, Part, Positions, Projection, Transformer};
use super::options::{Attention, Framework, Recompute};
use super::pointwise::{self, Pointwise, Style};
use super::work::{Peaks, Resource, Work};
use crate::catalog::KERNELS;

/// The share of a masked-language model's tokens that are predicted, as in BERT.
const MASKED_SHARE: f64 = 0.15;

#[derive(Clone, Copy, Debug, Default)]
pub struct Pass {
    pub forward: Work,
    /// With whatever is recomputed.
    pub backward: Work,
    /// Bytes of activations kept from forward to backward.
    pub saved: f64,
    /// Bytes that live only during its forward, and only during its backward.
    pub workspace: [f64; 2],
    /// The FLOPs that the model's definition needs on this GPU, forward and backward.
    pub flops: f64,
}

impl Pass {
    pub fn new(model: &Model, part: Part, layout: &Layout, peaks: &Peaks) -> Self {
        match &model.body {
            _ if model.counts()[part] == 0 => Self::default(),
            Body::Transformer(shape) => Tally::new(shape, layout, peaks).part(part),
            Body::Measured { layers, time, .. } => {
                let forward = Work::of(Resource::Measured, time.0 / 3.0 / f64::from(*layers));
                Self { forward, backward: forward * 2.0, ..Self::default() }
            }
        }
    }
}

/// The head width that would take as long at fused attention's best efficiency. Kernels exist for
/// multiples of 64; narrow heads spend more on the softmax, and wide ones run out of registers.
fn effective_head(width: f64) -> f64 {
    let (usual, softmax) = (KERNELS.attention.usual_head, KERNELS.attention.softmax_width);
    let padded = (width / 64.0).ceil() * 64.0;
    if padded <= usual {
        (padded + softmax) * usual / (usual + softmax)
    } else {
        padded * (padded / usual).cbrt()
    }
}

struct Tally<'a> {
    shape: &'a Transformer,
    layout: &'a Layout,
    peaks: &'a Peaks,
    style: Style,
    tp: f64,
    hidden: f64,
    /// Tokens in the sliced regions, and between them.
    tokens: f64,
    stream_tokens: f64,
    pass: Pass,
    /// The forward work of attention proper, and the bytes of scores that it keeps.
    core: (Work, f64),
    /// The forward work of the layer's last product.
    last_product: Work,
}

impl<'a> Tally<'a> {
    fn new(shape: &'a Transformer, layout: &'a Layout, peaks: &'a Peaks) -> Self {
        let (tokens, tp) = (layout.local_tokens(), f64::from(layout.tp));
        Self {
            shape,
            layout,
            peaks,
            style: Style::of(layout),
            tp,
            hidden: shape.hidden.into(),
            tokens,
            stream_tokens: if layout.sequence_parallel { tokens / tp } else { tokens },
            pass: Pass::default(),
            core: Default::default(),
            last_product: Work::default(),
        }
    }

    fn part(mut self, part: Part) -> Pass {
        match part {
            Part::Embedding => self.pointwise(pointwise::LOOKUP, self.tokens * self.hidden),
            Part::Dense => self.layer(None),
            Part::Sparse => self.layer(self.shape.experts),
            Part::Head => self.head(),
        }
        self.pass
    }

    fn layer(&mut self, experts: Option<Experts>) {
        self.branch(Self::attention);
        self.branch(|tally| match experts {
            Some(experts) => tally.experts(experts),
            None => tally.dense_network(tally.shape.ffn),
        });
        let widest = experts.map_or(self.shape.ffn.into(), |e| f64::from(e.ffn) * f64::from(e.per_token));
        self.pass.workspace[1] = self.tokens * (2.0 * widest / self.tp + 2.0 * self.hidden) * self.bytes();
        self.recompute();
    }

    /// A norm, the branch's own work, and the addition to the residual stream.
    fn branch(&mut self, inner: impl FnOnce(&mut Self)) {
        let (elements, architecture) = (self.stream_tokens * self.hidden, &self.shape.architecture);
        self.pointwise(self.style.norm(architecture.norm), elements);
        inner(self);
        if architecture.post_norms {
            self.pointwise(self.style.norm(architecture.norm), elements);
        }
        if self.shape.dropout {
            self.pointwise(pointwise::DROPOUT, elements);
        }
        self.pointwise(self.style.residual(), elements);
    }

    fn attention(&mut self) {
        let Transformer { architecture, heads, kv_heads, .. } = self.shape;
        let joined = architecture.joined_qkv || !self.layout.is_eager();
        self.read_stream(self.shape.qkv(joined).count());
        for Projection { inputs, outputs, sliced } in self.shape.qkv(joined) {
            let (tokens, share) = if sliced { (self.tokens, self.tp) } else { (self.stream_tokens, 1.0) };
            self.linear(1.0, tokens, inputs as f64, outputs as f64 / share);
        }
        let (key_dim, value_dim) = self.shape.head_dims();
        let [heads, kv_heads] = [heads, kv_heads].map(|count| f64::from(count.div_ceil(self.layout.tp)));
        let turned = self.tokens * (heads + kv_heads) * key_dim as f64;
        if architecture.head_norms {
            self.pointwise(self.style.norm(architecture.norm), turned);
        }
        let (values, output) = (self.tokens * kv_heads * value_dim as f64, heads * value_dim as f64);
        if self.layout.is_eager() && architecture.joined_qkv {
            self.pointwise(pointwise::SPLIT, turned + values);
        }
        if architecture.positions == Positions::Rotary {
            self.pointwise(self.style.rotary(), turned);
            if self.layout.is_eager() && architecture.joined_qkv {
                // The values are a view that keeps the whole product alive, and the output is copied.
                self.keep(turned + self.tokens * output);
            }
        }
        self.keep(turned + values + self.tokens * output);
        self.attend(heads, (key_dim + value_dim) as f64);
        if self.layout.cp > 1 {
            self.pointwise(pointwise::merge(self.layout.cp - 1), self.tokens * output);
        }
        self.linear(1.0, self.tokens, output, self.hidden);
    }

    /// Scores and their weighted sum, for heads whose key and value are `width` wide together.
    fn attend(&mut self, heads: f64, width: f64) {
        let (queries, length) = (self.tokens * heads, f64::from(self.layout.seq_len));
        let architecture = &self.shape.architecture;
        let window = self.shape.window.map(f64::from).filter(|&window| window <= length);
        let unwindowed = if architecture.encoder { length } else { length / 2.0 };
        let blend = |windowed: f64| unwindowed + architecture.windowed_layers * (windowed - unwindowed);
        let keys = window.map_or(unwindowed, |window| blend(window * (1.0 - window / length / 2.0)));
        self.pass.flops += 6.0 * queries * keys * width;
        let (forward, backward, scores) = match self.layout.attention {
            Attention::Unfused => self.unfused_attention(heads, width / 2.0),
            Attention::Flash => {
                // Transformers turns a window into a mask, under which no score is skipped.
                let masked = window.is_some() && self.layout.framework == Framework::Transformers;
                let keys = if masked { blend(KERNELS.attention.masked_slowdown * length) } else { keys };
                let dropping = if self.shape.dropout { KERNELS.attention.dropout_slowdown } else { 1.0 };
                let per_key = 4.0 * queries * effective_head(width / 2.0) * dropping / self.peaks.matrix;
                let forward = Work::of(Resource::Attention, per_key * keys)
                    + Work::of(Resource::AttentionTiles, per_key * f64::from(self.layout.cp))
                    + Work::of(Resource::Kernels, 2.0 * f64::from(self.layout.cp));
                // The mask is kept, and so is a copy of the keys and values for every query head.
                let kept = f64::from(masked)
                    * architecture.windowed_layers
                    * (self.tokens * length + queries * width);
                (forward, forward * 2.5, kept * self.bytes())
            }
        };
        self.pass.forward += forward;
        self.pass.backward += backward;
        self.pass.saved += scores;
        self.core = (forward, scores);
    }

    fn unfused_attention(&self, heads: f64, head: f64) -> (Work, Work, f64) {
        let (batch, length) = (f64::from(self.layout.micro_batch), f64::from(self.layout.seq_len));
        let scores = self.tokens * heads * length * self.bytes() / 2.0;
        let product =
            |columns, depth| self.peaks.product(batch * heads, [self.tokens / batch, columns, depth], false);
        let products = product(length, head) + product(head, length) + Work::of(Resource::Kernels, 4.0);
        let (traffic, saved) = if self.shape.dropout { ([9.0, 11.0], 5.0) } else { ([4.0, 6.0], 2.0) };
        let softmax = |bytes: f64| Work::of(Resource::Scores, scores * bytes / self.peaks.memory);
        // Eager code also keeps the softmax in fp32.
        let saved = if self.layout.is_eager() { saved + 4.0 } else { saved };
        (products + softmax(traffic[0]), products * 2.0 + softmax(traffic[1]), scores * saved)
    }

    fn dense_network(&mut self, ffn: u32) {
        let joined = self.shape.architecture.joined_gate || !self.layout.is_eager();
        let matrices = if joined { 1 } else { self.shape.widening_matrices() as usize };
        self.read_stream(matrices);
        self.network(1.0, self.tokens, f64::from(ffn) / self.tp, matrices);
    }

    /// `copies` feed-forward networks over `tokens` each, whose widening takes `matrices` products.
    fn network(&mut self, copies: f64, tokens: f64, ffn: f64, matrices: usize) {
        let widened = ffn * self.shape.widening_matrices() as f64;
        for _ in 0..matrices {
            self.linear(copies, tokens, self.hidden, widened / matrices as f64);
        }
        if self.layout.is_eager() && widened > ffn * matrices as f64 {
            self.pointwise(pointwise::SPLIT, copies * tokens * widened);
        }
        self.pointwise(self.style.activation(self.shape.architecture.activation), copies * tokens * ffn);
        self.keep_input(copies * tokens * ffn);
        self.linear(copies, tokens, ffn, self.hidden);
    }

    /// Routing is taken to be balanced. With expert parallelism, experts are not sliced by tp.
    fn experts(&mut self, experts: Experts) {
        let (count, ep) = (f64::from(experts.count), f64::from(self.layout.ep));
        let (tokens, slices) = if ep > 1.0 { (self.tokens / self.tp, 1.0) } else { (self.tokens, self.tp) };
        let (routed, local) = (tokens * f64::from(experts.per_token), count / ep);
        if experts.shared_ffn > 0 {
            self.dense_network(experts.shared_ffn);
        } else {
            self.read_stream(1);
        }
        self.linear(1.0, tokens, self.hidden, count);
        self.pointwise(pointwise::ROUTING, tokens * count);
        self.pointwise(self.style.dispatch(), routed * self.hidden);
        self.keep_input(routed * self.hidden);
        self.network(local, routed / local, f64::from(experts.ffn) / slices, 1);
    }

    fn head(&mut self) {
        let architecture = &self.shape.architecture;
        let only_masked = architecture.encoder && self.layout.framework != Framework::Transformers;
        let tokens = if only_masked { (self.tokens * MASKED_SHARE).ceil() } else { self.tokens };
        let vocabulary = self.layout.padded_vocabulary(self.shape.vocabulary) as f64 / self.tp;
        self.pointwise(self.style.norm(architecture.norm), self.stream_tokens * self.hidden);
        self.read_stream(1);
        self.products(1.0, [tokens, self.hidden, vocabulary], false);
        // A masked-language model's loss stays in the type of its logits.
        let style =
            if architecture.encoder && self.style == Style::Eager { Style::Fused } else { self.style };
        let widening = if style == Style::Fused { self.bytes() / 2.0 } else { 1.0 };
        let logits = tokens * vocabulary * widening;
        self.pointwise(style.loss(), logits * 2.0 / self.bytes());
        if self.shape.capped_logits {
            self.pointwise(pointwise::LOGIT_CAP, tokens * vocabulary);
        }
        self.pass.workspace = style.loss_workspace().map(|bytes| bytes * logits);
    }

    fn recompute(&mut self) {
        let Pass { forward, saved, .. } = self.pass;
        let input =
            self.stream_tokens * self.hidden * if self.layout.autocasts() { 4.0 } else { self.bytes() };
        let (again, kept) = match (self.layout.recompute, self.layout.is_plain_pytorch()) {
            (Recompute::None, _) => return,
            // PyTorch stops once it has what backward needs, which is before the last product.
            (Recompute::Full, true) if !self.shape.dropout && !self.shape.architecture.post_norms => {
                (forward + self.last_product * -1.0, input)
            }
            (Recompute::Full, _) => (forward, input),
            // Megatron repeats attention proper.
            (Recompute::Selective, false) => (self.core.0, saved - self.core.1),
            // PyTorch keeps attention's result and every other product's, a third of all activations.
            (Recompute::Selective, true) => {
                let flash = self.layout.attention == Attention::Flash;
                let mut again = if flash { forward + self.core.0 * -1.0 } else { forward };
                for resource in
                    [Resource::Matrix, Resource::Fp8Matrix, Resource::ScalarMatrix, Resource::MatrixTiles]
                {
                    again[resource] /= 3.0;
                }
                (again, input.max((saved - self.core.1) / 3.0))
            }
        };
        self.pass.backward += again;
        self.pass.workspace[1] += saved - kept;
        self.pass.saved = kept;
    }

    /// The residual stream as the input of this many linear layers. Autocast gives each its own copy.
    fn read_stream(&mut self, readers: usize) {
        let elements = self.stream_tokens * self.hidden;
        self.keep_input(elements);
        for reader in 0..readers {
            if reader > 0 {
                self.pointwise(self.style.fan_out(), elements);
            }
            if self.style == Style::Autocast {
                self.pointwise(pointwise::AUTOCAST, elements);
                self.keep(if reader > 0 { elements } else { 0.0 });
            }
        }
    }

    /// `copies` linear layers of a transformer layer, over `tokens` each.
    fn linear(&mut self, copies: f64, tokens: f64, inputs: f64, outputs: f64) {
        let fp8 = self.peaks.fp8.is_some();
        self.products(copies, [tokens, inputs, outputs], fp8);
        if fp8 {
            self.pointwise(pointwise::FP8_CAST, copies * (tokens * inputs));
            let gradient =
                Pointwise { traffic: [0.0, pointwise::FP8_CAST.traffic[0]], ..pointwise::FP8_CAST };
            self.pointwise(gradient, copies * tokens * outputs);
        }
        if self.shape.architecture.biases == Biases::All {
            self.pointwise(pointwise::BIAS_GRADIENT, copies * tokens * outputs);
        }
    }

    /// A linear map, and the gradients of its input and its weight.
    fn products(&mut self, copies: f64, [tokens, inputs, outputs]: [f64; 3], fp8: bool) {
        let unaligned = self.layout.is_eager() && outputs % 8.0 != 0.0;
        // PyTorch multiplies all local experts in one kernel; Transformer Engine launches one for each.
        let kernels = if self.layout.is_plain_pytorch() { 1.0 } else { copies };
        let product = |sides| {
            let mut work = self.peaks.product(copies / kernels, sides, fp8) * kernels;
            if unaligned {
                work[Resource::UnalignedMatrix] = std::mem::take(&mut work[Resource::Matrix]);
            }
            work
        };
        let forward = product([tokens, outputs, inputs]);
        let backward = product([tokens, inputs, outputs]) + product([outputs, inputs, tokens]);
        self.pass.forward += forward;
        self.pass.backward += backward;
        self.pass.flops += 6.0 * copies * tokens * inputs * outputs;
        self.last_product = forward;
    }

    fn pointwise(&mut self, op: Pointwise, elements: f64) {
        let elements = elements * self.bytes() / 2.0;
        for (direction, work) in [&mut self.pass.forward, &mut self.pass.backward].into_iter().enumerate() {
            work[op.resource] += elements * op.traffic[direction] / self.peaks.memory;
            work[Resource::Kernels] += op.kernels[direction];
        }
        self.pass.saved += elements * op.saved;
    }

    fn keep(&mut self, elements: f64) {
        self.pass.saved += elements * self.bytes();
    }

    /// Keeps a linear layer's input, which Transformer Engine holds only as the fp8 that it multiplies.
    fn keep_input(&mut self, elements: f64) {
        let in_fp8 = self.peaks.fp8.is_some() && !self.layout.is_plain_pytorch();
        self.pass.saved += elements * if in_fp8 { 1.0 } else { self.bytes() };
    }

    fn bytes(&self) -> f64 {
        self.layout.element_bytes()
    }
}
