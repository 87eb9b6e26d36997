//! `ringcast p2p`.

use serde_json::Value;

use crate::sandbox::{Sandbox, assert_near};

fn links<'a>(json: &'a Value, library: &str) -> Vec<&'a str> {
    json["paths"][library]["links"]
        .as_array()
        .unwrap()
        .iter()
        .map(|link| link["link"].as_str().unwrap())
        .collect()
}

#[test]
fn a_staged_copy_climbs_to_the_cpus_where_a_direct_one_takes_the_switch() {
    let json = Sandbox::new().json("p2p dgx-h100 --from gpu0 --to GPU7 --size 1GiB");
    assert_eq!(links(&json, "mpi"), ["gpu0 -> nvswitch0", "nvswitch0 -> gpu7"]);
    let staged = ["gpu0 -> pcie0", "pcie0 -> cpu0", "cpu0 -> cpu1", "cpu1 -> pcie7", "pcie7 -> gpu7"];
    assert_eq!(links(&json, "mpi-staged"), staged);
    let time = |index: usize| json["results"][index]["time_us"].as_f64().unwrap();
    assert!(time(2) > 10.0 * time(0).max(time(1)), "{json}");
}

#[test]
fn an_ideal_message_takes_its_paths_latency_and_its_slowest_links_time() {
    let json = Sandbox::new().json("p2p superpod-h100 --from 3 --to node511.gpu3 --size 1GB --library ideal");
    let path = json["paths"]["ideal"]["links"].as_array().unwrap();
    let tiers: Vec<&str> = path.iter().map(|link| link["tier"].as_str().unwrap()).collect();
    assert_eq!(tiers[2..8], ["nic", "leaf-spine", "spine-core", "spine-core", "leaf-spine", "nic"]);
    let latency: f64 = path.iter().map(|link| link["latency_us"].as_f64().unwrap()).sum();
    assert_near(&json["results"][0]["time_us"], latency + 1e9 / 50e3, 1e-12);
}

#[test]
fn the_path_follows_settings_and_faults() {
    let sandbox = Sandbox::new();
    let json = sandbox.json("p2p dgx-h100 --env NCCL_P2P_DISABLE=1");
    assert_eq!([&json["paths"]["nccl"]["transport"], &json["paths"]["mpi"]["transport"]], ["shm", "nvlink"]);
    let json = sandbox.json("p2p superpod-h100 --set nodes=2 --to node1.gpu0 --fault node1.nic0");
    assert!(links(&json, "nccl").iter().all(|link| !link.contains("node1.nic0")), "{json}");
}

#[test]
fn gpus_that_do_not_exist_are_refused() {
    let sandbox = Sandbox::new();
    sandbox.refuses("p2p dgx-h100 --to gpu8", &["--to", "gpu0 to gpu7"]);
    sandbox.refuses("p2p leonardo --from node9999.gpu0", &["--from", "node3455.gpu3"]);
    sandbox.refuses("p2p dgx-h100 --from 1 --to gpu1", &["--to", "two different GPUs"]);
    sandbox.refuses("p2p dgx-h100 --size 0", &["--size", "at least 1 byte"]);
    sandbox.refuses("p2p dgx-h100 --fault gpu1", &["gpu1 is dead"]);
}
