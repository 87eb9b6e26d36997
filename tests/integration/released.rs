//! Files of released formats open whole, for good. The samples are in `tests/fixtures/released/`.

use crate::sandbox::{Sandbox, assert_near};

#[test]
fn stored_topologies_keep_their_meaning() {
    let sandbox = Sandbox::new();
    let stored = sandbox.json("topology show topology-v1.toml");
    assert_eq!(
        (&stored["gpus"], &stored["hops"], &stored["paths"]["gpu0-nic1"]),
        (&64.into(), &5.into(), &"PXB".into())
    );
    // Half of 64 NICs at 25 GB/s, halved again by the oversubscription.
    assert_near(&stored["bisection_gb_s"], 400.0, 1e-3);
    let wired = sandbox.json("topology show wired-v1.toml");
    assert_eq!((&wired["paths"]["gpu0-gpu1"], &wired["paths"]["gpu0-nic0"]), (&"NV4".into(), &"PHB".into()));
    assert_near(&wired["bisection_gb_s"], 10.0, 1e-9);
}

#[test]
fn a_stored_scenario_keeps_its_meaning() {
    let text = Sandbox::new().ok("run scenario-v1.toml").stdout;
    for expected in ["7.03 ms", "3.51 ms", "sharded", "split"] {
        assert!(text.contains(expected), "no `{expected}` in:\n{text}");
    }
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let sandbox = Sandbox::new();
    for (file, command) in [
        ("topology-v1.toml", "topology show"),
        ("scenario-v1.toml", "run"),
        ("calibration-v1.toml", "collective dgx-h100 --calibration"),
    ] {
        sandbox.write("newer.toml", sandbox.read(file).replace("version = 1", "version = 2"));
        sandbox.refuses(&format!("{command} newer.toml"), &["newer.toml", "format version 2"]);
    }
}
