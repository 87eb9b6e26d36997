//! Pricing layouts in parallel, with the same result on any number of threads.

use std::cmp::Ordering;

use rayon::prelude::*;

use super::Planner;
use super::space::{Split, Trial, halvings};
use crate::error::{Error, Result};
use crate::units::{Bytes, Time};
use crate::workload::{Layout, Recompute, Strategy};

/// How many layouts are priced between looks at the bound.
const ROUND: usize = 32;

/// Told how a search is getting on.
pub trait Progress: Sync {
    /// A search of this many parts begins.
    fn begin(&self, gpus: u32, parts: usize);

    /// One part is done.
    fn advance(&self);
}

/// How a layout stands to a GPU's memory. The earlier is preferred, whatever the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// It leaves the headroom free.
    Roomy,
    /// It fits, but a fragmented allocator could run out.
    Tight,
    Over,
}

/// A layout whose step was timed on the graph.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Priced {
    pub layout: Layout,
    pub time: Time,
    pub memory: Bytes,
    pub fit: Fit,
}

impl Priced {
    pub fn fits(&self) -> bool {
        self.fit != Fit::Over
    }

    pub fn tokens_per_s(&self) -> f64 {
        self.layout.tokens() / self.time.0
    }

    /// How many kinds of model parallelism it uses.
    pub(super) fn cuts(&self) -> usize {
        let Layout { tp, cp, pp, ep, .. } = self.layout;
        [tp, cp, pp, ep].into_iter().filter(|&degree| degree > 1).count()
    }

    /// Those that fit by time, then the others by memory. Of equals, the simpler is first.
    fn order(&self, other: &Self) -> Ordering {
        let excess = |priced: &Self| (priced.fit, (!priced.fits()).then_some(priced.memory));
        let rest = |Self { layout: l, memory, .. }: &Self| {
            let simplicity =
                (l.recompute != Recompute::None, l.pp, l.cp, l.tp, l.ep, l.virtual_stages, l.strategy);
            (simplicity, *memory, l.shard_size, l.micro_batch, l.recompute)
        };
        let by_time = excess(self).cmp(&excess(other)).then(self.time.0.total_cmp(&other.time.0));
        by_time.then_with(|| rest(self).cmp(&rest(other)))
    }
}

/// Every layout that was priced, best first. There is at least one.
#[derive(Clone, Debug)]
pub struct Ranking(Vec<Priced>);

impl Ranking {
    pub fn all(&self) -> &[Priced] {
        &self.0
    }

    /// The fastest that fits, or if none does the one that comes nearest.
    pub fn best(&self) -> &Priced {
        &self.0[0]
    }

    pub fn fitting(&self) -> &[Priced] {
        &self.0[..self.0.partition_point(Priced::fits)]
    }

    /// Those that fit as well as the best does.
    fn peers(&self) -> &[Priced] {
        &self.0[..self.0.partition_point(|priced| priced.fit == self.best().fit)]
    }

    /// The layout with the least model parallelism and sharding, if it has less than the best and is
    /// so nearly as fast that the model cannot tell them apart.
    pub fn simpler(&self) -> Option<&Priced> {
        const NEARLY: f64 = 1.03;
        let near = self
            .peers()
            .iter()
            .take_while(|priced| priced.fits() && priced.time <= self.best().time * NEARLY);
        let effort = |priced: &Priced| (priced.cuts(), priced.layout.strategy != Strategy::Ddp);
        near.min_by_key(|priced| effort(priced)).filter(|priced| effort(priced) < effort(self.best()))
    }

    /// The best of each strategy and split, so that the list is not one layout's variations.
    pub fn distinct(&self) -> impl Iterator<Item = &Priced> {
        let mut seen = rustc_hash::FxHashSet::default();
        self.peers()
            .iter()
            .filter(move |Priced { layout: l, .. }| seen.insert((l.strategy, l.tp, l.cp, l.pp, l.ep)))
    }
}

impl Planner {
    /// Prices every layout, whether it fits or not.
    pub fn rank(&self, progress: &dyn Progress) -> Result<Ranking> {
        let mut priced = self.gather(progress, |trial| self.price(trial).map(Some))?;
        if priced.is_empty() {
            return Err(self.no_layout());
        }
        priced.sort_unstable_by(Priced::order);
        Ok(Ranking(priced))
    }

    /// The fastest layout that fits, which is that of [`Self::rank`].
    pub fn fastest(&self, progress: &dyn Progress) -> Result<Option<Priced>> {
        self.fastest_within(Time(f64::INFINITY), progress)
    }

    /// The same if its step takes at most `limit`. Layouts are taken in order of their compute alone,
    /// and those whose compute is longer than the best step so far are never routed.
    pub(super) fn fastest_within(&self, limit: Time, progress: &dyn Progress) -> Result<Option<Priced>> {
        let mut hopeful = self.gather(progress, |Trial { workload, memory, fit }| {
            let time = (fit != Fit::Over).then(|| workload.least_time(&self.constants));
            Ok(time.map(|time| Priced { layout: *workload.layout(), time, memory, fit }))
        })?;
        let roomiest = hopeful.iter().map(|bound| bound.fit).min();
        hopeful.retain(|bound| Some(bound.fit) == roomiest && bound.time <= limit);
        hopeful.sort_unstable_by(Priced::order);
        let mut best: Option<Priced> = None;
        for round in hopeful.chunks(ROUND) {
            let limit = best.map_or(limit, |best| best.time);
            let timed = |bound: &Priced| {
                Ok(Priced { time: self.step(&bound.layout)?.time(&self.constants), ..*bound })
            };
            let priced: Vec<Result<Priced>> =
                round.par_iter().filter(|bound| bound.time <= limit).map(timed).collect();
            if priced.is_empty() {
                break;
            }
            let priced = priced.into_iter().collect::<Result<Vec<_>>>()?;
            best = priced.into_iter().filter(|priced| priced.time <= limit).chain(best).min_by(Priced::order);
        }
        Ok(best)
    }

    /// The nearest batch that divides among as many replicas as the GPUs' odd factors ask for, with
    /// its fastest layout. There is none if the batch does so already.
    pub fn with_rounder_batch(&self, progress: &dyn Progress) -> Option<Priced> {
        let rounder = self.with_batch(self.rounder_batch()?.into()).ok()?;
        (rounder.global_batch != self.global_batch).then(|| rounder.fastest(progress).ok()?)?
    }

    fn rounder_batch(&self) -> Option<u32> {
        /// A batch may move by one part in this many.
        const LEEWAY: u32 = 8;
        let batch = self.global_batch;
        let nearest = |replicas: u32| (batch + replicas / 2) / replicas * replicas;
        halvings(self.gpus()).map(nearest).find(|other| other.abs_diff(batch) <= batch / LEEWAY)
    }

    fn price(&self, Trial { workload, memory, fit }: Trial) -> Result<Priced> {
        let layout = *workload.layout();
        Ok(Priced { layout, time: workload.route(&self.engine)?.time(&self.constants), memory, fit })
    }

    /// What `keep` makes of every trial.
    fn gather(
        &self,
        progress: &dyn Progress,
        keep: impl Fn(Trial) -> Result<Option<Priced>> + Sync,
    ) -> Result<Vec<Priced>> {
        let splits = self.splits();
        progress.begin(self.gpus(), splits.len());
        let of_split = |split: &Split| {
            let mut kept = Vec::new();
            self.each_trial(split, |trial| keep(trial).map(|priced| kept.extend(priced)))?;
            progress.advance();
            Ok(kept)
        };
        let parts: Vec<Result<Vec<Priced>>> = splits.par_iter().with_max_len(1).map(of_split).collect();
        Ok(parts.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    /// Why there is nothing to price.
    pub(super) fn no_layout(&self) -> Error {
        let (gpus, batch) = (self.gpus(), self.global_batch);
        let unit = self.base.dp.saturating_mul(self.base.micro_batch);
        let batches = halvings(unit).map(|unit| batch.next_multiple_of(unit).into());
        let divides = |&batch: &u64| self.with_batch(batch).is_ok_and(|other| !other.splits().is_empty());
        let fix = match batches.filter(divides).min().filter(|&other| other != u64::from(batch)) {
            Some(other) => format!("use a batch such as {other}, or another number of GPUs"),
            None => "hold fewer of the layout's options, or change the batch or the GPUs".to_owned(),
        };
        let cause =
            format!("no layout of {gpus} GPUs divides a batch of {batch} sequences among its replicas");
        Error::new(cause).fix(fix).key("global_batch")
    }
}
