//! From a step to a whole run: days and cost, with failures and checkpoints.

use std::str::FromStr;

use crate::error::{Error, Result};
use crate::units::{Count, Time};

/// Without a token budget, figures are for this many.
const UNIT_TOKENS: Count = Count(1_000_000_000);
/// A run that spends less of its time training than this is taken never to finish.
const LEAST_GOODPUT: f64 = 0.001;

/// Even free checkpoints are taken no more often.
const SHORTEST_INTERVAL: Time = Time(1.0);

/// What one GPU costs for an hour, in any currency.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Price(pub f64);

impl FromStr for Price {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let price = text.trim().parse().ok().filter(|price| (1e-6..=1e9).contains(price));
        price.map(Self).ok_or_else(|| {
            Error::new(format!("`{text}` is not a price"))
                .fix("give one positive number with no currency, as in 2.50; a quote's own is `vendor.toml,price=2.50`")
        })
    }
}

/// Failures that come at random and stop the whole job, which resumes from its last checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Failures {
    /// Mean time between failures, for one GPU with its share of everything else.
    pub mtbf: Time,
    /// How long training stands still for a checkpoint.
    pub checkpoint: Time,
    /// From a failure until training resumes.
    pub restart: Time,
    /// Training between checkpoints. Default: the best.
    pub interval: Option<Time>,
}

/// What failures do to a job of one size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Upkeep {
    /// For the whole job.
    pub mtbf: Time,
    pub interval: Time,
    /// The share of the time that is training which is kept.
    pub goodput: f64,
}

impl Failures {
    /// Daly's expected time for exponential failures ("A higher order estimate of the optimum
    /// checkpoint interval for restart dumps", 2006), which counts failures during restarts too.
    fn upkeep(&self, gpus: u32) -> Result<Upkeep> {
        let mtbf = self.mtbf / f64::from(gpus);
        let interval = self
            .interval
            .unwrap_or_else(|| SHORTEST_INTERVAL.max(mtbf * best_interval(self.checkpoint / mtbf)));
        let per_interval =
            mtbf * (self.restart / mtbf).exp() * ((interval + self.checkpoint) / mtbf).exp_m1();
        let goodput = interval / per_interval;
        if goodput >= LEAST_GOODPUT {
            return Ok(Upkeep { mtbf, interval, goodput });
        }
        Err(Error::new(format!("{gpus} GPUs would fail every {mtbf}, and the run would never finish"))
            .fix("give the time between failures of one GPU, as in 50000h, or shorter checkpoints and restarts")
            .key("mtbf"))
    }
}

/// The root of `-ln(1 - x) - x = cost`, where the expected time is least. Both are in units of the MTBF.
fn best_interval(cost: f64) -> f64 {
    let (mut low, mut high) = (0.0, 1.0);
    for _ in 0..50 {
        let middle: f64 = (low + high) / 2.0;
        if -(-middle).ln_1p() - middle < cost { low = middle } else { high = middle }
    }
    high
}

/// What a run must get through, and on what terms.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Budget {
    pub tokens: Option<Count>,
    pub price: Option<Price>,
    pub failures: Option<Failures>,
}

/// A whole run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bill {
    /// With failures and checkpoints.
    pub time: Time,
    pub gpu_hours: f64,
    pub cost: Option<f64>,
    pub upkeep: Option<Upkeep>,
}

impl Bill {
    pub fn days(&self) -> f64 {
        self.time.0 / 86_400.0
    }

    /// The cost, or without a price the GPU-hours.
    pub fn outlay(&self) -> f64 {
        self.cost.unwrap_or(self.gpu_hours)
    }

    /// The same run with its steps longer by `factor`.
    pub fn scaled(&self, factor: f64) -> Self {
        let cost = self.cost.map(|cost| cost * factor);
        Self { time: self.time * factor, gpu_hours: self.gpu_hours * factor, cost, ..*self }
    }
}

impl Budget {
    /// The tokens that bills are for.
    pub fn billed_tokens(&self) -> Count {
        self.tokens.unwrap_or(UNIT_TOKENS)
    }

    /// Whether the user asked about a whole run.
    pub fn is_stated(&self) -> bool {
        *self != Self::default()
    }

    pub fn bill(&self, gpus: u32, tokens_per_s: f64) -> Result<Bill> {
        let upkeep = self.failures.map(|failures| failures.upkeep(gpus)).transpose()?;
        let goodput = upkeep.map_or(1.0, |upkeep| upkeep.goodput);
        let time = Time(self.billed_tokens().0 as f64 / tokens_per_s / goodput);
        let gpu_hours = f64::from(gpus) * time.0 / 3600.0;
        Ok(Bill { time, gpu_hours, cost: self.price.map(|price| price.0 * gpu_hours), upkeep })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: f64 = 3600.0;

    fn failures(interval: Option<Time>) -> Failures {
        Failures { mtbf: Time(1000.0 * HOUR), checkpoint: Time(60.0), restart: Time(900.0), interval }
    }

    #[test]
    fn a_bill_is_tokens_over_speed_times_gpus_and_price() {
        let budget = Budget { tokens: Some(Count(864_000_000)), price: Some(Price(2.5)), failures: None };
        let bill = budget.bill(8, 1000.0).unwrap();
        assert_eq!((bill.days(), bill.gpu_hours, bill.cost), (10.0, 1920.0, Some(4800.0)));
    }

    #[test]
    fn rare_failures_give_youngs_interval() {
        let interval = failures(None).upkeep(1).unwrap().interval.0;
        assert!((interval / (2.0 * 60.0 * 1000.0 * HOUR).sqrt() - 1.0).abs() < 0.005, "{interval}");
    }

    #[test]
    fn no_other_interval_beats_the_chosen_one() {
        let best = failures(None).upkeep(1000).unwrap();
        for factor in [0.5, 0.95, 1.05, 2.0] {
            assert!(failures(Some(best.interval * factor)).upkeep(1000).unwrap().goodput < best.goodput);
        }
    }

    #[test]
    fn goodput_matches_a_simulated_run() {
        let (mut random, mut clock, intervals) = (fastrand::Rng::with_seed(1), 0.0, 50_000);
        for _ in 0..intervals {
            let mut needed = 1200.0 + 60.0;
            loop {
                let until_failure = -HOUR * (1.0 - random.f64()).ln();
                clock += until_failure.min(needed);
                if until_failure >= needed {
                    break;
                }
                needed = 900.0 + 1200.0 + 60.0;
            }
        }
        let goodput = failures(Some(Time(1200.0))).upkeep(1000).unwrap().goodput;
        assert!((goodput / (f64::from(intervals) * 1200.0 / clock) - 1.0).abs() < 0.01, "{goodput}");
    }

    #[test]
    fn a_job_that_fails_faster_than_it_restarts_is_refused() {
        for mtbf in [0.0, 60.0] {
            assert!(Failures { mtbf: Time(mtbf), ..failures(None) }.upkeep(1000).is_err());
        }
    }
}
