//! A calibration as it is stored: the hardware it describes, and what was learnt of each constant.

use std::collections::BTreeMap;
use std::fmt::Write;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Fit;
use super::findings::Finding;
use crate::catalog::{Board, ConstantId, Constants, Technology};
use crate::error::{Error, Result};
use crate::source::{FORMAT_VERSION, Source};
use crate::topology::Topology;
use crate::units::{Rate, significant};

const PREAMBLE: &str = "\
# Written by `ringcast calibrate`. Pass it to any command with --calibration.
# It holds for this hardware at any size. Constants that are not listed keep the catalog's values.
";

/// Constants fitted to one cluster's measurements.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    /// The file format's version. Absent means 1.
    version: Option<u32>,
    /// The files that were fitted.
    #[serde(default)]
    measurements: Vec<String>,
    /// What was measured.
    hardware: Hardware,
    /// The fitted constants, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    constants: BTreeMap<String, Fitted>,
    /// The correlation between the errors of two constants' logarithms, from -1 to 1. Absent means 0.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    correlations: BTreeMap<String, BTreeMap<String, f64>>,
}

/// The hardware that took part in the measurements.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
struct Hardware {
    /// The GPU model.
    gpu: String,
    /// GPUs installed in a node.
    gpus_per_node: u32,
    /// How they are wired to each other.
    interconnect: Board,
    /// The most nodes in one measurement.
    nodes: u32,
    /// The network. Absent if no measurement crossed one.
    technology: Option<Technology>,
    /// The rate of one network port. Absent if no measurement crossed a network.
    nic_bandwidth: Option<Rate>,
}

/// One constant's value and uncertainty.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
struct Fitted {
    /// The likeliest value.
    value: f64,
    /// The unit of `value`, which must be the catalog's.
    unit: String,
    /// The standard deviation of the value's natural logarithm.
    spread: f64,
}

impl Hardware {
    fn of(topology: &Topology, nodes: u32) -> Self {
        let fabric = topology.fabric().filter(|_| nodes > 1);
        Self {
            gpu: topology.gpu().name.clone(),
            gpus_per_node: topology.gpus_per_node(),
            interconnect: topology.node().board,
            nodes,
            technology: fabric.map(|fabric| fabric.technology),
            nic_bandwidth: fabric.and(topology.node().nic_bandwidth),
        }
    }

    /// How `other` differs in what was measured, as in `GPU h200, not h100-sxm`.
    fn differences(&self, other: &Self) -> Vec<String> {
        let parts = |hardware: &Self| {
            [
                ("GPU", Some(hardware.gpu.to_lowercase())),
                ("GPUs a node", Some(hardware.gpus_per_node.to_string())),
                ("interconnect", Some(hardware.interconnect.to_string())),
                ("network", hardware.technology.map(|technology| technology.to_string())),
                ("NICs", hardware.nic_bandwidth.map(Rate::in_bits)),
            ]
        };
        let differing =
            parts(self).into_iter().zip(parts(other)).filter_map(|((what, measured), (_, asked))| {
                measured
                    .zip(asked)
                    .filter(|(a, b)| a != b)
                    .map(|(measured, asked)| format!("{what}: {measured}, not {asked}"))
            });
        differing.collect()
    }
}

impl Calibration {
    /// Records a fit to measurements that spanned at most `nodes` nodes of `topology`.
    pub fn new(fit: &Fit, topology: &Topology, nodes: u32, measurements: Vec<String>) -> Self {
        let spread = |id| fit.constants.covariance(id, id).sqrt();
        let name = |id: ConstantId| id.definition().name.clone();
        let constant = |&id: &ConstantId| {
            let value = rounded(fit.constants.in_own_unit(id));
            (name(id), Fitted { value, unit: id.definition().unit.clone(), spread: rounded(spread(id)) })
        };
        let mut correlations: BTreeMap<String, BTreeMap<String, f64>> = BTreeMap::new();
        for (index, &a) in fit.fitted.iter().enumerate() {
            for &b in &fit.fitted[index + 1..] {
                let correlation =
                    (fit.constants.covariance(a, b) / spread(a) / spread(b) * 1e3).round() / 1e3;
                if correlation.abs() >= 0.005 {
                    correlations.entry(name(a)).or_default().insert(name(b), correlation);
                }
            }
        }
        let (version, hardware) = (Some(FORMAT_VERSION as u32), Hardware::of(topology, nodes));
        Self {
            version,
            measurements,
            hardware,
            constants: fit.fitted.iter().map(constant).collect(),
            correlations,
        }
    }

    /// Reads and checks a calibration file.
    pub fn parse(source: &Source) -> Result<Self> {
        let calibration: Self = source.toml()?;
        let place = |(name, error): (&String, Error)| {
            let start = source.text.find(name.as_str()).unwrap_or(0);
            source.at(start..start + name.len(), error)
        };
        calibration.faults().next().map(place).map_or(Ok(()), Err)?;
        Ok(calibration)
    }

    /// Impossible entries, each with the name of its constant.
    fn faults(&self) -> impl Iterator<Item = (&String, Error)> {
        let values = self
            .constants
            .iter()
            .filter_map(|(name, fitted)| Some((name, fitted.fault(ConstantId::named(name)?)?)));
        let out_of_range =
            |(_, row): &(_, &BTreeMap<String, f64>)| row.values().any(|r| !(-1.0..=1.0).contains(r));
        let error = || {
            Error::new("a correlation of this constant is not between -1 and 1")
                .fix("run `ringcast calibrate` again")
        };
        values.chain(self.correlations.iter().filter(out_of_range).map(move |(name, _)| (name, error())))
    }

    /// The catalog's constants, with those that were fitted replaced.
    pub fn constants(&self) -> Constants {
        let mut constants = Constants::catalog().clone();
        let known = |name: &String| ConstantId::named(name).zip(self.constants.get(name));
        for (id, fitted) in self.constants.keys().filter_map(known) {
            constants.set(id, fitted.value);
            constants.set_covariance(id, id, fitted.spread.powi(2));
        }
        for (first, row) in &self.correlations {
            for (second, correlation) in row.iter().filter(|(second, _)| *second != first) {
                if let Some(((a, x), (b, y))) = known(first).zip(known(second)) {
                    constants.set_covariance(a, b, correlation * x.spread * y.spread);
                }
            }
        }
        constants
    }

    /// Reasons to doubt this calibration on `topology`.
    pub fn warnings(&self, topology: &Topology) -> Vec<String> {
        let mut warnings = Vec::new();
        let differences = self.hardware.differences(&Hardware::of(topology, topology.nodes()));
        if !differences.is_empty() {
            warnings.push(format!(
                "the calibration was made on different hardware ({}), so it may mislead; calibrate on this hardware, or leave it out",
                differences.join("; ")
            ));
        }
        let unknown: Vec<&str> = self
            .constants
            .keys()
            .map(String::as_str)
            .filter(|name| ConstantId::named(name).is_none())
            .collect();
        if !unknown.is_empty() {
            warnings.push(format!(
                "the calibration has constants that this ringcast does not use ({}); run `ringcast calibrate` again",
                unknown.join(", ")
            ));
        }
        warnings
    }

    /// The file's text, with each constant explained in a comment.
    pub fn to_toml(&self) -> String {
        let head = Self { constants: BTreeMap::new(), correlations: BTreeMap::new(), ..self.clone() };
        let mut text = format!("{PREAMBLE}\n{}", render(&head));
        let constants = self.constants();
        for (id, fitted) in
            self.constants.iter().filter_map(|(name, fitted)| Some((ConstantId::named(name)?, fitted)))
        {
            let Finding { name, meaning, basis, low, high, typical, .. } = Finding::of(id, &constants);
            let [low, high, typical] = [low, high, typical].map(significant);
            let _ = write!(
                text,
                "\n# {meaning}\n# {basis}: 90% between {low} and {high}; typically {typical}\n[constants.\"{name}\"]\n{}",
                render(fitted)
            );
        }
        if !self.correlations.is_empty() {
            text += "\n# How the constants' errors move together, which keeps predicted intervals right.\n";
            text += &render(&BTreeMap::from([("correlations", &self.correlations)]));
        }
        text
    }
}

impl Fitted {
    fn fault(&self, id: ConstantId) -> Option<Error> {
        let definition = id.definition();
        let (least, most) = (definition.prior / 1e6, definition.max.unwrap_or(definition.prior * 1e6));
        if self.unit != definition.unit {
            Some(
                Error::new(format!("this constant is not in `{}`", self.unit))
                    .fix(format!("give it in `{}`", definition.unit)),
            )
        } else if !(least..=most).contains(&self.value) {
            Some(
                Error::new("this constant's value is not possible")
                    .fix(format!("give one above 0 and up to {}", significant(most))),
            )
        } else if !(0.0..=5.0).contains(&self.spread) {
            Some(
                Error::new("this constant's spread is not possible")
                    .fix("give one from 0 to 5; 0.1 means about 10%"),
            )
        } else {
            None
        }
    }
}

fn render(value: &impl Serialize) -> String {
    toml::to_string(value).expect("a calibration is plain data")
}

/// Four significant digits, which is more than any measurement here supports.
pub(super) fn rounded(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}
