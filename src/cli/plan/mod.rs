//! `ringcast plan`: the best layout for a job, and what the whole run then takes.

mod answer;
mod args;
mod charts;
mod json;
mod progress;
mod view;
pub mod words;

use super::{ExportArgs, Output};
use crate::error::{Error, Result};
use crate::plan::{self, Bill, Budget, Curve, Effect, Growth, Planner, Point, Priced, Ranking, Rival};
use crate::units::Time;
use crate::workload::StepEstimate;
pub use args::{ClusterQuestion, Offer, QuestionArgs, as_constraints};
pub use charts::step_bars;
pub use json::candidate_json;
pub use progress::Bar;

const EXAMPLES: &str = "\
Examples:
  ringcast plan dgx-h100 --model llama3-8b --seq-len 8192 --global-batch 128
  ringcast plan superpod-h100 --model llama3-70b --gpus 1024 --seq-len 8192 --global-batch 2048 \\
      --tokens 2T --price 2.50 --scaling --sensitivity --html plan.html
  ringcast plan superpod-h100 --model llama3-8b --global-batch 1024 --tokens 2T --deadline 30d \\
      --mtbf 50000h --checkpoint-time 30s";

#[derive(clap::Args, Debug)]
#[command(after_help = EXAMPLES, mut_args(as_constraints))]
pub struct Args {
    /// Find the fewest GPUs that finish --tokens in this time, such as 30d
    #[arg(long, value_name = "TIME", requires = "tokens", help_heading = "Studies")]
    deadline: Option<Time>,
    /// Add strong and weak scaling curves, and where more GPUs stop paying
    #[arg(long, help_heading = "Studies")]
    scaling: bool,
    /// Rank what a change of network, GPU or software is worth
    #[arg(long, help_heading = "Studies")]
    sensitivity: bool,
    /// How many layouts to list
    #[arg(long, value_name = "N", default_value_t = 8, help_heading = "Studies")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    top: u16,
    #[command(flatten)]
    subject: ClusterQuestion,
    #[command(flatten)]
    export: ExportArgs,
}

/// A listed layout.
struct Candidate {
    priced: Priced,
    estimate: StepEstimate,
    bill: Bill,
}

/// How many GPUs a deadline takes.
struct Deadline {
    time: Time,
    /// The fewest that meet it at the median, or else the quickest run found.
    fewest: Result<Point, Option<Box<Point>>>,
    /// The fewest that meet it at the slow end of the 90% interval.
    safe: Option<Point>,
}

/// Everything that `plan` found.
struct Findings {
    planner: Planner,
    /// The cluster's GPUs, before any study made it larger.
    owned: u32,
    budget: Budget,
    ranking: Ranking,
    /// Best first. There is at least one.
    candidates: Vec<Candidate>,
    rivals: Vec<Rival>,
    /// A nearby batch that suits the number of GPUs better.
    rounder_batch: Option<Priced>,
    /// If nothing fits, a layout on more GPUs that does.
    would_fit: Option<Priced>,
    deadline: Option<Deadline>,
    curves: Vec<Curve>,
    effects: Vec<Effect>,
}

pub fn run(args: &Args) -> Result<Output> {
    args.export.check()?;
    let Offer { planner, budget, doubts, notes, .. } = args.subject.offer()?;
    let findings = args.study(planner, budget).map_err(Error::into_flag)?;
    let best = &findings.candidates[0].estimate;
    Ok(Output::new(json::json(&findings), view::document(&findings))
        .csv(view::csv(&findings))
        .warnings(doubts)
        .warnings(&best.warnings)
        .warnings(words::tightness(findings.ranking.best(), best))
        .notes(notes)
        .notes(&best.notes)
        .export(&args.export))
}

impl Args {
    fn study(&self, mut planner: Planner, budget: Budget) -> Result<Findings> {
        /// Another batch is worth a mention if it is this much faster.
        const WORTH_CHANGING: f64 = 1.03;
        let bar = Bar::new();
        let owned = planner.engine().topology().gpus();
        let deadline = self.deadline.map(|time| meet(time, &planner, &budget, &bar)).transpose()?;
        if let Some(Ok(fewest)) = deadline.as_ref().map(|deadline| &deadline.fewest)
            && self.subject.question.step.options().gpus.is_none()
        {
            planner = planner.with_gpus(fewest.gpus())?;
        }
        let ranking = planner.rank(&bar)?;
        let candidate = |priced: &Priced| {
            let bill = budget.bill(planner.gpus(), priced.tokens_per_s())?;
            Ok(Candidate { priced: *priced, estimate: planner.estimate(&priced.layout)?, bill })
        };
        let candidates =
            ranking.distinct().take(self.top.into()).map(candidate).collect::<Result<Vec<_>>>()?;
        let best = *ranking.best();
        let is_better =
            |other: &Priced| !best.fits() || other.tokens_per_s() > WORTH_CHANGING * best.tokens_per_s();
        let growths = [Growth::Strong, Growth::Weak].into_iter().filter(|_| self.scaling && best.fits());
        Ok(Findings {
            rivals: if best.fits() {
                plan::rivals(&planner, &ranking, &candidates[0].estimate)?
            } else {
                Vec::new()
            },
            rounder_batch: planner.with_rounder_batch(&bar).filter(is_better),
            would_fit: (!best.fits()).then(|| planner.first_that_fits(&bar)).flatten(),
            curves: growths.map(|growth| planner.curve(growth, &budget, &bar)).collect(),
            effects: if self.sensitivity && best.fits() {
                plan::sensitivity(&planner, &best, &bar)
            } else {
                Vec::new()
            },
            planner,
            owned,
            budget,
            ranking,
            candidates,
            deadline,
        })
    }
}

fn meet(time: Time, planner: &Planner, budget: &Budget, bar: &Bar) -> Result<Deadline> {
    if time == Time::ZERO {
        return Err(Error::new("no run takes no time").fix("give a time such as 30d").key("deadline"));
    }
    let fewest = planner.fewest_gpus(time, budget, bar);
    let Ok(point) = &fewest else { return Ok(Deadline { time, fewest, safe: None }) };
    let sized = planner.with_gpus(point.gpus())?;
    let estimate = sized.estimate(&point.best.layout)?;
    let safe = planner.fewest_gpus(time * (estimate.time / estimate.interval.high), budget, bar).ok();
    Ok(Deadline { time, fewest, safe })
}
