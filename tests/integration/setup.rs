//! Starter files, schemas and completions.

use crate::sandbox::Sandbox;

#[test]
fn the_starter_scenario_runs_on_the_starter_topology() {
    let sandbox = Sandbox::new();
    for preset in ["dgx-1", "rtx-4090-pair", "gb200-nvl72"] {
        sandbox.ok(&format!("init {preset} --from {preset}"));
        assert!(sandbox.ok(&format!("run {preset}/scenario.toml --out {preset}")).stdout.contains("fsdp"));
    }
}

#[test]
fn init_writes_nothing_if_one_file_is_in_the_way() {
    let sandbox = Sandbox::new();
    sandbox.write("scenario.toml", "mine").refuses("init", &["scenario.toml", "--force"]);
    assert_eq!(
        (sandbox.read("scenario.toml").as_str(), sandbox.path("cluster.toml").exists()),
        ("mine", false)
    );
}

#[test]
fn schemas_describe_fields_and_flags() {
    let sandbox = Sandbox::new();
    assert!(
        sandbox.json("schema topology")["$defs"]["NodeSpec"]["properties"]["nic_bandwidth"]["description"]
            .is_string()
    );
    assert!(
        sandbox.json("schema scenario")["$defs"]["StudyEntry"]["properties"]["seq_len"]["description"]
            .is_string()
    );
    assert!(sandbox.json("schema calibration")["properties"]["constants"].is_object());
}

#[test]
fn completions_know_the_values_of_flags() {
    assert!(Sandbox::new().ok("completions bash").stdout.contains("reduce-scatter"));
}
