//! The files of `topologies/`, embedded so that they can be used by name.

use crate::error::Result;
use crate::names;
use crate::source::Source;

macro_rules! presets {
    ($($name:literal),+ $(,)?) => {
        &[$(($name, include_str!(concat!("../../topologies/", $name, ".toml")))),+]
    };
}

const PRESETS: &[(&str, &str)] = presets![
    "dgx-1",
    "dgx-a100",
    "dgx-h100",
    "dgx-b200",
    "superpod-a100",
    "superpod-h100",
    "superpod-b200",
    "gb200-nvl72",
    "aws-p5",
    "mi300x",
    "pcie-dual-socket",
    "rtx-4090-pair",
    "alps",
    "leonardo",
    "lumi",
    "hand-wired",
];

pub fn names() -> impl Iterator<Item = &'static str> {
    PRESETS.iter().map(|(name, _)| *name)
}

/// The text of a preset.
pub fn source(name: &str) -> Result<Source> {
    let (name, text) = PRESETS[names::find("topology", name, names())?];
    Ok(Source::new(format!("topologies/{name}.toml"), text))
}
