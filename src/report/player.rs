//! A recording of an algorithm's steps, for the lesson's page to play.

use serde::Serialize;

use super::{Cell, Table};

/// The same algorithm on several numbers of ranks.
#[derive(Clone, Debug, Serialize)]
pub struct Player {
    pub runs: Vec<Recording>,
    /// The position of the run that is shown first.
    pub first: usize,
    /// Whether a terminal prints that run.
    #[serde(skip)]
    pub printed: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Recording {
    pub ranks: usize,
    /// The names of the ranks, then of any switches that take part.
    pub holders: Vec<String>,
    pub chunks: Vec<String>,
    /// The start, then each step.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Frame {
    pub caption: String,
    pub arrows: Vec<Arrow>,
    /// For each holder and chunk, after the step.
    pub holdings: Vec<Vec<Holding>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Arrow {
    pub from: usize,
    pub to: usize,
    /// The chunks that it carries.
    pub label: String,
    /// Whether the receiver adds them to its own, or replaces its own.
    pub adds: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Holding {
    /// The ranks whose data has been summed here.
    pub sources: Vec<usize>,
    /// Whether this is what the collective must leave here.
    pub done: bool,
    /// Whether it arrived in this step.
    pub fresh: bool,
}

impl Player {
    /// The first run's frames, each with its caption.
    pub(super) fn tables(&self) -> impl Iterator<Item = (String, Table)> {
        let run = &self.runs[self.first];
        let frames = run.frames.iter().enumerate().filter(|_| self.printed);
        frames.map(|(step, frame)| (format!("Step {step}, {}", frame.caption), run.table(frame)))
    }

    pub(super) fn html(&self) -> String {
        // Without `<`, no text can close the script element.
        let data = serde_json::json!(self).to_string().replace('<', "\\u003c");
        format!(
            "<div class=\"player\">{}<script class=\"player-data\" type=\"application/json\">{data}</script>\n\
             <script>\n{}</script></div>",
            include_str!("assets/player.html"),
            include_str!("assets/player.js")
        )
    }
}

impl Recording {
    fn table(&self, frame: &Frame) -> Table {
        let mut table =
            Table::new(["holder"].into_iter().chain(self.chunks.iter().map(String::as_str)).chain(["sent"]));
        for (holder, (name, holdings)) in self.holders.iter().zip(&frame.holdings).enumerate() {
            let arrows: Vec<&Arrow> = frame.arrows.iter().filter(|arrow| arrow.from == holder).collect();
            let sent = arrows.chunk_by(|a, b| a.label == b.label).map(|alike| {
                let receivers = alike.iter().map(|arrow| self.holders[arrow.to].trim_start_matches("rank "));
                format!("{} to {}", alike[0].label, receivers.collect::<Vec<_>>().join(", "))
            });
            let cells = holdings.iter().map(|holding| Cell::from(holding.text()).strong(holding.done));
            let sent = sent.collect::<Vec<_>>().join("; ");
            table.row([name.into()].into_iter().chain(cells).chain([sent.into()]));
        }
        table
    }
}

impl Holding {
    /// A sum such as `0+3`, with a longer run of ranks as `4..7`.
    fn text(&self) -> String {
        let runs = self.sources.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, _, .., last] => format!("{first}..{last}"),
            _ => run.iter().map(usize::to_string).collect::<Vec<_>>().join("+"),
        });
        if self.sources.is_empty() { ".".to_owned() } else { runs.collect::<Vec<_>>().join("+") }
    }
}
