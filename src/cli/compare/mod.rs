//! `ringcast compare`: vendors' quotes for one job, each with its own best layout.

mod quote;
mod view;

use super::calibration::{self, CalibrationArgs};
use super::cluster::{WhatIfArgs, topology_source};
use super::plan::{Bar, Offer, QuestionArgs, as_constraints, words};
use super::{ExportArgs, Output};
use crate::error::{Error, Result};
use crate::plan::{self, Bid, Budget, Check, Standing};
use crate::workload::TrainOptions;
use quote::Quote;

const MOST_QUOTES: usize = 16;

const EXAMPLES: &str = "\
A quote is a topology, then any of price=, name=, gpus=, fabric=, calibration= and the fields that --set
takes, joined by commas. Flags apply to every quote that does not say otherwise.

Examples:
  ringcast compare superpod-h100,price=2.60 aws-p5,price=2.30 --model llama3-70b --gpus 512 \\
      --seq-len 8192 --global-batch 1024 --tokens 1T
  ringcast compare dgx-h100,fabric=ndr,price=2.60 dgx-h100,fabric=roce-200,oversubscription=2:1,price=2.30 \\
      --model llama3-8b --gpus 256 --global-batch 1024 --tokens 2T --html quotes.html";

#[derive(clap::Args, Debug)]
#[command(after_help = EXAMPLES, mut_args(as_constraints))]
pub struct Args {
    /// Two or more, each as in vendor.toml,price=2.50
    #[arg(value_name = "QUOTE", required = true)]
    quotes: Vec<Quote>,
    #[command(flatten)]
    changes: WhatIfArgs,
    #[command(flatten)]
    question: QuestionArgs,
    #[command(flatten)]
    calibration: CalibrationArgs,
    #[command(flatten)]
    export: ExportArgs,
}

/// An offer on which the job fits.
struct Entry {
    name: String,
    budget: Budget,
    bid: Bid,
    checks: Vec<Check>,
}

pub struct Comparison {
    /// Cheapest first. There is at least one.
    entries: Vec<Entry>,
    /// One for each entry, or none if it has no rival.
    standings: Vec<Standing>,
    /// The offers on which nothing fits.
    too_small: Vec<String>,
    warnings: Vec<String>,
    notes: Vec<String>,
}

pub fn run(args: &Args) -> Result<Output> {
    args.export.check()?;
    let comparison = args.offers().and_then(Comparison::new).map_err(Error::into_flag)?;
    Ok(comparison.output().export(&args.export))
}

impl Args {
    /// The batch that the first quote takes by default, all take, so that the job is the same.
    fn offers(&self) -> Result<Vec<Offer>> {
        if !(2..=MOST_QUOTES).contains(&self.quotes.len()) {
            return Err(Error::new(format!(
                "a comparison takes 2 to {MOST_QUOTES} quotes, not {}",
                self.quotes.len()
            ))
            .fix("give each as in `vendor.toml,price=2.50`; for one cluster, use `ringcast plan`"));
        }
        let (mut options, mut offers) = (self.question.step.options(), Vec::new());
        for (quote, number) in self.quotes.iter().zip(1..) {
            let is_shared = self.quotes.iter().filter(|other| other.label() == quote.label()).count() > 1;
            let name = if is_shared { format!("{} #{number}", quote.label()) } else { quote.label() };
            let mut offer = self.offer(quote, &options).map_err(|error| about(&name, error))?;
            options.global_batch = Some(offer.planner.global_batch());
            offer.budget.price = quote.price.or(offer.budget.price);
            offers.push(Offer { name, ..offer });
        }
        Ok(offers)
    }

    fn offer(&self, quote: &Quote, options: &TrainOptions) -> Result<Offer> {
        let options = TrainOptions { gpus: quote.gpus.or(options.gpus), ..options.clone() };
        let nodes = |per_node| options.gpus.map(|gpus: u32| gpus.div_ceil(per_node));
        let changes = self.changes.and(quote.fabric.as_deref(), &quote.set);
        let topology = changes.apply(&topology_source(&quote.topology)?, nodes)?;
        let calibrated = match &quote.calibration {
            Some(path) => calibration::load(Some(path), &topology)?,
            None => self.calibration.load(&topology)?,
        };
        self.question.offer(&options, topology, calibrated)
    }
}

/// Says which quote an error is about.
fn about(name: &str, error: Error) -> Error {
    error.context(&format!("quote `{name}`"))
}

/// Bills compare only if they are for the same tokens, and all or none have a price.
fn check_alike(offers: &[Offer]) -> Result<()> {
    if let Some(other) = offers.iter().find(|offer| offer.budget.tokens != offers[0].budget.tokens) {
        let cause = format!("{} and {} train on different tokens", offers[0].name, other.name);
        return Err(Error::new(cause).fix("give `tokens` once, for the whole study"));
    }
    match offers.iter().find(|offer| offer.budget.price.is_none()) {
        Some(free) if offers.iter().any(|offer| offer.budget.price.is_some()) => {
            Err(Error::new(format!("{} has no price, and another quote has", free.name))
                .fix("give each a price, as in `vendor.toml,price=2.50`, or none"))
        }
        _ => Ok(()),
    }
}

impl Comparison {
    pub fn new(offers: Vec<Offer>) -> Result<Self> {
        check_alike(&offers)?;
        let (bar, mut entries, mut too_small) = (Bar::new(), Vec::new(), Vec::new());
        let (mut warnings, mut notes) = (Vec::new(), Vec::new());
        for Offer { name, planner, budget, doubts, notes: own_notes } in offers {
            let Some(bid) = Bid::new(&planner, &budget, &bar).map_err(|error| about(&name, error))? else {
                too_small.push(name);
                continue;
            };
            let (estimate, tight) = (&bid.estimate, words::tightness(&bid.best, &bid.estimate));
            warnings.extend(
                doubts.iter().chain(&estimate.warnings).chain(&tight).map(|text| format!("{name}: {text}")),
            );
            notes.extend(
                own_notes.into_iter().chain(estimate.notes.iter().map(|text| format!("{name}: {text}"))),
            );
            entries.push(Entry { checks: plan::acceptance(&planner)?, name, budget, bid });
        }
        if entries.is_empty() {
            let fix = "give more GPUs; `ringcast plan` says how many are needed";
            return Err(Error::new("no layout fits in memory on any of the quotes").fix(fix).key("gpus"));
        }
        entries.sort_by(|a, b| a.bid.bill.outlay().total_cmp(&b.bid.bill.outlay()));
        let bids: Vec<&Bid> = entries.iter().map(|entry| &entry.bid).collect();
        let standings = if bids.len() > 1 { plan::standings(&bids) } else { Vec::new() };
        Ok(Self { entries, standings, too_small, warnings, notes })
    }

    pub fn output(&self) -> Output {
        Output::new(view::json(self), view::document(self)).warnings(&self.warnings).notes(&self.notes)
    }
}
