//! Reading a transformer's shape from a Hugging Face `config.json`, or from a preset.

use serde_json::{Map, Value};

use super::transformer::{Activation, Architecture, Biases, Experts, Latent, Positions, Transformer};
use crate::error::{Error, Result};
use crate::names;
use crate::source::Source;

pub const MOST_LAYERS: u32 = 4096;
const LARGEST_DIMENSION: u32 = 1 << 24;

/// A fact's name in our own data files, then the names that configs give it, commonest first.
const SPELLINGS: &[&[&str]] = &[
    &["type", "model_type"],
    &["layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers"],
    &["hidden", "hidden_size", "n_embd", "d_model", "n_embed"],
    &["heads", "num_attention_heads", "n_head", "n_heads"],
    &["kv_heads", "num_key_value_heads", "num_kv_heads"],
    &["ffn", "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"],
    &["vocabulary", "vocab_size"],
    &["context", "max_position_embeddings", "n_positions", "max_seq_len"],
    &["tied", "tie_word_embeddings"],
    &["window", "sliding_window", "attention_chunk_size"],
    &["dropout", "resid_pdrop", "hidden_dropout_prob", "hidden_dropout"],
    &["logit_cap", "final_logit_softcapping"],
    &["experts", "num_local_experts", "num_experts", "n_routed_experts"],
    &["experts_per_token", "num_experts_per_tok"],
    &["expert_ffn", "moe_intermediate_size"],
    &["shared_experts", "n_shared_experts"],
    &["dense_layers", "first_k_dense_replace"],
    &["q_rank", "q_lora_rank"],
    &["kv_rank", "kv_lora_rank"],
    &["plain_dim", "qk_nope_head_dim"],
    &["rotary_dim", "qk_rope_head_dim"],
    &["value_dim", "v_head_dim"],
];

/// Keys of layers that are not all attention and a feed-forward network, or of a second stack of layers.
const UNMODELLED: [&str; 9] = [
    "ssm_state_size",
    "attn_type_list",
    "block_configs",
    "state_size",
    "mamba_d_state",
    "ssm_cfg",
    "linear_num_key_heads",
    "decoder_layers",
    "num_decoder_layers",
];

/// Reads a `config.json`, and notes whatever had to be assumed.
pub fn read(source: &Source, notes: &mut Vec<String>) -> Result<Transformer> {
    let json: Value = serde_json::from_str(&source.text).map_err(|error| {
        let cause = Error::new(format!("this is not valid JSON: {error}"));
        source.at_line(error.line(), cause.fix("give the model's config.json as Hugging Face wrote it"))
    })?;
    let nested = ["text_config", "llm_config"].iter().find_map(|key| json.get(key)?.as_object());
    if nested.is_some() {
        notes.push("only the text model is priced, not the image or sound encoder around it".into());
    }
    let empty = Map::new();
    let tables = nested.into_iter().chain([json.as_object().unwrap_or(&empty)]).collect();
    Facts { tables }.transformer(notes).map_err(|error| {
        let key = error.unplaced_key().and_then(|key| source.text.find(&format!("\"{key}\"")));
        match key {
            Some(start) => source.at(start..source.text.len(), error),
            None => error.origin(&source.name),
        }
    })
}

pub fn preset(table: &Map<String, Value>) -> Result<Transformer> {
    Facts { tables: vec![table] }.transformer(&mut Vec::new())
}

/// Tables of facts. The first that states a fact decides it.
struct Facts<'a> {
    tables: Vec<&'a Map<String, Value>>,
}

fn spellings(name: &'static str) -> Vec<&'static str> {
    SPELLINGS.iter().find(|all| all[0] == name).map_or(vec![name], |all| all.to_vec())
}

impl<'a> Facts<'a> {
    fn transformer(mut self, notes: &mut Vec<String>) -> Result<Transformer> {
        let known = Architecture::named(self.model_type());
        let architecture = known.map_or_else(|| self.stand_in(notes), Ok)?;
        self.tables.push(&architecture.defaults);
        let (layers, hidden, heads) = (self.needed("layers")?, self.needed("hidden")?, self.needed("heads")?);
        if layers > MOST_LAYERS {
            return Err(self.invalid("layers", &format!("at most {MOST_LAYERS}")));
        }
        let kv_heads = if self.is("multi_query") { Some(1) } else { self.count("kv_heads")? };
        if !heads.is_multiple_of(kv_heads.unwrap_or(heads)) {
            return Err(self.invalid("kv_heads", &format!("a divisor of the {heads} attention heads")));
        }
        let widened = f64::from(hidden) * self.number("expansion_ratio").unwrap_or(4.0).clamp(1.0, 64.0);
        let ffn = self.count("ffn")?.unwrap_or(widened as u32);
        Ok(Transformer {
            layers,
            hidden,
            heads,
            kv_heads: kv_heads.unwrap_or(heads),
            head_dim: self.count("head_dim")?.unwrap_or(hidden.div_ceil(heads)),
            ffn: self.count("intermediate_size_mlp")?.unwrap_or(ffn),
            vocabulary: self.needed("vocabulary")?,
            context: self.count("context")?,
            // Transformers ties them unless a type says otherwise, and saves only what differs from that.
            tied: self.is("tied") || (known.is_none() && self.get("tied").is_none()),
            window: self
                .count_from("window", 0)?
                .filter(|&keys| keys > 0 && architecture.windowed_layers > 0.0),
            dropout: self.number("dropout").is_some_and(|share| share > 0.0),
            capped_logits: self.number("logit_cap").is_some(),
            experts: self.experts(layers, ffn)?,
            latent: self.latent()?,
            architecture: self.adjusted(architecture),
        })
    }

    fn model_type(&self) -> &'a str {
        self.get("type").and_then(|(_, value)| value.as_str()).unwrap_or("unnamed")
    }

    /// The likeliest architecture for a transformer of an unknown type, with a note.
    fn stand_in(&self, notes: &mut Vec<String>) -> Result<&'static Architecture> {
        let name: String = self.model_type().chars().take(80).collect();
        let shaped = ["layers", "hidden", "heads", "vocabulary"].iter().all(|key| self.get(key).is_some());
        if !shaped || UNMODELLED.iter().any(|key| self.get(key).is_some()) {
            let cause = format!("the model type `{name}` is not a transformer that ringcast can size");
            let fix = "describe it by --parameters and a measured --compute-time instead";
            return Err(Error::new(cause).fix(fix).key("model_type"));
        }
        if let Some(key) = self.unread_experts() {
            let fix = "add num_experts, num_experts_per_tok and moe_intermediate_size to the config";
            let cause = format!("the model type `{name}` describes its experts in an unknown way");
            return Err(Error::new(cause).fix(fix).key(key));
        }
        let activation = ["hidden_act", "hidden_activation"].iter().find_map(|key| self.get(key)?.1.as_str());
        let gated = self.get("rms_norm_eps").is_some() || activation == Some("silu");
        let like = if gated { "llama" } else { "gpt_neox" };
        notes.push(format!(
            "the model type `{name}` is unknown, so it is approximated as `{like}` with the same sizes; \
             check the parameter count"
        ));
        Ok(Architecture::named(like).expect("both stand-ins are in architectures.toml"))
    }

    /// A key that counts experts, in a config that would be read as having none.
    fn unread_experts(&self) -> Option<&'a str> {
        let inner = self.tables[0].values().filter_map(Value::as_object).flatten();
        let mut entries = self.tables[0].iter().chain(inner).filter(|_| self.get("experts").is_none());
        let (key, _) = entries.find(|(key, value)| key.ends_with("experts") && value.as_u64() > Some(1))?;
        Some(key)
    }

    /// The architecture with the switches that a config may override.
    fn adjusted(&self, known: &Architecture) -> Architecture {
        let mut architecture = Architecture { also: Vec::new(), defaults: Map::new(), ..*known };
        if self.is("no_bias") {
            architecture.biases = Biases::None;
        } else if self.is("mlp_bias") {
            architecture.biases = Biases::All;
        } else if self.is("attention_bias") && known.biases == Biases::None {
            architecture.biases = Biases::Qkv;
        }
        let attention_has = |key: &str| self.get("attn_config").is_some_and(|(_, table)| table[key] == true);
        if attention_has("alibi") {
            architecture.positions = Positions::None;
        } else if attention_has("rope") {
            architecture.positions = Positions::Rotary;
        }
        let function = self.get("activation_function").and_then(|(_, value)| value.as_str());
        if known.activation == Activation::GeluInSteps && function.is_some_and(|name| name != "gelu_new") {
            architecture.activation = Activation::Plain;
        }
        architecture
    }

    fn experts(&self, layers: u32, ffn: u32) -> Result<Option<Experts>> {
        let Some(count) = self.count_from("experts", 0)?.filter(|&count| count > 1) else { return Ok(None) };
        let per_token = self.needed("experts_per_token")?;
        if per_token > count {
            return Err(self.invalid("experts_per_token", &format!("at most the {count} experts")));
        }
        let ffn = self.count("expert_ffn")?.unwrap_or(ffn);
        let shared = self.count_from("shared_experts", 0)?.unwrap_or(0).saturating_mul(ffn);
        let sparse_every = self.count("decoder_sparse_step")?.or(self.count("interleave_moe_layer_step")?);
        let leading = self.count_from("dense_layers", 0)?.unwrap_or(0).min(layers);
        Ok(Some(Experts {
            count,
            per_token,
            ffn,
            shared_ffn: self.count_from("shared_expert_intermediate_size", 0)?.unwrap_or(shared),
            layers: (layers - leading) / sparse_every.unwrap_or(1),
            alternate: sparse_every > Some(1),
        }))
    }

    fn latent(&self) -> Result<Option<Latent>> {
        let Some(kv_rank) = self.count("kv_rank")? else { return Ok(None) };
        Ok(Some(Latent {
            q_rank: self.count("q_rank")?,
            kv_rank,
            plain_dim: self.needed("plain_dim")?,
            rotary_dim: self.needed("rotary_dim")?,
            value_dim: self.needed("value_dim")?,
        }))
    }

    /// A fact's key as written, and its value. `null` counts as left out.
    fn get(&self, name: &'static str) -> Option<(&'a str, &'a Value)> {
        let spellings = spellings(name);
        let mut entries = self.tables.iter().flat_map(|table| table.iter());
        let found =
            entries.find(|(key, value)| !value.is_null() && spellings.iter().any(|s| names::same(s, key)));
        found.map(|(key, value)| (key.as_str(), value))
    }

    fn is(&self, name: &'static str) -> bool {
        self.get(name).is_some_and(|(_, value)| *value == true)
    }

    fn number(&self, name: &'static str) -> Option<f64> {
        self.get(name)?.1.as_f64()
    }

    fn count(&self, name: &'static str) -> Result<Option<u32>> {
        self.count_from(name, 1)
    }

    fn count_from(&self, name: &'static str, least: u32) -> Result<Option<u32>> {
        let range = f64::from(least)..=f64::from(LARGEST_DIMENSION);
        match self.get(name).map(|(_, value)| value.as_f64()) {
            None => Ok(None),
            Some(Some(number)) if number.fract() == 0.0 && range.contains(&number) => Ok(Some(number as u32)),
            Some(_) => {
                Err(self.invalid(name, &format!("a whole number from {least} to {LARGEST_DIMENSION}")))
            }
        }
    }

    fn needed(&self, name: &'static str) -> Result<u32> {
        self.count(name)?.ok_or_else(|| {
            let key = spellings(name).get(1).copied().unwrap_or(name);
            Error::new(format!("the config has no `{key}`"))
                .fix("add it, or give the model's whole config.json")
        })
    }

    fn invalid(&self, name: &'static str, wanted: &str) -> Error {
        let key = self.get(name).map_or(name, |(key, _)| key);
        Error::new(format!("`{key}` has an impossible value")).fix(format!("make it {wanted}")).key(key)
    }
}
