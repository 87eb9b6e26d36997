//! The flags that `plan` and `compare` share.

use std::path::Path;

use clap::Args;

use super::words;
use crate::catalog::Constants;
use crate::cli::calibration::CalibrationArgs;
use crate::cli::cluster::{EngineArgs, TopologyArgs};
use crate::cli::train::{StepArgs, load_model};
use crate::error::{Error, Result};
use crate::plan::{Budget, Failures, Planner, Price};
use crate::topology::Topology;
use crate::units::{Count, Time};
use crate::workload::TrainOptions;

const HEADING: &str = "Budget";

/// The flags of `train` whose defaults differ in a search.
const HELP: [(&str, &str); 7] = [
    ("strategy", "How data-parallel ranks share the model's state"),
    ("shard_size", "Ranks that shard one copy of the state"),
    ("micro_batch", "Sequences in one forward and backward pass of one replica"),
    ("grad_accum", "Micro-batches in a step"),
    ("sequence_parallel", "Always on in a search: tensor-parallel ranks also divide the norms' tokens"),
    ("recompute", "Which activations backward computes again"),
    ("global_batch", "Sequences in a step, over all replicas [default: about 4M tokens]"),
];

/// Rewords the layout's flags for a command that searches whatever is not given.
pub fn as_constraints(arg: clap::Arg) -> clap::Arg {
    let arg = match HELP.iter().find(|(id, _)| arg.get_id() == id) {
        Some((_, help)) => arg.help(help),
        None => arg,
    };
    match arg.get_help_heading() {
        Some("Layout") if arg.get_id() == "gpus" => arg.help_heading(HEADING),
        Some("Layout") => arg.help_heading("Layout (searched, unless given)"),
        _ => arg,
    }
}

/// What is trained, for how long and at what price.
#[derive(Args, Clone, Debug)]
pub struct QuestionArgs {
    /// Tokens in the whole run, such as 15T
    #[arg(long, value_name = "COUNT", help_heading = HEADING)]
    tokens: Option<Count>,
    /// The price of one GPU for an hour, in any currency
    #[arg(long, value_name = "AMOUNT", help_heading = HEADING, allow_negative_numbers = true)]
    price: Option<Price>,
    /// Mean time between failures of one GPU; Llama 3's run saw about 50000h
    #[arg(long, value_name = "TIME", help_heading = HEADING, requires = "checkpoint_time")]
    mtbf: Option<Time>,
    /// How long training stands still for a checkpoint
    #[arg(long, value_name = "TIME", help_heading = HEADING, requires = "mtbf")]
    checkpoint_time: Option<Time>,
    /// Training between checkpoints [default: the best]
    #[arg(long, value_name = "TIME", help_heading = HEADING, requires = "mtbf")]
    checkpoint_interval: Option<Time>,
    /// From a failure until training resumes
    #[arg(long, value_name = "TIME", help_heading = HEADING, requires = "mtbf", default_value = "10min")]
    restart_time: Time,
    /// Prefer layouts that leave this share of a GPU's usable memory free
    #[arg(long, value_name = "SHARE", help_heading = HEADING, default_value_t = 0.05, allow_negative_numbers = true)]
    headroom: f64,
    #[command(flatten)]
    pub step: StepArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

impl QuestionArgs {
    fn budget(&self) -> Result<Budget> {
        if self.checkpoint_interval == Some(Time::ZERO) {
            let error = Error::new("nothing is trained between checkpoints").key("checkpoint_interval");
            return Err(error.fix("give a time such as 30min, or leave it out for the best"));
        }
        let failures = self.mtbf.zip(self.checkpoint_time).map(|(mtbf, checkpoint)| Failures {
            mtbf,
            checkpoint,
            restart: self.restart_time,
            interval: self.checkpoint_interval,
        });
        Ok(Budget { tokens: self.tokens, price: self.price, failures })
    }

    /// The question on one cluster. `calibrated` is what `--calibration` gives.
    pub fn offer(
        &self,
        options: &TrainOptions,
        topology: Topology,
        (constants, doubts): (Constants, Vec<String>),
    ) -> Result<Offer> {
        let (name, model) = (topology.name().to_owned(), load_model(options, Path::new(""))?);
        let planner = Planner::new(model, options, self.engine.engine(topology)?, constants, self.headroom)?;
        let note =
            format!("a step is taken to be {}; give your own with --global-batch", words::batch(&planner));
        let notes = Vec::from_iter(options.global_batch.is_none().then_some(note));
        Ok(Offer { name, planner, budget: self.budget()?, doubts, notes })
    }
}

/// A question about one cluster, ready to be searched.
#[derive(Clone, Debug)]
pub struct Offer {
    pub name: String,
    pub planner: Planner,
    pub budget: Budget,
    /// Reasons to doubt the calibration.
    pub doubts: Vec<String>,
    pub notes: Vec<String>,
}

/// A cluster, and the question about it.
#[derive(Args, Clone, Debug)]
pub struct ClusterQuestion {
    #[command(flatten)]
    pub question: QuestionArgs,
    #[command(flatten)]
    topology: TopologyArgs,
    #[command(flatten)]
    calibration: CalibrationArgs,
}

impl ClusterQuestion {
    pub fn offer(&self) -> Result<Offer> {
        let options = self.question.step.options();
        let topology = self.topology.load(options.gpus)?;
        let calibrated = self.calibration.load(&topology)?;
        self.question.offer(&options, topology, calibrated).map_err(Error::into_flag)
    }
}
