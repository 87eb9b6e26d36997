//! What goes with a verdict: advice, what to collect, assumptions and warnings.

use super::case::Case;
use super::knowledge::{Knowledge, Tuning};
use super::verdict::Point;
use crate::import::Sign;

/// Settings that helped on hardware like this, and are not set yet.
pub fn tuning(case: &Case<'_>) -> Vec<&'static Tuning> {
    let is_set =
        |tuning: &Tuning| tuning.setting.split_once('=').is_some_and(|(name, _)| case.env.contains_key(name));
    let has_slingshot = case.dossier.sign(Sign::Slingshot).is_some();
    let is_stated = has_slingshot || (case.knows_hardware() && !case.machine.assumes("fabric.technology"));
    Knowledge::get()
        .tuning
        .iter()
        .filter(|tuning| is_stated && tuning.suits(case.topology()) && !is_set(tuning))
        .collect()
}

/// The commands whose output the files lack.
pub fn to_collect(case: &Case<'_>) -> Vec<&'static str> {
    let dossier = case.dossier;
    let has_cmdline =
        dossier.hosts.iter().any(|host| host.kernel_command_line.is_some() || host.iommu.is_some());
    let wanted = [
        (dossier.runs.is_empty(), "all_reduce_perf -b 8 -e 8G -f 2 -g 8 > run.txt"),
        (case.machine.assumes("node.gpu"), "nvidia-smi -L > gpus.txt"),
        (dossier.matrices.is_empty() && dossier.described.is_empty(), "nvidia-smi topo -m > topo.txt"),
        (
            !case.has_whole_log(),
            "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,GRAPH,NET all_reduce_perf -b 1G -e 1G -g 8 > nccl.log",
        ),
        (case.uses_network() && case.machine.assumes("node.nic_bandwidth"), "ibstat > ports.txt"),
        (case.uses_pcie() && dossier.lspci.is_empty(), "sudo lspci -vvv > lspci.txt"),
        (case.uses_pcie() && !has_cmdline, "cat /proc/cmdline > cmdline.txt"),
    ];
    wanted.into_iter().filter(|(is_lacking, _)| *is_lacking).map(|(_, command)| command).collect()
}

/// Those of the machine's assumptions that bear on this job.
pub fn assumptions(case: &Case<'_>) -> Vec<String> {
    let bears = |key: &str| match key {
        "node.pcie_generation" => case.uses_pcie(),
        "node.gpus" => case.test.job.gpus_per_node == case.topology().gpus_per_node(),
        _ => case.uses_network() || !(key.starts_with("fabric") || key.starts_with("node.nic")),
    };
    let assumed =
        case.machine.assumed.iter().filter(|assumption| case.knows_hardware() && bears(assumption.key));
    assumed
        .map(|assumption| assumption.text.clone())
        .chain(case.notes.iter().filter(|_| case.knows_hardware()).cloned())
        .collect()
}

/// Reasons to doubt the files or the prediction.
pub fn warnings(case: &Case<'_>, point: &Point) -> Vec<String> {
    const FAR_ABOVE: f64 = 1.25;
    let is_far_above =
        case.knows_hardware() && point.measured_busbw_gb_s > Some(FAR_ABOVE * point.expected_high_gb_s);
    let above = is_far_above.then(|| {
        "the run is much faster than this hardware should be, so the description understates it".to_owned()
    });
    let of_nccl = case
        .dossier
        .logs
        .iter()
        .flat_map(|log| &log.warnings)
        .take(3)
        .map(|quote| format!("NCCL warns at {quote}"));
    case.machine.warnings.iter().cloned().chain(above).chain(of_nccl).collect()
}
