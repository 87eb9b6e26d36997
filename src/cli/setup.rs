//! `ringcast init`, `schema` and `completions`: what gets a new user's files, editor and shell going.

use std::path::PathBuf;

use clap::CommandFactory;
use clap_complete::Shell;
use schemars::schema_for;
use serde_json::{Value, json};

use super::{Cli, Output, files, values};
use crate::calibrate::Calibration;
use crate::error::{Error, Result};
use crate::names::named_enum;
use crate::report::Document;
use crate::scenario::ScenarioFile;
use crate::source::FORMAT_VERSION;
use crate::topology::{Spec, Topology, presets};

named_enum! {
    enum Kind: "kind of file" { Topology = "topology", Scenario = "scenario", Calibration = "calibration" }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ringcast init\n  ringcast init quote-a --from gb200-nvl72")]
pub struct InitArgs {
    /// The folder to write in
    #[arg(default_value = ".")]
    folder: PathBuf,

    /// The preset to start from
    #[arg(long, value_name = "PRESET", default_value = "superpod-h100")]
    from: String,

    /// Replace files that exist
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringcast schema topology > topology.schema.json")]
pub struct SchemaArgs {
    /// The kind of TOML file
    #[arg(value_parser = values::named::<Kind>())]
    kind: Kind,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(ringcast completions bash)")]
pub struct CompletionsArgs {
    /// The shell to complete in
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn init(args: &InitArgs) -> Result<Output> {
    let preset = presets::source(&args.from).map_err(|error| error.origin("--from"))?;
    let gpus = Topology::parse(&preset)?.gpus();
    let counts: Vec<u32> =
        [gpus / 64, gpus / 8, gpus].into_iter().filter(|&count| count >= 8 || count == gpus).collect();
    let scenario = include_str!("starter.toml").replace("GPUS", &format!("{counts:?}"));
    let own_lines =
        preset.text.lines().filter(|line| !line.starts_with("name =") && !line.starts_with("description ="));
    let topology = format!("name = \"my-cluster\"\n{}\n", own_lines.collect::<Vec<_>>().join("\n"));
    let mut contents = Vec::new();
    for (name, kind, text) in [("cluster", Kind::Topology, topology), ("scenario", Kind::Scenario, scenario)]
    {
        let heading = format!("#:schema ./{kind}.schema.json\nversion = {FORMAT_VERSION}\n");
        contents.push((args.folder.join(format!("{name}.toml")), heading + &text));
        contents.push((args.folder.join(format!("{kind}.schema.json")), format!("{:#}\n", schema_of(kind))));
    }
    contents.iter().try_for_each(|(path, _)| files::check_free(path, args.force))?;
    contents.iter().try_for_each(|(path, text)| files::write(path, text.as_bytes(), args.force))?;
    let written: Vec<String> = contents.iter().map(|(path, _)| path.display().to_string()).collect();
    let mut document = Document::new("A starter topology and scenario");
    let scenario = shlex::try_quote(&written[2]).map_err(|error| Error::new(error.to_string()))?;
    document
        .answer(format!("Describe your cluster in {}, then: ringcast run {scenario}", written[0]))
        .list(&written);
    Ok(Output::new(json!({ "files": written }), document))
}

pub fn schema(args: &SchemaArgs) -> Result<Output> {
    let schema = schema_of(args.kind);
    Ok(Output::new(&schema, Document::default()).raw(format!("{schema:#}\n")))
}

pub fn completions(args: &CompletionsArgs) -> Result<Output> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "ringcast", &mut script);
    let script = String::from_utf8_lossy(&script).into_owned();
    Ok(Output::new(json!({ "shell": args.shell.to_string(), "script": script }), Document::default())
        .raw(script))
}

fn schema_of(kind: Kind) -> Value {
    match kind {
        Kind::Topology => schema_for!(Spec).into(),
        Kind::Calibration => schema_for!(Calibration).into(),
        Kind::Scenario => with_study_flags(schema_for!(ScenarioFile).into()),
    }
}

/// A study's other keys are its command's flags, so they are described by the commands' help.
fn with_study_flags(mut schema: Value) -> Value {
    let cli = Cli::command();
    let commands = ["collective", "train", "plan", "compare", "p2p", "halo"]
        .into_iter()
        .filter_map(|name| cli.find_subcommand(name));
    for flag in commands.flat_map(clap::Command::get_arguments) {
        let key = flag.get_long().unwrap_or(flag.get_id().as_str()).replace('-', "_");
        let choices: Vec<String> =
            flag.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
        let property = &mut schema["$defs"]["StudyEntry"]["properties"][key];
        if property.is_null() {
            *property =
                json!({ "description": flag.get_help().map(ToString::to_string), "examples": choices });
        }
    }
    schema
}
