//! What holds for every command.

use crate::sandbox::Sandbox;

#[test]
fn an_unknown_format_is_bad_input() {
    Sandbox::new().refuses("--format jsno", &["did you mean `json`"]);
}

#[test]
fn a_closed_pipe_is_not_a_failure() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let sandbox = Sandbox::new();
    let output = sandbox.command("topology list").stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr.len()), (Some(0), 0));
}

#[test]
fn csv_is_the_main_table_in_full() {
    let csv = Sandbox::new().ok("collective dgx-h100 --size 1M,2M --format CSV").stdout;
    let sizes: Vec<&str> = csv.lines().filter_map(|line| line.split(',').next()).collect();
    assert_eq!(sizes, ["size_bytes", "1048576", "2097152"]);
}

#[test]
fn one_file_in_the_way_stops_both_until_forced() {
    let sandbox = Sandbox::new();
    let command = "topology show dgx-1 --html page.html --plot node.svg";
    sandbox.write("node.svg", "mine").refuses(command, &["node.svg", "--force"]);
    assert_eq!((sandbox.read("node.svg").as_str(), sandbox.path("page.html").exists()), ("mine", false));
    sandbox.ok(&format!("{command} --force"));
    assert!(sandbox.read("node.svg").starts_with("<svg"));
    assert!(sandbox.read("page.html").contains(&format!("ringcast {command} --force")));
}

#[test]
fn a_plot_takes_its_format_from_its_name() {
    let sandbox = Sandbox::new();
    sandbox.ok("topology show dgx-1 --plot node.DOT");
    // A DGX-1's cube mesh joins 16 pairs of GPUs.
    assert_eq!(sandbox.read("node.DOT").matches("tooltip=\"nvlink").count(), 16);
    sandbox.refuses("topology show dgx-1 --plot node.jpg", &["--plot", ".png"]);
    sandbox.refuses("explain amdahl --plot curve.dot", &["no wiring"]);
    sandbox.refuses("explain worksheet --plot sheet.png", &["no picture"]);
}
