//! A study's settings as a command's flags, and the command's complaints as lines of the file.

use std::path::Path;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command, FromArgMatches};

use crate::error::{Error, Result};
use crate::names;
use crate::scenario::{Setting, Study};

/// Flags about printing or writing, which are the scenario's business.
const NOT_IN_STUDIES: [&str; 9] =
    ["help", "html", "plot", "force", "out", "trace", "nccl-tests", "hotspots", "explain"];
/// Flags that name a file, which is looked for beside the scenario.
const PATHS: [&str; 3] = ["topology", "model", "calibration"];

pub struct Flags<'a> {
    command: Command,
    study: &'a Study,
    folder: &'a Path,
}

impl<'a> Flags<'a> {
    pub fn of<A: clap::Args>(study: &'a Study, folder: &'a Path) -> Self {
        let mut command = A::augment_args(Command::new("ringcast").no_binary_name(true));
        command.build();
        Self { command, study, folder }
    }

    fn arguments(&self) -> impl Iterator<Item = &Arg> {
        self.command.get_arguments().filter(|arg| !NOT_IN_STUDIES.contains(&name(arg)))
    }

    fn argument(&self, flag: &str) -> Option<&Arg> {
        let named = |arg: &&Arg| {
            arg.get_all_aliases()
                .into_iter()
                .flatten()
                .chain([name(arg)])
                .any(|known| names::same(known, flag))
        };
        self.arguments().find(named)
    }

    /// The command line for these settings, without `ringcast` and the command.
    pub fn words(&self, settings: &[&Setting]) -> Result<Vec<String>> {
        let (mut positional, mut flags) = (Vec::new(), Vec::new());
        for setting in settings {
            let blame = |error: Error| error.key(&setting.place);
            let Some(argument) = self.argument(&setting.flag) else {
                if !setting.place.starts_with("study.") {
                    // What is set for every study applies to those that can take it.
                    continue;
                }
                let known: Vec<String> = self.arguments().map(|arg| name(arg).replace('-', "_")).collect();
                return Err(blame(names::unknown(
                    "key",
                    &setting.flag,
                    &known.iter().map(String::as_str).collect::<Vec<_>>(),
                )));
            };
            let text = self.text(setting);
            match argument.get_long() {
                _ if text.contains('\0') || (argument.is_positional() && text.starts_with('-')) => {
                    return Err(blame(
                        Error::new("this is not a name")
                            .fix("write a file that starts with `-` as `./-name`"),
                    ));
                }
                _ if argument.get_value_delimiter().is_some_and(|comma| text.contains(comma)) => {
                    return Err(blame(
                        Error::new("a value cannot hold a comma")
                            .fix("write several values as a list, in [ ]"),
                    ));
                }
                None => positional.push((argument.get_index(), text)),
                Some(long) if argument.get_action().takes_values() => flags.push(format!("--{long}={text}")),
                Some(long) => flags.extend(switch(&text).map_err(blame)?.then(|| format!("--{long}"))),
            }
        }
        positional.sort();
        Ok(positional.into_iter().map(|(_, text)| text).chain(flags).collect())
    }

    fn text(&self, setting: &Setting) -> String {
        let beside = self.folder.join(&setting.value);
        let is_beside =
            PATHS.contains(&setting.flag.as_str()) && !setting.place.starts_with("--") && beside.exists();
        if is_beside { beside.display().to_string() } else { setting.text() }
    }

    pub fn parse<A: FromArgMatches>(&self, settings: &[&Setting], words: &[String]) -> Result<A> {
        let parsed = self
            .command
            .clone()
            .try_get_matches_from(words)
            .and_then(|matches| A::from_arg_matches(&matches));
        parsed.map_err(|error| {
            let shown = |kind| error.get(kind).map(ContextValue::to_string).unwrap_or_default();
            let named = shown(ContextKind::InvalidArg);
            let flag = named
                .split(' ')
                .next()
                .unwrap_or_default()
                .trim_matches(['-', '<', '>', '[', ']', ','])
                .to_lowercase();
            let key = flag.replace('-', "_");
            let own = std::error::Error::source(&error).and_then(|source| source.downcast_ref::<Error>());
            let reworded = match (own, error.kind()) {
                (Some(own), _) => own.clone(),
                (_, ErrorKind::MissingRequiredArgument) => {
                    Error::new(format!("`{key}` is missing")).fix(format!("add a line `{key} = ...`"))
                }
                (_, ErrorKind::InvalidValue) if error.get(ContextKind::ValidValue).is_some() => {
                    names::unknown(
                        &key,
                        &shown(ContextKind::InvalidValue),
                        &shown(ContextKind::ValidValue).split(", ").collect::<Vec<_>>(),
                    )
                }
                _ => Error::new(
                    error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "),
                )
                .fix(format!("see `ringcast {} --help`", self.study.command)),
            };
            reworded.key(self.place_of(&flag, settings))
        })
    }

    /// Turns a command's complaint about a flag into one about the scenario's key. A complaint about
    /// a line of another file stays as it is.
    pub fn relocate(&self, error: Error, settings: &[&Setting]) -> Error {
        let read = |origin: &str| {
            settings.iter().find(|setting| self.text(setting) == origin).map(|setting| setting.place.clone())
        };
        let place = match error.origin_without_line() {
            Some(origin) if origin.starts_with("--") => {
                Some(self.place_of(origin.trim_start_matches('-'), settings))
            }
            Some(origin) => read(origin),
            None if error.is_placed() => None,
            None if error.brief().starts_with("unknown topology") => {
                Some(self.place_of("topology", settings))
            }
            None => Some(self.study.place.clone()),
        };
        match place {
            Some(place) => error.moved_to(place),
            None => error,
        }
    }

    /// `flag` is as errors name it: `seq-len`, or `set fabric.nodes`.
    fn place_of(&self, flag: &str, settings: &[&Setting]) -> String {
        let wanted = flag.strip_prefix("set ").unwrap_or(flag);
        let by_name = settings.iter().find(|setting| names::same(setting.name(), wanted));
        let setting = by_name.or_else(|| settings.iter().find(|setting| names::same(&setting.flag, wanted)));
        setting.map_or(&self.study.place, |setting| &setting.place).clone()
    }
}

fn name(argument: &Arg) -> &str {
    argument.get_long().unwrap_or(argument.get_id().as_str())
}

fn switch(text: &str) -> Result<bool> {
    names::find("value for a switch", text, ["true", "false", "yes", "no"]).map(|position| position % 2 == 0)
}
