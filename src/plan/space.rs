//! The layouts worth pricing: those that trainers can run, less those that another surely beats.

use super::{Fit, Planner};
use crate::error::Result;
use crate::units::Bytes;
use crate::workload::{Framework, Recompute, Strategy, TrainOptions, Workload};

/// Context parallelism leaves each rank at least this many tokens of a sequence.
const SHORTEST_SLICE: u32 = 1024;
/// A stage may be this many layers short, where the embedding and the head stand in for them.
const SPARE_CHUNKS: u32 = 2;

/// How GPUs are divided among the parallel axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Split {
    tp: u32,
    cp: u32,
    pp: u32,
    ep: u32,
    dp: u32,
}

/// A layout before it is routed.
pub(super) struct Trial {
    pub workload: Workload,
    pub memory: Bytes,
    pub fit: Fit,
}

pub(super) fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// A count and its halves, for as long as they are whole.
pub(super) fn halvings(count: u32) -> impl Iterator<Item = u32> {
    (0..=count.trailing_zeros()).map(move |times| count >> times)
}

/// In increasing order.
fn divisors(of: u32) -> Vec<u32> {
    let small: Vec<u32> = (1..=of.isqrt()).filter(|&divisor| of.is_multiple_of(divisor)).collect();
    let large = small.iter().rev().map(|divisor| of / divisor).filter(|&divisor| divisor > of.isqrt());
    small.iter().copied().chain(large).collect()
}

/// Thins increasing sizes until each is a third above the one before, since closer ones behave alike.
fn spaced(mut sizes: Vec<u32>) -> Vec<u32> {
    sizes.dedup_by(|next, kept| 3 * u64::from(*next) < 4 * u64::from(*kept));
    sizes
}

/// The value that the user holds, or else the choices.
fn held<T>(value: Option<T>, choices: impl IntoIterator<Item = T>) -> Vec<T> {
    value.map_or_else(|| choices.into_iter().collect(), |value| vec![value])
}

impl Planner {
    /// Every split of the GPUs whose replicas divide the batch.
    pub(super) fn splits(&self) -> Vec<Split> {
        let (gpus, mut splits) = (self.gpus(), Vec::new());
        let [tensor, context, pipeline, expert] = self.degrees();
        for &pp in &pipeline {
            for (&tp, &cp) in tensor.iter().flat_map(|tp| context.iter().map(move |cp| (tp, cp))) {
                let replica = tp.saturating_mul(cp).saturating_mul(pp);
                let dp = gpus / replica;
                if gpus.is_multiple_of(replica) && !self.micro_batches(dp).is_empty() {
                    let dividing = expert.iter().filter(|&&ep| (gpus / pp).is_multiple_of(ep));
                    splits.extend(dividing.map(|&ep| Split { tp, cp, pp, ep, dp }));
                }
            }
        }
        splits.retain(|split| !self.shardings(split).is_empty());
        splits
    }

    /// The degrees of tensor, context, pipeline and expert parallelism that suit the model.
    fn degrees(&self) -> [Vec<u32>; 4] {
        let TrainOptions { tp, cp, pp, ep, virtual_stages, .. } = self.options;
        // Hugging Face's own loops only run data-parallel.
        let cut = self.model.transformer().filter(|_| self.base.framework != Framework::Transformers);
        let Some(shape) = cut else { return [tp, cp, pp, ep].map(|degree| held(degree, [1])) };
        let (gpus, seq_len) = (self.gpus(), self.seq_len());
        let dividing = |count: u32| divisors(gcd(gpus, count)).into_iter();
        // A lone key-value head is copied to every rank; several must divide among them.
        let heads = if shape.kv_heads > 1 { gcd(shape.heads, shape.kv_heads) } else { shape.heads };
        // Each rank takes two slices of a sequence, to even out the causal mask.
        let slices = |&cp: &u32| cp == 1 || seq_len.is_multiple_of(2 * cp) && seq_len / cp >= SHORTEST_SLICE;
        let fewest_stages = if virtual_stages > Some(1) { 2 } else { 1 };
        [
            held(tp, dividing(heads)),
            held(cp, dividing(seq_len).filter(slices)),
            held(pp, dividing(gpus).filter(|pp| (fewest_stages..=shape.layers).contains(pp))),
            held(ep, dividing(shape.experts.map_or(1, |experts| experts.count))),
        ]
    }

    /// The sizes that divide a replica's share of the batch, smallest first.
    fn micro_batches(&self, dp: u32) -> Vec<u32> {
        if !self.global_batch.is_multiple_of(dp) {
            return Vec::new();
        }
        let (share, TrainOptions { micro_batch, grad_accum, .. }) = (self.global_batch / dp, &self.options);
        // A measured compute time holds for one size only.
        let size = micro_batch.or(self.model.transformer().is_none().then_some(1));
        let mut sizes = held(size, divisors(share));
        sizes.retain(|&size| {
            share.is_multiple_of(size) && grad_accum.is_none_or(|count| count == share / size)
        });
        spaced(sizes)
    }

    /// Each strategy that the framework offers on this split, with each size of sharding group.
    fn shardings(&self, split: &Split) -> Vec<(Strategy, u32)> {
        let (ranks, TrainOptions { strategy, shard_size, .. }) = (split.dp * split.cp, &self.options);
        let node = self.engine.topology().gpus_per_node();
        let mut groups = divisors(ranks);
        groups.retain(|&size| size > 1 && size < ranks && size * split.tp >= node);
        let groups = spaced(groups);
        let sizes = |of: Strategy| match (of, *shard_size) {
            (Strategy::Ddp, size) => Vec::from_iter((size.is_none() || strategy.is_some()).then_some(1)),
            (_, Some(size)) if !ranks.is_multiple_of(size) => Vec::new(),
            (Strategy::Fsdp, Some(size)) if strategy.is_none() && size < ranks => Vec::new(),
            (Strategy::Hsdp, Some(size)) if strategy.is_none() && size == ranks => Vec::new(),
            (_, Some(size)) => vec![size],
            _ if ranks == 1 && strategy.is_none() => Vec::new(),
            // ZeRO 1 talks once a step, so smaller groups would cost memory for next to nothing.
            (Strategy::Fsdp | Strategy::Zero1, None) => vec![ranks],
            (Strategy::Hsdp, None) if groups.is_empty() && strategy.is_some() => vec![ranks],
            (Strategy::Hsdp, None) => groups.clone(),
            (Strategy::Zero2, None) => [ranks].into_iter().chain(groups.clone()).collect(),
        };
        let strategies = held(*strategy, offered(self.base.framework, split.pp).iter().copied());
        strategies.into_iter().flat_map(|of| sizes(of).into_iter().map(move |size| (of, size))).collect()
    }

    /// Interleaving needs whole layers in each chunk, and micro-batches in whole rounds of the stages.
    fn interleavings(&self, pp: u32, micro_batches: u32) -> Vec<u32> {
        let layers = self.model.layers();
        let interleaves =
            pp > 1 && micro_batches.is_multiple_of(pp) && self.base.framework != Framework::Deepspeed;
        let mut chunks = divisors(if interleaves { layers.div_ceil(pp) } else { 1 });
        chunks.retain(|&count| count == 1 || count * pp <= layers + SPARE_CHUNKS);
        held(self.options.virtual_stages, chunks)
    }

    /// Visits the layouts of a split. Recomputation only costs time, so it stops at the first policy
    /// that leaves room; and micro-batches stop growing at the first size for which none does.
    pub(super) fn each_trial(&self, split: &Split, mut visit: impl FnMut(Trial) -> Result<()>) -> Result<()> {
        let mut options = TrainOptions {
            gpus: Some(self.gpus()),
            tp: Some(split.tp),
            cp: Some(split.cp),
            pp: Some(split.pp),
            ep: Some(split.ep),
            sequence_parallel: true,
            ..self.options.clone()
        };
        let sizes = self.micro_batches(split.dp);
        for (strategy, shard_size) in self.shardings(split) {
            (options.strategy, options.shard_size) = (Some(strategy), Some(shard_size));
            for &size in &sizes {
                let (count, mut fits) = (self.global_batch / split.dp / size, false);
                (options.micro_batch, options.grad_accum) = (Some(size), Some(count));
                for chunks in self.interleavings(split.pp, count) {
                    options.virtual_stages = Some(chunks);
                    fits |= self.recompute_until_it_fits(&mut options, &mut visit)?;
                }
                if !fits {
                    break;
                }
            }
        }
        Ok(())
    }

    fn recompute_until_it_fits(
        &self,
        options: &mut TrainOptions,
        visit: &mut impl FnMut(Trial) -> Result<()>,
    ) -> Result<bool> {
        let policies: &[Recompute] = match (&self.options.recompute, self.model.transformer()) {
            (Some(policy), _) => std::slice::from_ref(policy),
            (None, None) => &[Recompute::None],
            (None, Some(_)) if self.base.framework == Framework::Transformers => {
                &[Recompute::None, Recompute::Full]
            }
            (None, Some(_)) => Recompute::ALL,
        };
        for &policy in policies {
            options.recompute = Some(policy);
            // Only a layout past the step model's limits is refused here.
            let Ok(workload) = Workload::new(&self.model, options, self.engine.topology()) else { break };
            let memory = workload.memory().peak();
            let fit = self.fit(memory, workload.usable_memory());
            visit(Trial { workload, memory, fit })?;
            if fit == Fit::Roomy {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Under a pipeline PyTorch's FSDP keeps its layers, which makes it ZeRO 2; the others shard only
/// the optimizer there.
fn offered(framework: Framework, pp: u32) -> &'static [Strategy] {
    use Strategy::{Ddp, Fsdp, Hsdp, Zero1};
    match (framework, pp > 1) {
        (Framework::Megatron | Framework::Deepspeed, true) => &[Ddp, Zero1],
        (Framework::Megatron, false) | (_, true) => &[Ddp, Zero1, Fsdp, Hsdp],
        (_, false) => Strategy::ALL,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divisors_agree_with_trial_division() {
        for number in 1..200 {
            assert_eq!(
                divisors(number),
                (1..=number).filter(|divisor| number % divisor == 0).collect::<Vec<_>>()
            );
        }
    }

    #[test]
    fn close_sizes_are_thinned_and_powers_of_two_are_not() {
        assert_eq!(spaced(divisors(60)), [1, 2, 3, 4, 6, 10, 15, 20, 30, 60]);
        assert_eq!(spaced(divisors(64)), divisors(64));
    }
}
