//! `ringcast halo`.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, assert_near};

fn results(arguments: &str) -> Vec<Value> {
    Sandbox::new().json(&format!("halo leonardo --set nodes=128 {arguments}"))["results"]
        .as_array()
        .unwrap()
        .clone()
}

fn number(result: &Value, key: &str) -> f64 {
    result[key].as_f64().unwrap()
}

#[test]
fn strong_scaling_runs_out_and_overlap_and_gpu_aware_mpi_put_that_off() {
    let [one, few, many] = &results("--grid 1024x1024x1024 --gpus 1,8,512")[..] else {
        panic!("three counts")
    };
    assert_eq!((&many["split"], &many["block"]), (&json!([8, 8, 8]), &json!([128, 128, 128])));
    assert_eq!(many["bytes_sent_per_rank"], 6 * 128 * 128 * 8);
    assert_near(&one["scaling_efficiency"], 1.0, 1e-9);
    assert!(number(many, "scaling_efficiency") < 0.7 * number(few, "scaling_efficiency"), "{many}");
    assert!(number(few, "overlapped_step_us") < number(few, "step_us"), "{few}");
    assert!(number(many, "staged_step_us") > 1.3 * number(many, "step_us"), "{many}");
}

#[test]
fn weak_scaling_keeps_the_block() {
    for grid in ["100000000", "8192x8192", "512x512x512"] {
        let all = results(&format!("--grid {grid} --scaling weak"));
        assert_eq!(all.last().unwrap()["gpus"], 512);
        assert!(all.iter().all(|result| result["compute_us"] == all[0]["compute_us"]), "{grid}");
    }
}

#[test]
fn one_slow_gpu_holds_up_the_whole_grid() {
    let compute = |fault| number(&results(&format!("--grid 4096x4096 --gpus 16 {fault}"))[0], "compute_us");
    assert_near(&compute("--fault node2.gpu1=50%").into(), 2.0 * compute(""), 1e-9);
}

#[test]
fn a_grid_too_large_for_memory_is_priced_with_a_warning() {
    let run = Sandbox::new().ok("halo dgx-h100 --grid 4096x4096x4096 --gpus 8");
    assert!(run.stderr.contains("does not fit"), "{}", run.stderr);
}

#[test]
fn impossible_grids_are_refused() {
    let sandbox = Sandbox::new();
    for (arguments, phrases) in [
        ("--grid 0x4", ["--grid", "512x512x256"]),
        ("--grid 2x2x2x2", ["--grid", "one to three"]),
        ("--grid 9999999999x9999999999", ["--grid", "10^18"]),
        ("--grid 999999999x999999999", ["--grid", "1 PiB"]),
        ("--grid 4x4 --gpus 7", ["--gpus", "thinner"]),
        ("--grid 64x64 --gpus 9", ["--gpus", "8 GPUs"]),
        ("--grid 64x64 --split 2x2x2", ["--split", "each side"]),
        ("--grid 64x64 --split 4x4", ["--split", "8 GPUs"]),
    ] {
        sandbox.refuses(&format!("halo dgx-h100 {arguments}"), &phrases);
    }
}
