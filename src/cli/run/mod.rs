//! `ringcast run`: a scenario's studies, as one report and a folder of files.
//!
//! A study is another command with some flags swept, so it takes whatever that command takes.
//! [`KINDS`] lists the commands that a study may name.

mod collective;
mod compare;
mod flags;
mod folder;
mod lines;
mod plain;
mod records;
mod results;
mod train;

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde_json::{Value, json};

use super::cluster::Engines;
use super::export::command_line;
use super::{Output, files};
use crate::error::{Error, Result};
use crate::names;
use crate::report::{self, Chart, Document, Table, cells};
use crate::scenario::{self, Scenario, Study};
use crate::source::Source;
use folder::Draft;

type Kind = fn(&Study, &Context<'_>) -> Result<Findings>;

/// Any command that writes no files can join through [`plain::study`].
const KINDS: &[(&str, Kind)] = &[
    ("collective", collective::study),
    ("train", train::study),
    ("p2p", lines::p2p),
    ("halo", lines::halo),
    ("plan", |study, context| plain::study(study, context, super::plan::run)),
    ("compare", compare::study),
    ("explain", |study, context| plain::study(study, context, super::explain::run)),
];

const EXAMPLES: &str = "\
Examples:
  ringcast run headline
  ringcast run headline --topology superpod-b200 --out b200
  ringcast run oversubscription --starter mine.toml
  ringcast run mine.toml";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A scenario file, or the name of a shipped one. Leave it out to list those
    scenario: Option<String>,

    /// The folder for the page, plots, CSV and JSON
    #[arg(long, value_name = "DIR", default_value = "output")]
    out: PathBuf,

    /// Ask the same questions of this topology
    #[arg(long, requires = "scenario")]
    topology: Option<String>,

    /// Change a topology field in every study, as in oversubscription=2
    #[arg(long, value_name = "FIELD=VALUE", requires = "scenario")]
    set: Vec<String>,

    /// Use these fitted constants in every study
    #[arg(long, value_name = "FILE", requires = "scenario")]
    calibration: Option<String>,

    /// Copy the scenario to a new file, to edit, and run nothing
    #[arg(long, value_name = "FILE", requires = "scenario", conflicts_with_all = ["out", "topology", "set", "calibration"])]
    starter: Option<PathBuf>,
}

/// What a scenario's studies share.
struct Context<'a> {
    engines: Engines,
    /// Where the files that the scenario names are looked for first.
    folder: &'a Path,
}

/// What one study found.
#[derive(Default)]
struct Findings {
    answer: Option<String>,
    /// The study's section. Its title is used if the study has none.
    document: Document,
    /// A JSON object for each point.
    records: Vec<Value>,
    notes: Vec<String>,
    warnings: Vec<String>,
}

pub fn run(args: &Args) -> Result<Output> {
    let Some(name) = &args.scenario else { return list() };
    let source = source(name)?;
    let mut scenario = Scenario::parse(&source)?;
    if let Some(path) = &args.starter {
        files::write(path, source.text.as_bytes(), false)
            .map_err(|error| error.fix("choose a new file that can be written"))?;
        let mut document = Document::default();
        document.answer(format!("Wrote {0}. Edit it, then: ringcast run {0}", path.display()));
        return Ok(Output::new(json!({"files": [path.display().to_string()]}), document));
    }
    args.apply_to(&mut scenario)?;
    let folder = Path::new(name).parent().unwrap_or(Path::new(""));
    let context = Context { engines: Engines::default(), folder };
    let findings: Vec<_> = scenario.studies.par_iter().map(|study| find(study, &context)).collect();
    let findings =
        findings.into_iter().collect::<Result<Vec<_>>>().map_err(|error| locate(error, &source))?;
    let stem = Path::new(&source.name).file_stem().map(|stem| stem.to_string_lossy()).unwrap_or_default();
    report(&scenario, findings, &stem.replace(|c: char| c.is_control(), "_"), &args.out)
}

impl Args {
    fn apply_to(&self, scenario: &mut Scenario) -> Result<()> {
        let whole = [("topology", &self.topology), ("calibration", &self.calibration)];
        whole
            .iter()
            .for_each(|(flag, value)| value.iter().for_each(|value| scenario.impose(flag, None, value)));
        for change in &self.set {
            let error = || {
                Error::new(format!("`{change}` has no value"))
                    .fix("write it as in `nodes=128`")
                    .origin("--set")
            };
            let (field, value) = change.split_once('=').ok_or_else(error)?;
            scenario.impose("set", Some(field.trim()), value);
        }
        Ok(())
    }
}

/// A scenario file, or else a shipped one.
fn source(name: &str) -> Result<Source> {
    let path = Path::new(name);
    if path.is_file() || name == "-" {
        return files::read(path);
    }
    // Outside the repository, `scenarios/NAME.toml` still means the shipped file.
    let shipped = name.strip_prefix("scenarios/").and_then(|name| name.strip_suffix(".toml")).unwrap_or(name);
    scenario::shipped(shipped)
        .or_else(|unknown| if name.contains(['/', '\\', '.']) { files::read(path) } else { Err(unknown) })
}

/// An error that blames a flag of `run` itself has no line.
fn locate(error: Error, source: &Source) -> Error {
    if error.unplaced_key().is_some_and(|key| key.starts_with("--")) { error } else { source.locate(error) }
}

fn list() -> Result<Output> {
    let (mut table, mut entries) = (Table::new(["Scenario", "Question"]), Vec::new());
    for (name, _) in scenario::SHIPPED {
        let title = Scenario::parse(&scenario::shipped(name)?)?.title;
        entries.push(json!({"name": name, "title": title}));
        table.row(cells![*name, title]);
    }
    let mut document = Document::new("Scenarios");
    document
        .table(table)
        .paragraph("Run one with `ringcast run NAME`, or copy it with `ringcast run NAME --starter FILE`.");
    Ok(Output::new(json!({"scenarios": entries}), document))
}

fn find(study: &Study, context: &Context<'_>) -> Result<Findings> {
    let kind = names::find("command", &study.command, KINDS.iter().map(|kind| kind.0));
    KINDS[kind.map_err(|error| error.key(format!("{}.command", study.place)))?].1(study, context)
}

fn report(scenario: &Scenario, findings: Vec<Findings>, name: &str, out: &Path) -> Result<Output> {
    let mut document = Document::new(scenario.title.as_deref().unwrap_or(name));
    scenario.description.iter().fold(&mut document, Document::paragraph);
    let (mut studies, mut drafts, mut charts) = (Vec::new(), Vec::new(), Vec::new());
    let (mut notes, mut warnings, mut all_records) = (Vec::new(), Vec::new(), Vec::new());
    for (number, (study, found)) in (1u32..).zip(scenario.studies.iter().zip(findings)) {
        let title = study.title.clone().unwrap_or_else(|| found.document.title().to_owned());
        if let Some(answer) = &found.answer {
            document.answer(format!("{title}: {answer}"));
        }
        let records = found.records.iter().map(|record| (number, record.clone()));
        drafts.push((format!("{name}-{number}.csv"), records::table(records.clone()).csv().into_bytes()));
        all_records.extend(records);
        charts.extend(named_charts(&found.document, &format!("{name}-{number}")));
        studies.push(json!({"title": title, "command": study.command, "answer": found.answer, "results": found.records}));
        document.append(title, found.document);
        notes.extend(found.notes);
        warnings.extend(found.warnings.into_iter().filter(|new| !warnings.contains(new)).collect::<Vec<_>>());
    }
    let mut json = json!({"title": document.title(), "studies": studies});
    drafts.push((format!("{name}.json"), format!("{json:#}\n").into_bytes()));
    let (page, pictures) =
        rayon::join(|| report::html(&document, &warnings, &command_line()), || draw(&charts));
    drafts.push((format!("{name}.html"), page?.into_bytes()));
    drafts.extend(pictures?);

    notes.extend(folder::write(out, name, &drafts)?);
    let page = out.join(format!("{name}.html"));
    notes.push(format!("wrote {}, with its plots, CSV and JSON beside it", page.display()));
    json["files"] = drafts.iter().map(|(file, _)| out.join(file).display().to_string()).collect();
    Ok(Output::new(json, document).csv(records::table(all_records)).warnings(warnings).notes(notes))
}

/// Each chart with a file name made of `prefix` and the first word of its title.
fn named_charts(document: &Document, prefix: &str) -> Vec<(String, Chart)> {
    let mut words: Vec<String> = Vec::new();
    let named = document.charts().map(|chart| {
        let word = chart
            .title
            .chars()
            .take_while(char::is_ascii_alphanumeric)
            .take(20)
            .collect::<String>()
            .to_lowercase();
        words.push(word.clone());
        match words.iter().filter(|earlier| **earlier == word).count() {
            1 => (format!("{prefix}-{word}"), chart.clone()),
            count => (format!("{prefix}-{word}-{count}"), chart.clone()),
        }
    });
    named.collect()
}

fn draw(charts: &[(String, Chart)]) -> Result<Vec<Draft>> {
    let both = |(name, chart): &(String, Chart)| {
        Ok([
            (format!("{name}.svg"), report::svg(&[chart])?.into_bytes()),
            (format!("{name}.png"), report::png(&[chart])?),
        ])
    };
    Ok(charts.par_iter().map(both).collect::<Result<Vec<_>>>()?.concat())
}
