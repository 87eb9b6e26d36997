//! How far a fit trusts each kind of measurement. `trust.toml` explains each figure.

use std::sync::LazyLock;

use serde::Deserialize;

use super::series::Scatter;
use crate::catalog::embedded;

pub static TRUST: LazyLock<Trust> = LazyLock::new(|| embedded(include_str!("../catalog/data/trust.toml")));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trust {
    pub sweeps: Sweeps,
    pub steps: Steps,
    pub probes: Probes,
    pub unusual: Unusual,
}

/// Triples are indexed by band.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sweeps {
    pub within_node: [f64; 3],
    pub across_network: [f64; 3],
    pub knee: f64,
    pub correlation: f64,
    pub correlation_octaves: f64,
    pub weight: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Steps {
    pub computing: f64,
    pub exposed: f64,
    pub knee: f64,
    pub most_independent: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Probes {
    pub scatter: Scatter,
    pub correlation: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Unusual {
    pub spread: f64,
    pub odds_against: f64,
}
