//! What is trained: a transformer known by its shape, or any model known by its size and speed.

mod config;
mod transformer;

use std::sync::LazyLock;

use serde_json::{Map, Value};

use crate::catalog::embedded;
use crate::error::{Error, Result};
use crate::names;
use crate::source::Source;
use crate::units::Time;
pub use transformer::{Activation, Biases, Experts, Norm, Positions, Projection, Transformer};

const MOST_PARAMETERS: f64 = 1e15;

static PRESETS: LazyLock<Map<String, Value>> = LazyLock::new(|| embedded(include_str!("presets.toml")));

/// Which parallel axis divides a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Split {
    Whole,
    Sliced,
    Expert,
}

#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    pub rows: u64,
    pub columns: u64,
    pub split: Split,
}

impl Tensor {
    pub fn elements(&self) -> f64 {
        self.rows as f64 * self.columns as f64
    }
}

/// The parts that a model is a sequence of: an embedding, dense layers, layers with experts, a head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Embedding,
    Dense,
    Sparse,
    Head,
}

impl Part {
    pub const ALL: [Self; 4] = [Self::Embedding, Self::Dense, Self::Sparse, Self::Head];
}

/// One value for each [`Part`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PerPart<T>(pub [T; 4]);

impl<T> PerPart<T> {
    pub fn from_fn(value: impl FnMut(Part) -> T) -> Self {
        Self(Part::ALL.map(value))
    }
}

impl<T> std::ops::Index<Part> for PerPart<T> {
    type Output = T;

    fn index(&self, part: Part) -> &T {
        &self.0[part as usize]
    }
}

#[derive(Clone, Debug)]
pub enum Body {
    Transformer(Transformer),
    /// Equal layers of which only the sum is known.
    Measured {
        parameters: u64,
        layers: u32,
        time: Time,
    },
}

/// A model to train.
#[derive(Clone, Debug)]
pub struct Model {
    name: String,
    pub(super) body: Body,
    /// What had to be assumed about it.
    pub(super) notes: Vec<String>,
}

impl Model {
    /// The names of the built-in models.
    pub fn presets() -> impl Iterator<Item = &'static str> {
        PRESETS.keys().map(String::as_str)
    }

    /// A built-in model. Hyphens in its name are optional: `llama-3-8b` is `llama3-8b`.
    pub fn preset(name: &str) -> Result<Self> {
        let bare = |name: &str| name.trim().to_lowercase().replace(['-', '_', ' '], "");
        let found = PRESETS.iter().find(|(known, _)| bare(known) == bare(name));
        let Some((name, Value::Object(facts))) = found else {
            return Err(names::unknown("model", name, &Self::presets().collect::<Vec<_>>()).key("model"));
        };
        Ok(Self { name: name.clone(), body: Body::Transformer(config::preset(facts)?), notes: Vec::new() })
    }

    /// The model that a Hugging Face `config.json` describes.
    pub(crate) fn from_config(source: &Source) -> Result<Self> {
        let mut notes = Vec::new();
        let body = Body::Transformer(config::read(source, &mut notes)?);
        let model = Self { name: source.name.clone(), body, notes };
        if model.parameters(0) > MOST_PARAMETERS {
            return Err(too_many_parameters().origin(&source.name));
        }
        Ok(model)
    }

    /// Any model, from its size and the time that one GPU takes over one micro-batch, forward and backward.
    pub fn measured(parameters: u64, time: Time) -> Result<Self> {
        /// About 4 MB of fp32 gradients, so that layers fill a bucket as small tensors do.
        const PARAMETERS_PER_LAYER: u64 = 1_000_000;
        if parameters == 0 || parameters as f64 > MOST_PARAMETERS {
            return Err(too_many_parameters().key("parameters"));
        }
        if !(1e-6..=86_400.0).contains(&time.0) {
            let error = Error::new("a micro-batch takes from 1 us to a day");
            return Err(error.fix("give its forward and backward time, as in `120ms`").key("compute_time"));
        }
        let layers = (parameters / PARAMETERS_PER_LAYER).clamp(1, 128) as u32;
        let note = "a model given by its size is taken as equal layers, and its activations are not counted";
        let body = Body::Measured { parameters, layers, time };
        Ok(Self { name: "a custom model".into(), body, notes: vec![note.into()] })
    }

    /// The preset's name, or the config's path.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn transformer(&self) -> Option<&Transformer> {
        match &self.body {
            Body::Transformer(transformer) => Some(transformer),
            Body::Measured { .. } => None,
        }
    }

    pub(crate) fn layers(&self) -> u32 {
        self.counts()[Part::Dense] + self.counts()[Part::Sparse]
    }

    /// How many of each part the model has.
    pub(super) fn counts(&self) -> PerPart<u32> {
        match &self.body {
            Body::Transformer(shape) => {
                let sparse = shape.experts.map_or(0, |experts| experts.layers);
                PerPart([1, shape.layers - sparse, sparse, 1])
            }
            Body::Measured { layers, .. } => PerPart([0, *layers, 0, 0]),
        }
    }

    /// The parameter count, which with learned positions depends on the sequence length.
    pub(crate) fn parameters(&self, seq_len: u32) -> f64 {
        let shape = match &self.body {
            Body::Transformer(shape) => shape,
            Body::Measured { parameters, .. } => return *parameters as f64,
        };
        let tensors = self.tensors(shape.vocabulary.into(), seq_len, false);
        let size =
            |part| f64::from(self.counts()[part]) * tensors[part].iter().map(Tensor::elements).sum::<f64>();
        Part::ALL.into_iter().map(size).sum()
    }

    /// Each part's tensors in forward order. Pipeline stages each keep a copy of a tied embedding.
    pub(super) fn tensors(&self, vocabulary: u64, seq_len: u32, pipelined: bool) -> PerPart<Vec<Tensor>> {
        PerPart::from_fn(|part| match (&self.body, part) {
            _ if self.counts()[part] == 0 => Vec::new(),
            (Body::Transformer(shape), Part::Embedding) => shape.embedding_tensors(vocabulary, seq_len),
            (Body::Transformer(shape), Part::Dense) => shape.layer_tensors(None),
            (Body::Transformer(shape), Part::Sparse) => shape.layer_tensors(shape.experts),
            (Body::Transformer(shape), Part::Head) => {
                shape.head_tensors(vocabulary, pipelined || !shape.tied)
            }
            (Body::Measured { parameters, layers, .. }, _) => {
                vec![Tensor { rows: parameters.div_ceil((*layers).into()), columns: 1, split: Split::Whole }]
            }
        })
    }
}

fn too_many_parameters() -> Error {
    Error::new("a model has from 1 to 10^15 parameters").fix("correct the model's size")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(json: &str) -> Result<Model> {
        Model::from_config(&Source::new("config.json", json))
    }

    #[test]
    fn presets_have_the_parameter_counts_that_transformers_reports() {
        for (name, published) in [
            ("llama-3-8b", 8_030_261_248.0),
            ("llama3.2-1b", 1_235_814_400.0),
            ("gpt2", 124_439_808.0),
            ("mixtral-8x7b", 46_702_792_704.0),
            ("qwen3-0.6b", 596_049_920.0),
            ("qwen2.5-7b", 7_615_616_512.0),
            ("gemma2-9b", 9_241_705_984.0),
            ("deepseek-v3", 671_026_404_352.0),
            ("gpt-oss-120b", 116_829_156_672.0),
            ("bert-base", 109_514_298.0),
        ] {
            let counted = Model::preset(name).unwrap().parameters(1);
            assert!((counted / published - 1.0).abs() < 2e-5, "{name}: {counted}");
        }
    }

    #[test]
    fn every_preset_is_about_as_large_as_its_name_says() {
        for name in Model::presets() {
            let billions = Model::preset(name).unwrap().parameters(1) / 1e9;
            let named = name.split('-').find_map(|word| word.strip_suffix('b')?.parse::<f64>().ok());
            assert!(named.is_none_or(|named| (billions / named - 1.0).abs() < 0.25), "{name}: {billions}");
        }
    }

    #[test]
    fn learned_positions_grow_with_the_sequence() {
        let gpt2 = Model::preset("gpt2").unwrap();
        assert_eq!(gpt2.parameters(2048) - gpt2.parameters(1024), 1024.0 * 768.0);
    }

    #[test]
    fn a_nested_text_config_takes_its_types_defaults() {
        let text = r#"{"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240,
                       "num_hidden_layers": 34}"#;
        let model = config(&format!(r#"{{"model_type": "gemma3", "text_config": {text}}}"#)).unwrap();
        assert_eq!(model.parameters(1), 3_880_263_168.0);
    }

    #[test]
    fn an_unknown_type_is_a_stated_approximation_or_an_error() {
        let shape = r#""hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 100"#;
        let model =
            config(&format!(r#"{{"model_type": "new", "num_attention_heads": 4, {shape}}}"#)).unwrap();
        assert!(model.notes[0].contains("approximated"));
        let error = config(&format!(r#"{{"model_type": "mamba", {shape}}}"#)).unwrap_err();
        assert!(error.to_string().contains("--compute-time"), "{error}");
    }

    #[test]
    fn an_unknown_type_ties_its_embedding_unless_it_says_otherwise() {
        let count = |more: &str| {
            let shape = r#""hidden_size": 64, "n_layer": 2, "n_head": 4, "vocab_size": 100"#;
            config(&format!(r#"{{"model_type": "new", {shape}{more}}}"#)).unwrap().parameters(1)
        };
        assert_eq!(count(r#", "tie_word_embeddings": false"#) - count(""), 6400.0);
    }

    #[test]
    fn experts_that_cannot_be_read_are_not_taken_for_a_dense_model() {
        let json = r#"{"model_type": "new", "d_model": 64, "n_layers": 2, "n_heads": 4, "vocab_size": 100,
                       "ffn_config": {"moe_num_experts": 16}}"#;
        let error = config(json).unwrap_err().to_string();
        assert!(error.contains("config.json:2") && error.contains("num_experts_per_tok"), "{error}");
    }

    #[test]
    fn an_impossible_size_names_its_line() {
        let error = config("{\"model_type\": \"gpt2\",\n\"n_layer\": -3}").unwrap_err().to_string();
        assert!(error.contains("config.json:2") && error.contains("n_layer"), "{error}");
    }
}
