//! `ringcast diagnose`.

use serde_json::Value;

use crate::sandbox::{Sandbox, assert_near};

const ONE_NODE: &str = "diagnose --gpu h100-sxm --gpus 8";
const TWO_NODES: &str = "diagnose topo.txt --gpu h100-sxm --nic-bandwidth 400Gb/s --nodes 2 --size 4G";

fn ids<'a>(answer: &'a Value, list: &str) -> Vec<&'a str> {
    answer[list].as_array().unwrap().iter().map(|item| item["id"].as_str().unwrap()).collect()
}

fn log(records: &[&str]) -> String {
    records.iter().map(|record| format!("gpu01:7:8 [0] NCCL INFO {record}\n")).collect()
}

#[test]
fn a_figure_is_judged_at_its_own_size() {
    let sandbox = Sandbox::new();
    // NCCL's maintainers give about 480 GB/s for large messages on this node.
    for (figure, verdict) in
        [("475GB/s --size 8G", "healthy"), ("33GB/s --size 8G", "faulty"), ("33GB/s --size 512K", "healthy")]
    {
        assert_eq!(sandbox.json(&format!("{ONE_NODE} --busbw {figure}"))["verdict"], verdict, "{figure}");
    }
    let answer = sandbox.json(&format!("{ONE_NODE} --busbw 45GB/s --size 8G"));
    assert_near(&answer["expected_busbw_gb_s"], 480.0, 0.1);
    assert_near(&answer["share_of_line_rate"], 0.1, 1e-9);
}

#[test]
fn too_little_to_go_on_is_unknown_with_what_to_collect() {
    let answer = Sandbox::new().json("diagnose --busbw 33GB/s");
    assert_eq!((&answer["verdict"], &answer["expected_busbw_gb_s"]), (&"unknown".into(), &Value::Null));
    assert!(answer["collect"].to_string().contains("nvidia-smi topo -m"));
}

#[test]
fn the_cause_that_a_file_shows_comes_first_with_its_line() {
    let sandbox = Sandbox::new();
    sandbox.write("socket.log", log(&["NET/IB : No device found.", "Using network Socket"]));
    sandbox.write("nics.log", log(&["NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_4:1/IB [RO]; OOB eth0"]));
    sandbox.write("p2p.log", log(&["NCCL_P2P_DISABLE set by environment to 1"]));
    sandbox
        .write("narrow.txt", "LnkCap: Speed 32GT/s, Width x16\nLnkSta: Speed 32GT/s, Width x4 (downgraded)");
    sandbox.write("cores.log", log(&["Setting affinity for GPU 0 to 00000001"]));
    for (file, cause, place) in [
        ("nccl.log", "gdr-off", "nccl.log:8"),
        ("lspci.txt", "acs", "lspci.txt:7"),
        ("cmdline.txt", "iommu", "cmdline.txt:1"),
        ("socket.log", "socket-fallback", "socket.log:2"),
        ("nics.log", "nic-unused", "nics.log:1"),
        ("p2p.log", "p2p-disabled-by-env", "p2p.log:1"),
        ("narrow.txt", "pcie-downgraded", "narrow.txt:2"),
        ("cores.log", "cpu-affinity", "cores.log:1"),
    ] {
        let answer = sandbox.json(&format!("{TWO_NODES} {file} --busbw 100GB/s"));
        let first = &answer["causes"][0];
        assert_eq!((&answer["verdict"], &first["id"]), (&"faulty".into(), &cause.into()));
        assert!(first["evidence"].as_str().unwrap().contains(place), "{first}");
        assert!(cause == "cpu-affinity" || first["gain"].as_f64().unwrap() > 1.2, "{first}");
    }
}

#[test]
fn two_nics_of_eight_are_simulated_at_their_own_rate() {
    let flags = "--op all-gather --busbw 95GB/s --env NCCL_IB_HCA=mlx5_0,mlx5_4";
    let cause = &Sandbox::new().json(&format!("{TWO_NODES} {flags}"))["causes"][0];
    assert_near(&cause["busbw_with_fault_gb_s"], 2.0 * 50.0, 0.12);
}

#[test]
fn faults_in_the_wiring_are_found_from_its_description() {
    let sandbox = Sandbox::new();
    sandbox.write("edited.xml", sandbox.read("topo.xml").replacen("count=\"12\"", "count=\"2\"", 1));
    for (arguments, cause) in [
        ("topo-far-nic.txt --nodes 2 --busbw 3GB/s", "cross-socket"),
        ("topo-pcie.txt p2p.txt --gpu l40s --gpus 2 --busbw 3GB/s", "no-p2p"),
        ("topo-pcie.txt --gpu h100-sxm --busbw 15GB/s", "nvlink-down"),
        ("edited.xml --gpus 2 --busbw 38GB/s", "bad-topo-file"),
    ] {
        let answer = sandbox.json(&format!("diagnose {arguments} --size 1G"));
        assert_eq!(answer["causes"][0]["id"], cause, "{arguments}");
        assert_ne!(answer["verdict"], "healthy", "{arguments}");
    }
}

#[test]
fn evidence_rules_causes_out() {
    let sandbox = Sandbox::new();
    let bare = sandbox.json(&format!("{TWO_NODES} --busbw 200GB/s"));
    sandbox.write(
        "off.txt",
        sandbox.read("lspci.txt").replace("Redir+", "Redir-") + "intel_iommu=on iommu=pt\n",
    );
    sandbox.write("gdr.log", sandbox.read("nccl.log").replace("NET/IB/0", "NET/IB/0/GDRDMA"));
    let informed = sandbox.json(&format!("{TWO_NODES} off.txt gdr.log --busbw 200GB/s"));
    for cause in ["acs", "iommu", "gdr-off", "socket-fallback", "pcie-downgraded"] {
        assert!(
            ids(&bare, "causes").contains(&cause) && !ids(&informed, "causes").contains(&cause),
            "{cause}"
        );
    }
    assert!(bare["ambiguity"]["rerun_with"].as_str().unwrap().starts_with("NCCL_"), "{}", bare["ambiguity"]);
    for alarm in ["srcvalid-without-redirect", "idle-link", "harmless-log-line"] {
        assert!(ids(&informed, "false_alarms").contains(&alarm), "{alarm}");
    }
}

#[test]
fn misread_figures_are_not_called_faulty() {
    let sandbox = Sandbox::new();
    for (arguments, alarm) in [
        (format!("{ONE_NODE} --busbw 265GB/s --size 8G"), "algbw-vs-busbw"),
        (format!("{ONE_NODE} --busbw 110GB/s"), "avg-line"),
        (format!("{ONE_NODE} --busbw 475GB/s --size 8G"), "bidirectional-spec"),
        (format!("{ONE_NODE} --busbw 250GB/s --size 16M"), "sweep-too-small"),
        (format!("{TWO_NODES} --busbw 470GB/s"), "above-wire-rate"),
    ] {
        let answer = sandbox.json(&arguments);
        assert!(
            answer["verdict"] != "faulty" && ids(&answer, "false_alarms").contains(&alarm),
            "{arguments}: {answer}"
        );
    }
    assert_eq!(sandbox.json(&format!("{ONE_NODE} --algbw 272GB/s --size 8G"))["verdict"], "healthy");
}

#[test]
fn an_assumed_nic_rate_softens_the_verdict_also_through_a_file() {
    let sandbox = Sandbox::new();
    sandbox.ok("import topo.txt --gpu h100-sxm --nodes 4 --out made.toml");
    for hardware in ["topo.txt --gpu h100-sxm", "--topology made.toml"] {
        let command = format!("diagnose {hardware} --nodes 4 --size 4G --busbw 95GB/s");
        assert_eq!(sandbox.json(&command)["verdict"], "suspect");
        assert_eq!(sandbox.json(&format!("{command} --nic-bandwidth 400Gb/s"))["verdict"], "faulty");
        assert_eq!(sandbox.json(&format!("{command} --nic-bandwidth 100Gb/s"))["verdict"], "healthy");
    }
}

#[test]
fn a_run_after_the_fix_is_compared_and_sets_the_exit_status() {
    let sandbox = Sandbox::new();
    let before = "diagnose slow-run.txt topo.txt nccl.log --nic-bandwidth 400Gb/s";
    let after = &sandbox.json(&format!("{before} --after fixed-run.txt"))["after"];
    assert_eq!((&after["verdict"], &after["resolved"][0]), (&"healthy".into(), &"gdr-off".into()));
    assert_near(&after["gain"], 465.0 / 150.0, 0.01);
    assert_eq!(sandbox.run(before).status, Some(0));
    assert_eq!(sandbox.run(&format!("{before} --fail-on faulty")).status, Some(1));
    assert_eq!(sandbox.run(&format!("{before} --fail-on suspect --after fixed-run.txt")).status, Some(0));
    assert_eq!(sandbox.run("diagnose --busbw 1GB/s --fail-on faulty").status, Some(1));
}

#[test]
fn tuning_advice_follows_the_hardware() {
    let sandbox = Sandbox::new();
    let advice = |topology| {
        sandbox.json(&format!("diagnose --topology {topology} --nodes 2 --busbw 9GB/s"))["tuning"].to_string()
    };
    assert!(
        advice("lumi").contains("NCCL_NCHANNELS_PER_PEER=32")
            && advice("alps").contains("NCCL_NET_GDR_LEVEL=3")
    );
    assert_eq!(advice("superpod-h100"), "[]");
}

#[test]
fn impossible_questions_are_refused() {
    let sandbox = Sandbox::new();
    for (flags, phrase) in [
        ("--busbw 0GB/s", "--busbw"),
        ("--busbw 9GB/s --size 0", "--size"),
        ("--busbw 9GB/s --gpus 1", "one GPU"),
        ("--busbw 9GB/s --env NCCL_ALGO", "--env"),
        ("--busbw 9GB/s --topology dgx-h100 --gpus-per-node 9", "--gpus-per-node"),
        ("slow-run.txt --after topo.txt", "no nccl-tests run"),
    ] {
        sandbox.refuses(&format!("diagnose {flags}"), &[phrase]);
    }
}

#[test]
fn an_impossible_figure_is_not_called_healthy() {
    for figure in ["--busbw 5000GB/s --size 1G", "--busbw 300GB/s --size 8"] {
        assert_eq!(
            Sandbox::new().json(&format!("diagnose --topology dgx-h100 {figure}"))["verdict"],
            "unknown"
        );
    }
}

#[test]
fn a_starved_proxy_thread_halves_a_rate_that_the_nics_set() {
    let answer = Sandbox::new()
        .json("diagnose --topology superpod-a100 --nodes 4 --op all-gather --busbw 90GB/s --size 8G");
    let cause =
        answer["causes"].as_array().unwrap().iter().find(|cause| cause["id"] == "cpu-affinity").unwrap();
    crate::sandbox::assert_near(&cause["gain"], 2.0, 0.1);
}
