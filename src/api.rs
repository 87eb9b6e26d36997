//! The public face of the library. Everything here is kept compatible, so it stays small.

use std::sync::Arc;

use crate::calibrate::Calibration;
use crate::catalog::Constants;
use crate::collective::{Algorithm, Op};
use crate::cost::{Engine, Env, Library, Settings};
use crate::error::{Error, Result};
use crate::source::{Source, explain_toml, with_text};
use crate::topology::Topology;
use crate::units::{Bytes, Rate, Time};
use crate::workload::{Model, Step, TrainOptions};

/// A topology, the software on it, and the constants to predict with.
///
/// It remembers what it has routed, so further sizes and steps are cheap, and it can be shared
/// between threads.
#[derive(Debug)]
pub struct Cluster {
    engine: Engine,
    calibration: Option<Calibration>,
    constants: Constants,
}

/// A model and the options of its training step.
#[derive(Clone, Debug)]
pub struct Training {
    model: Arc<Model>,
    options: TrainOptions,
}

/// What one call of a collective is expected to take.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CollectivePrediction {
    /// The algorithm that runs.
    pub algorithm: Algorithm,
    /// The median time.
    pub time: Time,
    /// The low and high ends of a 90% interval for what a real run would measure.
    pub interval: (Time, Time),
    /// Size over time.
    pub algbw: Rate,
    /// Bus bandwidth, as nccl-tests reports it.
    pub busbw: Rate,
    /// What takes the most time, in words.
    pub bottleneck: String,
    /// Settings that were ignored, and how near this case is to measured ones.
    pub notes: Vec<String>,
}

/// What one training step is expected to take.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepPrediction {
    /// The median time.
    pub time: Time,
    /// The low and high ends of a 90% interval for what a real run would measure.
    pub interval: (Time, Time),
    /// The step's time if communication were free.
    pub compute: Time,
    /// Over all GPUs.
    pub tokens_per_s: f64,
    /// The most that one GPU holds at once.
    pub peak_memory: Bytes,
    /// Whether that fits the GPU.
    pub fits: bool,
    /// Assumptions, and reasons to doubt the result.
    pub notes: Vec<String>,
}

impl Cluster {
    /// A built-in topology, such as `dgx-h100` or `superpod-h100`, running NCCL.
    ///
    /// # Errors
    /// If there is no such preset.
    pub fn preset(name: &str) -> Result<Self> {
        Topology::preset(name).map(Self::of)
    }

    /// The cluster that the text of a topology file describes, running NCCL.
    ///
    /// # Errors
    /// If the text is not a valid topology. The error points at the line.
    pub fn from_toml(text: &str) -> Result<Self> {
        Topology::parse(&Source::new("topology", text)).map(Self::of)
    }

    fn of(topology: Topology) -> Self {
        let engine = Engine::new(Arc::new(topology), Settings::default());
        Self { engine, calibration: None, constants: Constants::catalog().clone() }
    }

    /// Changes a field of the topology, as in `set("fabric.oversubscription", "2:1")`.
    ///
    /// # Errors
    /// If there is no such field, or the topology is not valid with this value.
    pub fn set(self, field: &str, value: &str) -> Result<Self> {
        let mut spec = self.engine.topology().spec().clone();
        spec.set(field, value)?;
        Ok(Self { engine: Engine::new(Arc::new(spec.build()?), self.engine.settings().clone()), ..self })
    }

    /// Changes the software that moves the data.
    #[must_use]
    pub fn library(self, library: Library) -> Self {
        let settings = Settings { library, ..self.engine.settings().clone() };
        self.with(settings)
    }

    /// Replaces NCCL's variables with these, as in `env(&["NCCL_ALGO=Ring"])`.
    ///
    /// # Errors
    /// If a value is not one that NCCL takes.
    pub fn env(self, variables: &[&str]) -> Result<Self> {
        let settings = Settings { env: Env::parse(variables)?, ..self.engine.settings().clone() };
        Ok(self.with(settings))
    }

    fn with(self, settings: Settings) -> Self {
        Self { engine: Engine::new(Arc::clone(self.engine.topology()), settings), ..self }
    }

    /// Predicts with the text of a file that `ringcast calibrate` wrote.
    ///
    /// # Errors
    /// If the text is not a valid calibration.
    pub fn calibration(self, text: &str) -> Result<Self> {
        let calibration = Calibration::parse(&Source::new("calibration", text))?;
        Ok(Self { constants: calibration.constants(), calibration: Some(calibration), ..self })
    }

    /// How many GPUs it has.
    pub fn gpus(&self) -> u32 {
        self.engine.topology().gpus()
    }

    /// Predicts a collective on the first `gpus` GPUs. With no `algorithm`, the library chooses.
    ///
    /// # Errors
    /// If the cluster has too few GPUs, lacks what the algorithm needs or has a fault that cuts
    /// a rank off, or if `size` is not from 1 byte to 1 PiB.
    pub fn collective(
        &self,
        op: Op,
        size: Bytes,
        gpus: u32,
        algorithm: Option<Algorithm>,
    ) -> Result<CollectivePrediction> {
        if !(Bytes(1)..=Bytes::MAX).contains(&size) {
            return Err(Error::new(format!("{size} is not a possible message"))
                .fix("give 1 byte to 1 PiB")
                .key("size"));
        }
        let routed = self.engine.route(op, self.engine.topology().job(gpus)?, algorithm)?;
        let estimate = routed.estimate(size, &self.constants);
        Ok(CollectivePrediction {
            algorithm: estimate.algorithm,
            time: estimate.time,
            interval: (estimate.interval.low, estimate.interval.high),
            algbw: estimate.algbw,
            busbw: estimate.busbw,
            bottleneck: estimate.bottleneck,
            notes: [self.calibration_warnings(), routed.notes(), routed.checked()].concat(),
        })
    }

    /// Predicts a training step. One that does not fit in memory is still priced.
    ///
    /// # Errors
    /// If the options contradict each other, the model or the cluster.
    pub fn step(&self, training: &Training) -> Result<StepPrediction> {
        let estimate = Step::new(&training.model, &training.options, &self.engine)?.estimate(&self.constants);
        Ok(StepPrediction {
            time: estimate.time,
            interval: (estimate.interval.low, estimate.interval.high),
            compute: estimate.compute,
            tokens_per_s: estimate.tokens_per_s(),
            peak_memory: estimate.memory.peak(),
            fits: estimate.fits(),
            notes: [self.calibration_warnings(), estimate.warnings, estimate.notes].concat(),
        })
    }

    fn calibration_warnings(&self) -> Vec<String> {
        self.calibration.iter().flat_map(|calibration| calibration.warnings(self.engine.topology())).collect()
    }
}

impl Training {
    /// A built-in model, such as `llama3-8b`, with `ringcast train`'s default options.
    ///
    /// # Errors
    /// If there is no such model.
    pub fn preset(name: &str) -> Result<Self> {
        Model::preset(name).map(Self::of)
    }

    /// The model that the text of a Hugging Face `config.json` describes.
    ///
    /// # Errors
    /// If the text is not a config, or its architecture is unknown.
    pub fn from_config(text: &str) -> Result<Self> {
        Model::from_config(&Source::new("config.json", text)).map(Self::of)
    }

    fn of(model: Model) -> Self {
        Self { model: Arc::new(model), options: TrainOptions::default() }
    }

    /// Sets one of `ringcast train`'s options, as in `set("strategy", "fsdp")` or `set("seq_len", "8192")`.
    ///
    /// # Errors
    /// If there is no such option, or it cannot take this value.
    pub fn set(self, option: &str, value: &str) -> Result<Self> {
        let option = option.trim().to_lowercase().replace('-', "_");
        if ["model", "parameters", "compute_time"].contains(&option.as_str()) {
            return Err(Error::new("the model is already chosen").fix("make another `Training`").key(option));
        }
        let mut table =
            toml::Table::try_from(&self.options).map_err(|error| Error::new(error.to_string()))?;
        let changed = with_text(value, |value| {
            table.insert(option.clone(), value);
            table.clone().try_into()
        });
        Ok(Self { options: changed.map_err(|error| explain_toml(error.message()).key(option))?, ..self })
    }
}
