//! A transformer's shape, and the weight tensors that follow from it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::{Split, Tensor};
use crate::catalog::embedded;
use crate::names;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Norm {
    #[default]
    Rms,
    /// Gemma's, which stays in fp32 until its weight is applied.
    RmsFp32,
    Layer,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Activation {
    /// SwiGLU and its like, with a third matrix.
    #[default]
    Gated,
    Plain,
    /// GPT-2's GELU, which eager code writes as eight operations.
    GeluInSteps,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Positions {
    #[default]
    Rotary,
    Learned,
    None,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Biases {
    #[default]
    None,
    Qkv,
    All,
}

/// The design that the models of one Hugging Face `model_type` share.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Architecture {
    /// Other model types of the same design.
    pub also: Vec<String>,
    pub defaults: serde_json::Map<String, serde_json::Value>,
    /// Attends in both directions, and predicts masked tokens.
    pub encoder: bool,
    pub norm: Norm,
    /// Normalises each branch's output as well as its input.
    pub post_norms: bool,
    /// Normalises each head's query and key.
    pub head_norms: bool,
    pub activation: Activation,
    pub positions: Positions,
    pub biases: Biases,
    /// Query, key and value are one tensor.
    pub joined_qkv: bool,
    /// The gate and the up projection are one tensor.
    pub joined_gate: bool,
    /// The share of layers that use the config's sliding window.
    pub windowed_layers: f64,
}

impl Architecture {
    pub fn named(model_type: &str) -> Option<&'static Self> {
        static ALL: LazyLock<BTreeMap<String, Architecture>> =
            LazyLock::new(|| embedded(include_str!("architectures.toml")));
        let is_it = |name: &String| names::same(name, model_type);
        ALL.iter().find(|(name, known)| is_it(name) || known.also.iter().any(is_it)).map(|(_, known)| known)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: u32,
    pub per_token: u32,
    pub ffn: u32,
    /// The width of the network that every token passes as well, or 0.
    pub shared_ffn: u32,
    /// How many layers have experts.
    pub layers: u32,
    /// Whether those alternate with the dense layers, or else follow them.
    pub alternate: bool,
}

/// Multi-head latent attention: queries, keys and values pass through narrow projections.
#[derive(Clone, Copy, Debug)]
pub struct Latent {
    pub q_rank: Option<u32>,
    pub kv_rank: u32,
    pub plain_dim: u32,
    pub rotary_dim: u32,
    pub value_dim: u32,
}

#[derive(Clone, Debug)]
pub struct Transformer {
    pub architecture: Architecture,
    pub layers: u32,
    pub hidden: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub ffn: u32,
    pub vocabulary: u32,
    /// The longest sequence that the model was built for.
    pub context: Option<u32>,
    /// The output layer shares the embedding's weights.
    pub tied: bool,
    pub window: Option<u32>,
    pub dropout: bool,
    pub capped_logits: bool,
    pub experts: Option<Experts>,
    pub latent: Option<Latent>,
}

/// A linear layer.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub inputs: u64,
    pub outputs: u64,
    /// Whether tensor parallelism divides it.
    pub sliced: bool,
}

impl Transformer {
    /// The width of one head's query or key, and of its value.
    pub fn head_dims(&self) -> (u64, u64) {
        match self.latent {
            Some(latent) => ((latent.plain_dim + latent.rotary_dim).into(), latent.value_dim.into()),
            None => (self.head_dim.into(), self.head_dim.into()),
        }
    }

    /// The linear layers that make queries, keys and values, in forward order.
    pub fn qkv(&self, joined: bool) -> impl Iterator<Item = Projection> {
        let [hidden, heads, kv_heads] = [self.hidden, self.heads, self.kv_heads].map(u64::from);
        let (key_dim, value_dim) = self.head_dims();
        let sliced = |inputs, outputs| Some(Projection { inputs, outputs, sliced: true });
        let whole = |outputs| Projection { inputs: hidden, outputs, sliced: false };
        let (query, key) = (heads * key_dim, kv_heads * key_dim);
        let projections = match self.latent {
            Some(latent) => [
                latent.q_rank.map(|rank| whole(rank.into())),
                sliced(latent.q_rank.map_or(hidden, u64::from), query),
                Some(whole((latent.kv_rank + latent.rotary_dim).into())),
                sliced(latent.kv_rank.into(), heads * (u64::from(latent.plain_dim) + value_dim)),
            ],
            None if joined => [sliced(hidden, query + 2 * key), None, None, None],
            None => [sliced(hidden, query), sliced(hidden, key), sliced(hidden, key), None],
        };
        projections.into_iter().flatten()
    }

    /// How many matrices widen the feed-forward network's input.
    pub fn widening_matrices(&self) -> u64 {
        if self.architecture.activation == Activation::Gated { 2 } else { 1 }
    }

    /// One layer's tensors, in forward order.
    pub fn layer_tensors(&self, experts: Option<Experts>) -> Vec<Tensor> {
        let Architecture { biases, joined_qkv, post_norms, head_norms, .. } = self.architecture;
        let mut list = Tensors { model: self, tensors: Vec::new() };
        let hidden = u64::from(self.hidden);
        list.norm(hidden);
        for projection in self.qkv(joined_qkv) {
            list.linear(projection, biases != Biases::None);
        }
        for _ in 0..2 * u8::from(head_norms) {
            list.norm(self.head_dim.into());
        }
        let inputs = u64::from(self.heads) * self.head_dims().1;
        list.linear(Projection { inputs, outputs: hidden, sliced: true }, biases == Biases::All);
        for _ in 0..1 + u8::from(post_norms) {
            list.norm(hidden);
        }
        match experts {
            Some(experts) => list.experts(experts),
            None => list.feed_forward(self.ffn.into()),
        }
        if post_norms {
            list.norm(hidden);
        }
        list.tensors
    }

    /// The tensors before the first layer. Learned positions grow with the sequence.
    pub fn embedding_tensors(&self, vocabulary: u64, seq_len: u32) -> Vec<Tensor> {
        let columns = self.hidden.into();
        let mut tensors = vec![Tensor { rows: vocabulary, columns, split: Split::Sliced }];
        if self.architecture.positions == Positions::Learned {
            let rows = self.context.unwrap_or(0).max(seq_len).into();
            tensors.push(Tensor { rows, columns, split: Split::Whole });
        }
        tensors
    }

    /// The tensors after the last layer, with an output matrix if it is not the embedding's.
    pub fn head_tensors(&self, vocabulary: u64, own_matrix: bool) -> Vec<Tensor> {
        let mut list = Tensors { model: self, tensors: Vec::new() };
        let hidden = u64::from(self.hidden);
        list.norm(hidden);
        if self.architecture.encoder {
            list.linear(Projection { inputs: hidden, outputs: hidden, sliced: false }, true);
            list.norm(hidden);
            list.tensors.push(Tensor { rows: vocabulary, columns: 1, split: Split::Sliced });
        }
        if own_matrix {
            list.linear(Projection { inputs: hidden, outputs: vocabulary, sliced: true }, false);
        }
        list.tensors
    }
}

struct Tensors<'a> {
    model: &'a Transformer,
    tensors: Vec<Tensor>,
}

impl Tensors<'_> {
    fn norm(&mut self, width: u64) {
        let Architecture { norm, biases, .. } = self.model.architecture;
        let copies = if norm == Norm::Layer && biases == Biases::All { 2 } else { 1 };
        self.tensors
            .extend(std::iter::repeat_n(Tensor { rows: width, columns: 1, split: Split::Whole }, copies));
    }

    fn linear(&mut self, Projection { inputs, outputs, sliced }: Projection, bias: bool) {
        let split = if sliced { Split::Sliced } else { Split::Whole };
        self.tensors.push(Tensor { rows: outputs, columns: inputs, split });
        self.tensors.extend(bias.then_some(Tensor { rows: outputs, columns: 1, split }));
    }

    fn feed_forward(&mut self, ffn: u64) {
        let Architecture { biases, joined_gate, .. } = self.model.architecture;
        let (hidden, matrices) = (u64::from(self.model.hidden), self.model.widening_matrices());
        let (tensors, outputs) = if joined_gate { (1, matrices * ffn) } else { (matrices, ffn) };
        for _ in 0..tensors {
            self.linear(Projection { inputs: hidden, outputs, sliced: true }, biases == Biases::All);
        }
        self.linear(Projection { inputs: ffn, outputs: hidden, sliced: true }, biases == Biases::All);
    }

    fn experts(&mut self, experts: Experts) {
        let [hidden, count, ffn] = [self.model.hidden, experts.count, experts.ffn].map(u64::from);
        self.linear(Projection { inputs: hidden, outputs: count, sliced: false }, false);
        let bias = u64::from(self.model.architecture.biases == Biases::All);
        for (rows, inputs) in [(self.model.widening_matrices() * ffn, hidden), (hidden, ffn)] {
            self.tensors.push(Tensor { rows: count * rows, columns: inputs + bias, split: Split::Expert });
        }
        if experts.shared_ffn > 0 {
            self.feed_forward(experts.shared_ffn.into());
        }
    }
}
