//! `measure`, as far as it goes with no GPU.

use crate::sandbox::Sandbox;

#[test]
fn with_no_gpu_it_says_so_and_points_to_nccl_tests() {
    let sandbox = Sandbox::new();
    for command in ["measure", "forecast"] {
        let output = sandbox.command(command).env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2), "{said}");
        assert!(said.contains("NVIDIA driver") && said.contains("nccl-tests"), "{said}");
    }
    assert!(!sandbox.path("measurements.csv").exists() && !sandbox.path("output").exists());
}

#[test]
fn bad_flags_and_taken_paths_are_refused_before_anything_is_measured() {
    let sandbox = Sandbox::new();
    sandbox.refuses("measure --out two-nodes.csv", &["two-nodes.csv", "--force"]);
    sandbox.refuses("measure --out two-nodes.csv/inside.csv", &["cannot write"]);
    sandbox.refuses("measure -b 1G -e 1M", &["past its end"]);
    sandbox.refuses("measure --timeout 0", &["--timeout"]);
    sandbox.refuses("forecast --fabric nrd", &["--fabric", "ndr"]);
}
