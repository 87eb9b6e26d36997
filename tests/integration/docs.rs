//! Every command in the README and `docs/` runs.
//!
//! Each page gets its own folder, holding the fixtures, `scenarios/` and `topologies/`. In page order:
//! - a `toml` block that starts with a comment such as `# mine.toml` is saved under that name;
//! - in `sh` and `console` blocks, each `ringcast` line goes to `sh`, and must succeed, or be refused
//!   if the output shown under it starts with `error:`;
//! - after a line `<!-- exact -->`, the next block's output must really be printed, apart from `...`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rayon::prelude::*;

use crate::sandbox::{Sandbox, repository};

struct Block<'a> {
    language: &'a str,
    exact: bool,
    lines: Vec<&'a str>,
}

#[derive(Debug, PartialEq)]
struct Example {
    command: String,
    shown: Vec<String>,
}

fn blocks(page: &str) -> Vec<Block<'_>> {
    let (mut blocks, mut exact) = (Vec::new(), false);
    let mut lines = page.lines();
    while let Some(line) = lines.next() {
        exact |= line == "<!-- exact -->";
        if let Some(language) = line.trim().strip_prefix("```") {
            let lines = lines.by_ref().take_while(|line| line.trim() != "```").collect();
            blocks.push(Block { language, exact: std::mem::take(&mut exact), lines });
        }
    }
    blocks
}

fn examples(block: &Block<'_>) -> Vec<Example> {
    let prompted = block.lines.iter().any(|line| line.trim_start().starts_with("$ "));
    let mut examples: Vec<Example> = Vec::new();
    for line in block.lines.join("\n").replace("\\\n", " ").lines().map(str::trim) {
        if let Some(command) = if prompted { line.strip_prefix("$ ") } else { Some(line) } {
            let command = command.replace("cargo run --release --", "ringcast");
            examples.push(Example { command, shown: Vec::new() });
        } else if let Some(example) = examples.last_mut() {
            example.shown.push(line.to_owned());
        }
    }
    examples.retain(|example| {
        example.command.starts_with("ringcast ") || example.command.contains("| ringcast ")
    });
    examples
}

/// Runs the example, and says what is wrong with it.
fn fault(example: &Example, exact: bool, sandbox: &Sandbox) -> Option<String> {
    let script = format!("ringcast() {{ \"$RINGCAST\" \"$@\"; }}\n{}", example.command);
    let mut shell = Command::new("sh");
    shell.args(["-c", &script]).env("RINGCAST", env!("CARGO_BIN_EXE_ringcast")).current_dir(sandbox.path(""));
    let output = shell.output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let refused = stderr.lines().any(|line| line.starts_with("error:"));
    let as_shown = match example.shown.first() {
        Some(line) if line.starts_with("error:") => refused,
        _ => output.status.success() && !refused,
    };
    if !as_shown {
        return Some(format!("{}\n{stderr}", output.status));
    }
    let printed = |line: &str| stdout.lines().chain(stderr.lines()).any(|printed| printed.trim() == line);
    let missing =
        example.shown.iter().find(|line| exact && !["", "..."].contains(&line.as_str()) && !printed(line));
    missing.map(|line| format!("does not print `{line}`, but:\n{stdout}{stderr}"))
}

fn files_in(folder: &str) -> impl Iterator<Item = PathBuf> {
    let paths =
        fs::read_dir(repository().join(folder)).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_file())
}

/// The outcome of each command on a page.
fn follow(page: &Path) -> Vec<Result<(), String>> {
    let sandbox = Sandbox::new();
    for path in files_in("scenarios").chain(files_in("topologies")) {
        sandbox.write(path.strip_prefix(repository()).unwrap().to_str().unwrap(), fs::read(&path).unwrap());
    }
    let mut outcomes = Vec::new();
    for block in blocks(&fs::read_to_string(page).unwrap()) {
        let file = block.lines.first().and_then(|line| line.strip_prefix("# "));
        match (block.language, file) {
            ("toml", Some(name)) if name.ends_with(".toml") && !name.contains([' ', '/']) => {
                sandbox.write(name, block.lines.join("\n"));
            }
            ("sh" | "console", _) => outcomes.extend(examples(&block).iter().map(|example| {
                let place = |fault| Err(format!("{}: {}\n{fault}", page.display(), example.command));
                fault(example, block.exact, &sandbox).map_or(Ok(()), place)
            })),
            _ => {}
        }
    }
    outcomes
}

#[test]
fn every_documented_command_runs() {
    let pages = files_in("").chain(files_in("docs")).filter(|path| path.extension() == Some("md".as_ref()));
    let outcomes: Vec<_> = pages.collect::<Vec<_>>().par_iter().flat_map(|page| follow(page)).collect();
    assert!(!outcomes.is_empty(), "no command was found in the docs");
    let faults: Vec<String> = outcomes.into_iter().filter_map(Result::err).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

#[test]
fn a_wrong_command_or_a_wrong_transcript_is_caught() {
    let page = "<!-- exact -->\n```console\n$ cargo run --release -- \\\n  --version\nringcast 0.0.0\n\
                $ ringcast --verison\n$ ls\n$ ringcast --version\n```\n";
    let block = &blocks(page)[0];
    let caught: Vec<bool> = examples(block)
        .iter()
        .map(|example| fault(example, block.exact, &Sandbox::new()).is_some())
        .collect();
    assert_eq!(caught, [true, true, false]);
}
