//! GPU datasheets, and GPUs that users define by their difference from a known one.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::embedded;
use crate::error::{Error, Result};
use crate::names::{self, named_enum};
use crate::units::{Bytes, Rate};

named_enum! {
    /// A GPU architecture. Most constants belong to one.
    pub enum Family: "GPU family" {
        Volta = "volta", Turing = "turing", Ampere = "ampere", Ada = "ada", Hopper = "hopper",
        Blackwell = "blackwell", Cdna2 = "cdna2", Cdna3 = "cdna3", Cdna4 = "cdna4",
    }
}

named_enum! {
    /// How the GPUs of a node are wired to each other.
    pub enum Board: "interconnect" {
        NvSwitch = "nvswitch", Mesh = "mesh", CubeMesh = "cube-mesh", BridgedPairs = "bridged-pairs",
        InfinityFabric = "infinity-fabric", Pcie = "pcie",
    }
}

impl Family {
    pub fn is_amd(self) -> bool {
        self >= Self::Cdna2
    }

    /// Families to borrow a constant from, nearest first.
    fn relatives(self) -> &'static [&'static str] {
        match self {
            Self::Volta => &["ampere"],
            Self::Turing => &["volta", "ampere"],
            Self::Ampere => &[],
            Self::Ada | Self::Hopper => &["ampere"],
            Self::Blackwell => &["hopper"],
            Self::Cdna2 | Self::Cdna4 => &["cdna3", "amd"],
            Self::Cdna3 => &["cdna4", "amd"],
        }
    }
}

/// A GPU's datasheet. Rates are per direction, and TFLOP/s are dense.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Gpu {
    #[serde(skip)]
    pub name: String,
    /// For a user's own GPU, the catalog GPU it is based on.
    #[serde(skip)]
    pub like: Option<String>,
    pub family: Family,
    pub memory: Bytes,
    pub memory_bandwidth: Rate,
    /// Without tensor cores.
    pub fp32_tflops: f64,
    pub tf32_tflops: Option<f64>,
    /// bf16, or fp16 where there is no bf16.
    pub bf16_tflops: f64,
    pub fp8_tflops: Option<f64>,
    /// Streaming multiprocessors or compute units.
    pub sms: u32,
    pub pcie_generation: u32,
    /// The board this GPU usually sits on.
    pub board: Board,
    /// NVLinks or Infinity Fabric links.
    #[serde(default)]
    pub links: u32,
    /// The rate of one of `links`.
    pub link_rate: Option<Rate>,
    /// A coherent link to the CPU that takes the place of PCIe.
    pub host_link: Option<Rate>,
    /// GeForce drivers allow neither peer-to-peer over PCIe nor GPUDirect RDMA.
    #[serde(default)]
    pub geforce: bool,
    /// The GPU that a buyer would weigh against this one.
    pub next: Option<String>,
    /// Parts of the names that drivers report for it.
    pub reported_as: Vec<String>,
}

/// A GPU of the user's own: a known one, with the fields that differ.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct GpuSpec {
    /// The catalog GPU that gives every other field, and the constants.
    pub like: String,
    /// Device memory.
    pub memory: Option<Bytes>,
    /// Device memory bandwidth.
    pub memory_bandwidth: Option<Rate>,
    /// TFLOP/s without tensor cores.
    pub fp32_tflops: Option<f64>,
    /// Dense bf16 TFLOP/s.
    pub bf16_tflops: Option<f64>,
    /// Dense fp8 TFLOP/s.
    pub fp8_tflops: Option<f64>,
    /// NVLinks or Infinity Fabric links.
    pub links: Option<u32>,
    /// The rate of one link, one way.
    pub link_rate: Option<Rate>,
}

static GPUS: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
    let sheets: BTreeMap<String, Gpu> = embedded(include_str!("data/gpus.toml"));
    sheets.into_iter().map(|(name, gpu)| Gpu { name, ..gpu }).collect()
});

impl Gpu {
    pub fn all() -> &'static [Self] {
        &GPUS
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        Ok(&GPUS[names::find("GPU", name, GPUS.iter().map(|gpu| gpu.name.as_str()))?])
    }

    /// The GPU behind a driver's name for it, such as `NVIDIA H100 80GB HBM3`.
    pub fn reported_as(text: &str) -> Option<&'static Self> {
        let text = text.to_lowercase().replace(['-', '_'], " ");
        let words: Vec<&str> = text.split(|c: char| !c.is_alphanumeric()).collect();
        let matches = GPUS.iter().flat_map(|gpu| gpu.reported_as.iter().map(move |name| (gpu, name)));
        let matches = matches.filter(|(_, name)| name.split(' ').all(|word| words.contains(&word)));
        matches.max_by_key(|(_, name)| name.len()).map(|(gpu, _)| gpu)
    }

    /// The kinds under which to look up this GPU's constants, nearest first.
    pub fn kinds(&self) -> Vec<&str> {
        let own = [self.like.as_deref().unwrap_or(&self.name), self.family.name()];
        own.into_iter().chain(self.family.relatives().iter().copied()).collect()
    }
}

impl GpuSpec {
    pub fn resolve(&self, name: &str) -> Result<Gpu> {
        let base = Gpu::named(&self.like).map_err(|error| error.key("gpu.like"))?;
        let tflops = [("fp32", self.fp32_tflops), ("bf16", self.bf16_tflops), ("fp8", self.fp8_tflops)];
        if let Some((format, _)) = tflops.iter().find(|(_, t)| t.is_some_and(|t| !(0.01..=1e7).contains(&t)))
        {
            return Err(Error::new("this is not a possible speed")
                .fix("give dense TFLOP/s, from 0.01 to 10 million")
                .key(format!("gpu.{format}_tflops")));
        }
        if self.links.is_some_and(|links| links > 1024) || self.memory == Some(Bytes(0)) {
            return Err(Error::new("a GPU has some memory and at most 1024 links")
                .fix("correct the figure")
                .key("gpu"));
        }
        let bf16_tflops = self.bf16_tflops.unwrap_or(base.bf16_tflops);
        let scaled = |tflops: f64| tflops * bf16_tflops / base.bf16_tflops;
        Ok(Gpu {
            name: name.to_owned(),
            like: Some(base.name.clone()),
            memory: self.memory.unwrap_or(base.memory),
            memory_bandwidth: self.memory_bandwidth.unwrap_or(base.memory_bandwidth),
            fp32_tflops: self.fp32_tflops.unwrap_or(base.fp32_tflops),
            tf32_tflops: base.tf32_tflops.map(scaled),
            bf16_tflops,
            fp8_tflops: self.fp8_tflops.or(base.fp8_tflops.map(scaled)),
            links: self.links.unwrap_or(base.links),
            link_rate: self.link_rate.or(base.link_rate),
            next: None,
            ..base.clone()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn driver_names_find_their_gpu() {
        for (reported, name) in [
            ("NVIDIA H100 80GB HBM3", "h100-sxm"),
            ("NVIDIA H100 PCIe", "h100-pcie"),
            ("NVIDIA A100-SXM4-40GB", "a100-sxm-40gb"),
            ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
            ("NVIDIA A100-PCIE-40GB", "a100-pcie-40gb"),
            ("NVIDIA GH200 120GB", "gh200"),
            ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ] {
            assert_eq!(Gpu::reported_as(reported).map(|gpu| gpu.name.as_str()), Some(name));
        }
        assert_eq!(Gpu::reported_as("NVIDIA RTX A4000"), None);
    }

    #[test]
    fn every_successor_is_in_the_catalog() {
        for next in Gpu::all().iter().filter_map(|gpu| gpu.next.as_ref()) {
            assert!(Gpu::named(next).is_ok(), "{next}");
        }
    }
}
