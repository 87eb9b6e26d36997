//! Results as plain data, and their rendering as terminal text, CSV, pictures and HTML.

mod chart;
mod document;
mod dot;
mod draw;
mod html;
mod player;
mod table;
mod text;

pub use chart::{Axis, Bars, Chart, Diagram, Lines, Map, Part, Plot, Scale, Series, Timeline, Wire};
pub use document::Document;
pub use dot::dot;
pub use draw::{png, svg};
pub use html::html;
pub use player::{Arrow, Frame, Holding, Player, Recording};
pub(crate) use table::cells;
pub use table::{Cell, Table};
pub use text::{Terminal, one_line, printable};
