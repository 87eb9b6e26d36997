//! What every command returns, and the one place where it is printed.

use std::io::{self, IsTerminal, Write};

use serde::Serialize;

use super::export::ExportArgs;
use crate::error::{Error, Result};
use crate::names::named_enum;
use crate::report::{Document, Table, Terminal, one_line, printable};

named_enum! {
    /// What goes to standard output.
    pub enum Format: "format" { Text = "text" | "table", Json = "json", Csv = "csv" }
}

/// A command's result in every format. The methods can be chained.
#[derive(Debug)]
pub struct Output {
    pub json: serde_json::Value,
    pub document: Document,
    csv: Option<Table>,
    raw: Option<String>,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
    export: ExportArgs,
    status: u8,
    silent: bool,
}

impl Output {
    /// # Panics
    /// If `json` has a map whose keys are not text, which is a mistake in the command.
    pub fn new(json: impl Serialize, document: Document) -> Self {
        Self {
            json: serde_json::to_value(json).expect("results are plain data"),
            document,
            csv: None,
            raw: None,
            warnings: Vec::new(),
            notes: Vec::new(),
            export: ExportArgs::default(),
            status: 0,
            silent: false,
        }
    }

    /// Prints nothing in any format, for the processes of a job that leave that to the first.
    pub fn silent() -> Self {
        Self { silent: true, ..Self::new((), Document::default()) }
    }

    /// Adds reasons to doubt the result. They go to standard error, each once.
    pub fn warnings(mut self, warnings: impl IntoIterator<Item = impl ToString>) -> Self {
        add_once(&mut self.warnings, warnings);
        self
    }

    /// Adds remarks, such as which file was written. They go to standard error, each once.
    pub fn notes(mut self, notes: impl IntoIterator<Item = impl ToString>) -> Self {
        add_once(&mut self.notes, notes);
        self
    }

    /// Gives `--format csv` this table in place of the document's first.
    pub fn csv(self, table: Table) -> Self {
        Self { csv: Some(table), ..self }
    }

    /// Gives `--format text` this text in place of the document, for another program to read.
    pub fn raw(self, text: String) -> Self {
        Self { raw: Some(text), ..self }
    }

    /// Writes the files that `--html` and `--plot` ask for.
    pub fn export(self, export: &ExportArgs) -> Self {
        Self { export: export.clone(), ..self }
    }

    /// Exits with this status in place of 0. Status 2 is kept for bad input.
    pub fn status(self, status: u8) -> Self {
        Self { status, ..self }
    }

    /// Writes the files, prints the result and returns the exit status.
    pub(super) fn deliver(self, format: Format) -> Result<u8> {
        let text = self.render(format)?;
        let written = self.export.write(&self.document, &self.warnings)?;
        print(&text)?;
        self.warnings.iter().for_each(|warning| remark("warning", warning));
        self.notes.iter().chain(&written).for_each(|note| remark("note", note));
        Ok(self.status)
    }

    fn render(&self, format: Format) -> Result<String> {
        match (format, &self.raw) {
            _ if self.silent => Ok(String::new()),
            (Format::Text, Some(raw)) => Ok(printable(raw)),
            (Format::Text, None) => Ok(terminal().render(&self.document)),
            (Format::Json, _) => Ok(format!("{:#}\n", self.json)),
            (Format::Csv, _) => match self.csv.as_ref().or_else(|| self.document.tables().next()) {
                Some(table) => Ok(printable(&table.csv())),
                None => {
                    Err(Error::new("this result has no table").fix("use text or json").origin("--format"))
                }
            },
        }
    }
}

fn add_once(messages: &mut Vec<String>, more: impl IntoIterator<Item = impl ToString>) {
    for message in more.into_iter().map(|message| message.to_string()) {
        if !messages.contains(&message) {
            messages.push(message);
        }
    }
}

/// A terminal's own width, or a fixed one so that piped output is the same everywhere.
fn terminal() -> Terminal {
    const PIPED_WIDTH: usize = 120;
    const NARROWEST: usize = 60;
    let attached = io::stdout().is_terminal();
    let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || std::env::var_os("TERM").is_some_and(|value| value == "dumb");
    let width = terminal_size::terminal_size().filter(|_| attached).map(|(width, _)| usize::from(width.0));
    Terminal { width: width.unwrap_or(PIPED_WIDTH).max(NARROWEST), styled: attached && !plain }
}

/// Wraps a warning or note on a terminal. In a log it stays one line, so that a search finds all of it.
fn remark(label: &str, text: &str) {
    match terminal_size::terminal_size_of(io::stderr()) {
        Some((width, _)) => eprint(&Terminal { width: width.0.into(), styled: false }.message(label, text)),
        None => eprint(&format!("{label}: {}", one_line(text))),
    }
}

/// A reader that has stopped reading is no failure.
fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Prints a line on standard error at once. If that fails there is nowhere left to say so.
pub fn eprint(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}
