//! A training step's options, checked against the model and the cluster, with every default filled in.

use serde::Serialize;

use super::model::{Model, Transformer};
use super::options::{Attention, Framework, Precision, Recompute, ReduceDtype, Strategy, TrainOptions};
use crate::catalog::{Family, Gpu};
use crate::error::{Error, Result};
use crate::topology::Topology;
use crate::units::Bytes;

const DEFAULT_SEQ_LEN: u32 = 4096;
const LARGEST_COUNT: u32 = 1 << 24;
const MOST_STAGES: u32 = 4096;
const MOST_TOKENS: u64 = 1 << 32;

/// How a job is spread over its GPUs. Ranks count through tp, then cp, then dp, then pp.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Layout {
    pub gpus: u32,
    pub strategy: Strategy,
    /// Ranks that share one copy of the sharded state; 1 under DDP.
    pub shard_size: u32,
    pub dp: u32,
    pub tp: u32,
    pub pp: u32,
    pub cp: u32,
    pub ep: u32,
    pub virtual_stages: u32,
    pub sequence_parallel: bool,
    pub seq_len: u32,
    pub micro_batch: u32,
    pub grad_accum: u32,
    pub precision: Precision,
    pub reduce_dtype: ReduceDtype,
    #[serde(skip)]
    pub bucket_size: Option<Bytes>,
    pub recompute: Recompute,
    pub attention: Attention,
    pub compile: bool,
    pub framework: Framework,
}

fn refuse<T>(key: &str, cause: String, fix: impl Into<String>) -> Result<T> {
    Err(Error::new(cause).fix(fix).key(key))
}

/// A count from 1 up to the limit, if one is given.
fn counted(key: &str, value: Option<u32>) -> Result<Option<u32>> {
    match value {
        Some(count) if !(1..=LARGEST_COUNT).contains(&count) => {
            refuse(key, format!("{count} is out of range"), format!("give a count from 1 to {LARGEST_COUNT}"))
        }
        _ => Ok(value),
    }
}

fn largest_divisor(of: u32, at_most: u32) -> u32 {
    (1..=at_most.min(of)).rev().find(|&divisor| of.is_multiple_of(divisor)).unwrap_or(1)
}

impl Layout {
    pub(super) fn new(model: &Model, options: &TrainOptions, topology: &Topology) -> Result<Self> {
        let one = |key, value| counted(key, value).map(|count| count.unwrap_or(1));
        let (tp, pp, cp) = (one("tp", options.tp)?, one("pp", options.pp)?, one("cp", options.cp)?);
        let gpus = counted("gpus", options.gpus)?.unwrap_or(topology.gpus());
        let context = model.transformer().map_or(Some(1), |shape| shape.context);
        let precision = precision(options.precision, topology.gpu())?;
        let mut layout = Self {
            gpus,
            strategy: options.strategy.unwrap_or(Strategy::Ddp),
            shard_size: 1,
            dp: replicas(gpus, [tp, pp, cp], topology)?,
            tp,
            pp,
            cp,
            ep: one("ep", options.ep)?,
            virtual_stages: if pp > 1 { one("virtual_stages", options.virtual_stages)? } else { 1 },
            sequence_parallel: options.sequence_parallel && tp > 1,
            seq_len: counted("seq_len", options.seq_len)?
                .unwrap_or(context.map_or(DEFAULT_SEQ_LEN, |context| context.min(DEFAULT_SEQ_LEN))),
            micro_batch: one("micro_batch", options.micro_batch)?,
            grad_accum: one("grad_accum", options.grad_accum)?,
            precision,
            reduce_dtype: ReduceDtype::Fp32,
            bucket_size: options.bucket_size,
            recompute: options.recompute.unwrap_or(Recompute::None),
            attention: options.attention.unwrap_or(usual_attention(precision, topology.gpu())),
            compile: options.compile,
            framework: options.framework.unwrap_or(Framework::Pytorch),
        };
        layout.reduce_dtype = options.reduce_dtype.unwrap_or(layout.usual_reduce_dtype());
        layout.shard_size = layout.shards(counted("shard_size", options.shard_size)?, topology)?;
        if let Some(sequences) = counted("global_batch", options.global_batch)? {
            layout.grad_accum = layout.micro_batches_in(sequences, options.grad_accum)?;
        }
        layout.check_limits()?;
        match model.transformer() {
            Some(shape) => layout.check_against(shape)?,
            None => layout.check_data_parallel_only()?,
        }
        Ok(layout)
    }

    /// Sequences in a step, over all replicas.
    pub fn global_batch(&self) -> u64 {
        u64::from(self.micro_batch).saturating_mul(self.grad_accum.into()).saturating_mul(self.dp.into())
    }

    /// Tokens in a step, over all replicas.
    pub fn tokens(&self) -> f64 {
        self.global_batch() as f64 * f64::from(self.seq_len)
    }

    /// Tokens of one micro-batch on one context-parallel rank.
    pub(super) fn local_tokens(&self) -> f64 {
        f64::from(self.micro_batch) * f64::from(self.seq_len.div_ceil(self.cp))
    }

    /// The ranks that hold the same slice of a dense weight.
    pub(super) fn data_ranks(&self) -> u32 {
        self.dp * self.cp
    }

    /// The ranks that hold the same experts, and how many of them share one copy of the state.
    pub(super) fn expert_ranks(&self) -> (u32, u32) {
        let ranks = self.gpus / self.pp / self.ep;
        let sharing = if self.strategy == Strategy::Ddp { 1 } else { self.shard_size * self.tp / self.ep };
        (ranks, largest_divisor(ranks, sharing))
    }

    fn shards(&self, asked: Option<u32>, topology: &Topology) -> Result<u32> {
        let (ranks, node) = (self.data_ranks(), topology.gpus_per_node());
        match (self.strategy, asked) {
            (Strategy::Ddp, _) => Ok(1),
            (_, Some(size)) if ranks.is_multiple_of(size) => Ok(size),
            (_, Some(size)) => refuse(
                "shard_size",
                format!("groups of {size} do not divide the {ranks} data-parallel ranks"),
                format!("use a divisor of {ranks}, such as {}", largest_divisor(ranks, size)),
            ),
            (Strategy::Hsdp, None) if node / self.tp > 1 => Ok(largest_divisor(ranks, node / self.tp)),
            (Strategy::Hsdp, None) => Ok(largest_divisor(ranks, node)),
            (_, None) => Ok(ranks),
        }
    }

    fn micro_batches_in(&self, sequences: u32, stated: Option<u32>) -> Result<u32> {
        let (sequences, at_once) = (u64::from(sequences), u64::from(self.dp) * u64::from(self.micro_batch));
        let micro_batches = (sequences / at_once) as u32;
        if !sequences.is_multiple_of(at_once) {
            let (dp, micro_batch) = (self.dp, self.micro_batch);
            return refuse(
                "global_batch",
                format!(
                    "{sequences} sequences do not divide among {dp} replicas in micro-batches of {micro_batch}"
                ),
                format!("use a multiple of {at_once}, such as {}", sequences.next_multiple_of(at_once)),
            );
        }
        match stated.filter(|&stated| stated != micro_batches) {
            Some(stated) => refuse(
                "global_batch",
                format!("{sequences} sequences make {micro_batches} micro-batches, not {stated}"),
                "give either the global batch or the accumulation steps",
            ),
            None => Ok(micro_batches),
        }
    }

    fn check_limits(&self) -> Result<()> {
        if self.pp.saturating_mul(self.virtual_stages) > MOST_STAGES {
            let key = if self.pp > MOST_STAGES { "pp" } else { "virtual_stages" };
            return refuse(key, format!("a pipeline has at most {MOST_STAGES} chunks"), "use fewer");
        }
        if u64::from(self.micro_batch) * u64::from(self.seq_len) > MOST_TOKENS {
            let cause = format!("a micro-batch has at most {MOST_TOKENS} tokens");
            return refuse("micro_batch", cause, "use fewer or shorter sequences");
        }
        if self.bucket_size == Some(Bytes(0)) {
            return refuse("bucket_size", "a bucket cannot be empty".into(), "give a size such as 25MiB");
        }
        Ok(())
    }

    fn check_against(&self, shape: &Transformer) -> Result<()> {
        let Self { tp, cp, ep, seq_len, .. } = *self;
        if !shape.heads.is_multiple_of(tp) {
            let cause = format!("{} attention heads do not divide among {tp} ranks", shape.heads);
            return refuse(
                "tp",
                cause,
                format!("use a divisor, such as {}", largest_divisor(shape.heads, tp)),
            );
        }
        if cp > seq_len {
            return refuse("cp", format!("{seq_len} tokens do not reach {cp} ranks"), "use fewer ranks");
        }
        let stage = self.gpus / self.pp;
        match shape.experts {
            None if ep > 1 => refuse("ep", "this model has no experts".into(), "leave it out"),
            Some(experts) if !experts.count.is_multiple_of(ep) || !stage.is_multiple_of(ep) => refuse(
                "ep",
                format!("{ep} must divide both the {} experts and a stage's {stage} GPUs", experts.count),
                "use a common divisor",
            ),
            _ => Ok(()),
        }
    }

    fn check_data_parallel_only(&self) -> Result<()> {
        let degrees = [("tp", self.tp), ("pp", self.pp), ("cp", self.cp), ("ep", self.ep)];
        match degrees.into_iter().find(|&(_, degree)| degree > 1) {
            Some((key, _)) => {
                let cause = "a model known only by its size cannot be cut into pieces".into();
                refuse(key, cause, "leave this out, or give the model's config.json")
            }
            None => Ok(()),
        }
    }
}

fn replicas(gpus: u32, [tp, pp, cp]: [u32; 3], topology: &Topology) -> Result<u32> {
    topology.job(gpus)?;
    let replica = tp.saturating_mul(pp).saturating_mul(cp);
    if !gpus.is_multiple_of(replica) {
        let cause = format!("{gpus} GPUs do not divide into replicas of tp {tp} x pp {pp} x cp {cp}");
        return refuse("gpus", cause, format!("use a multiple of {replica}, or other degrees"));
    }
    Ok(gpus / replica)
}

/// Volta and Turing have neither bf16 nor flash attention.
pub(super) fn predates_bf16(gpu: &Gpu) -> bool {
    gpu.family < Family::Ampere
}

fn precision(asked: Option<Precision>, gpu: &Gpu) -> Result<Precision> {
    match asked {
        Some(Precision::Fp8) if gpu.fp8_tflops.is_none() => {
            refuse("precision", format!("{} has no fp8", gpu.name), "leave it out, or use a newer GPU")
        }
        Some(precision) => Ok(precision),
        None => Ok(if predates_bf16(gpu) { Precision::Fp16 } else { Precision::Bf16 }),
    }
}

fn usual_attention(precision: Precision, gpu: &Gpu) -> Attention {
    if predates_bf16(gpu) || precision == Precision::Fp32 { Attention::Unfused } else { Attention::Flash }
}

impl std::fmt::Display for Layout {
    /// The strategy and the degrees above 1, such as `zero1, tp 4, pp 8, dp 16`.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.strategy)?;
        if self.strategy != Strategy::Ddp && self.shard_size != self.data_ranks() {
            write!(f, " in groups of {}", self.shard_size)?;
        }
        let degrees = [("tp", self.tp), ("cp", self.cp), ("pp", self.pp), ("ep", self.ep), ("dp", self.dp)];
        degrees.iter().filter(|(_, n)| *n > 1).try_for_each(|(axis, n)| write!(f, ", {axis} {n}"))
    }
}
