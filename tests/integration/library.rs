//! The public API gives what the command line does.

use ringcast::{Bytes, Cluster, Op, Training};

use crate::sandbox::{Sandbox, assert_near};

#[test]
fn a_calibrated_collective_matches_the_command() {
    let sandbox = Sandbox::new();
    let cluster = Cluster::preset("superpod-h100")
        .unwrap()
        .set("nodes", "4")
        .unwrap()
        .env(&["NCCL_ALGO=Tree"])
        .unwrap();
    let cluster = cluster.calibration(&sandbox.read("calibration-v1.toml")).unwrap();
    let predicted = cluster.collective(Op::AllReduce, Bytes(1 << 20), cluster.gpus(), None).unwrap();
    let printed = sandbox.json("collective superpod-h100 --set nodes=4 --env NCCL_ALGO=Tree --size 1M --calibration calibration-v1.toml");
    assert_near(&printed["results"][0]["time_us"], predicted.time.us(), 1e-12);
    assert_near(&printed["results"][0]["time_high_us"], predicted.interval.1.us(), 1e-12);
}

#[test]
fn a_step_matches_the_command() {
    let sandbox = Sandbox::new();
    let training = Training::from_config(&sandbox.read("tiny-moe.json"))
        .unwrap()
        .set("ep", "2")
        .unwrap()
        .set("Compile", "yes")
        .unwrap();
    let predicted = Cluster::preset("dgx-h100").unwrap().step(&training).unwrap();
    let printed = sandbox.json("train dgx-h100 --model tiny-moe.json --ep 2 --compile");
    assert_near(&printed["step_ms"], predicted.time.ms(), 1e-12);
}

#[test]
fn mistakes_are_errors() {
    let error = Training::preset("llama3-8b").unwrap().set("seq_length", "8").unwrap_err();
    assert!(error.to_string().contains("did you mean `seq_len`"), "{error}");
    assert!(Cluster::preset("dgx-1").unwrap().collective(Op::Reduce, Bytes(0), 8, None).is_err());
}
