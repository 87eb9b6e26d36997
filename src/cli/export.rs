//! The flags that save a result as a page or a picture.

use std::path::{Path, PathBuf};

use clap::Args;

use super::files;
use crate::error::{Error, Result};
use crate::names::named_enum;
use crate::report::{self, Chart, Document};

/// One image holds at most this many pictures.
const MOST_PICTURES: usize = 16;

named_enum! {
    enum Picture: "picture format" { Svg = "svg", Png = "png", Dot = "dot" | "gv" }
}

/// Flatten it into a command, and hand it to [`super::Output::export`].
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Files")]
pub struct ExportArgs {
    /// Also write the result as one HTML page that works offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Also draw the result's pictures, as .svg or .png (wiring also as .dot)
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,

    /// Replace files that exist
    #[arg(long)]
    pub force: bool,
}

impl ExportArgs {
    /// Whether pictures will be drawn, for commands whose pictures take work.
    pub fn wants_charts(&self) -> bool {
        self.html.is_some() || self.plot.is_some()
    }

    /// Refuses paths that are taken. Call it before slow work, or before writing other files.
    pub fn check(&self) -> Result<()> {
        self.plot.as_deref().map(picture_format).transpose()?;
        self.html.iter().chain(&self.plot).try_for_each(|path| files::check_free(path, self.force))
    }

    /// Writes what was asked for, or nothing if any of it is refused. Returns notes that say so.
    pub(super) fn write(&self, document: &Document, warnings: &[String]) -> Result<Vec<String>> {
        let (mut drafts, mut notes) = (Vec::new(), Vec::new());
        if let Some(path) = &self.html {
            if self.html == self.plot {
                return Err(Error::new("--plot names the same file")
                    .fix("give each its own")
                    .origin("--html"));
            }
            drafts.push((path, report::html(document, warnings, &command_line())?.into_bytes()));
        }
        if let Some(path) = &self.plot {
            let charts: Vec<&Chart> = document.charts().take(MOST_PICTURES).collect();
            if document.charts().count() > MOST_PICTURES {
                notes.push(format!("--plot draws the first {MOST_PICTURES} pictures; --html has them all"));
            }
            drafts.push((path, draw(&charts, picture_format(path)?)?));
        }
        drafts
            .iter()
            .try_for_each(|(path, bytes)| files::check_free(path, self.force || files::holds(path, bytes)))?;
        for (path, bytes) in drafts {
            files::write(path, &bytes, self.force)?;
            notes.push(format!("wrote {}", path.display()));
        }
        Ok(notes)
    }
}

fn picture_format(path: &Path) -> Result<Picture> {
    path.extension().unwrap_or_default().to_string_lossy().parse().map_err(|_| {
        Error::new(format!("cannot tell which format `{}` should have", path.display()))
            .fix("end its name with .svg, .png or .dot")
            .origin("--plot")
    })
}

fn draw(charts: &[&Chart], format: Picture) -> Result<Vec<u8>> {
    let refusal = |cause: &str, fix: &str| Error::new(cause).fix(fix).origin("--plot");
    match format {
        _ if charts.is_empty() => {
            Err(refusal("this result has no picture", "leave the flag out, or use --html"))
        }
        Picture::Svg => report::svg(charts).map(String::into_bytes),
        Picture::Png => report::png(charts),
        Picture::Dot => report::dot(charts)
            .map(String::into_bytes)
            .ok_or_else(|| refusal("this result has no wiring to write as DOT", "use .svg or .png")),
    }
}

/// This process's command.
pub fn command_line() -> String {
    let arguments = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    quoted(&std::iter::once("ringcast".to_owned()).chain(arguments).collect::<Vec<_>>())
}

/// Words that a shell reads back the same, quoted only where they must be.
pub fn quoted(words: &[String]) -> String {
    let is_plain = |word: &str| {
        word.starts_with(|c| c != '=')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_=.,/:+%".contains(c))
    };
    let quote = |word: &String| {
        if is_plain(word) { word.clone() } else { shlex::try_quote(word).unwrap_or_default().into_owned() }
    };
    words.iter().map(quote).collect::<Vec<_>>().join(" ")
}
