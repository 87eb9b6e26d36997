//! What identifies hardware in other tools' files, and what to assume where a file is silent.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::{Family, Gpu, embedded};
use crate::units::Rate;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tables {
    infiniband_lane: BTreeMap<String, f64>,
    pci_ids: BTreeMap<String, Vec<String>>,
    families: BTreeMap<Family, FamilyEntry>,
    planned_links: Vec<PlannedLink>,
    likeliest: Likeliest,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FamilyEntry {
    architectures: Vec<String>,
    nic: Rate,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PlannedLink {
    rate: f64,
    architecture: Option<String>,
    #[serde(default)]
    amd: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Likeliest {
    gpus: Vec<String>,
}

static TABLES: LazyLock<Tables> = LazyLock::new(|| embedded(include_str!("data/identify.toml")));

/// The GPU with a PCI device id such as `0x2330`.
pub fn by_pci_id(id: &str) -> Option<&'static Gpu> {
    let id = id.trim_start_matches("0x").to_ascii_lowercase();
    TABLES.pci_ids.iter().find(|(_, ids)| ids.contains(&id)).and_then(|(name, _)| Gpu::named(name).ok())
}

/// The family of a compute capability such as `90`, or of an AMD target such as `gfx942`.
pub fn family(architecture: &str) -> Option<Family> {
    let has = |entry: &FamilyEntry| entry.architectures.iter().any(|known| known == architecture);
    TABLES.families.iter().find(|(_, entry)| has(entry)).map(|(family, _)| *family)
}

/// The GPUs to assume when none is named, likeliest first.
pub fn likeliest() -> impl Iterator<Item = &'static Gpu> {
    TABLES.likeliest.gpus.iter().filter_map(|name| Gpu::named(name).ok())
}

/// The NIC that usually comes with a family.
pub fn usual_nic(family: Family) -> Rate {
    TABLES.families[&family].nic
}

/// The rate of an InfiniBand port such as `4xNDR`.
pub fn infiniband_rate(port: &str) -> Option<Rate> {
    let (lanes, speed) = port.split_once('x')?;
    let lanes = lanes.parse::<u8>().ok().filter(|&lanes| lanes > 0)?;
    Some(Rate(f64::from(lanes) * TABLES.infiniband_lane.get(&speed.to_ascii_uppercase())? * 1e9 / 8.0))
}

/// How many GPU links a rate in NCCL's log stands for, and the architecture that plans so.
pub fn planned_links(gb_s: f64, amd: bool) -> (u32, Option<&'static str>) {
    let misfit = |link: &&PlannedLink| (gb_s - (gb_s / link.rate).round() * link.rate).abs();
    let links = TABLES.planned_links.iter().filter(|link| link.amd == amd);
    let best = links.min_by(|a, b| misfit(a).total_cmp(&misfit(b)));
    best.map_or((1, None), |link| (((gb_s / link.rate).round() as u32).max(1), link.architecture.as_deref()))
}

/// The PCIe generation that signals at this many GT/s.
pub fn pcie_generation(transfers: f64) -> Option<u32> {
    [2.5, 5.0, 8.0, 16.0, 32.0, 64.0].iter().zip(1..).find(|(rate, _)| **rate == transfers).map(|(_, n)| n)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_is_in_the_catalog_and_every_family_has_a_nic() {
        for name in TABLES.pci_ids.keys().chain(&TABLES.likeliest.gpus) {
            assert!(Gpu::named(name).is_ok(), "{name}");
        }
        assert!(TABLES.families.keys().eq(Family::ALL));
    }

    #[test]
    fn ports_and_planned_rates_are_decoded() {
        assert_eq!(infiniband_rate("2xHDR"), Some(Rate(12.5e9)));
        assert_eq!(planned_links(370.8, false), (18, Some("90")));
        assert_eq!(planned_links(240.0, false), (12, None));
    }
}
