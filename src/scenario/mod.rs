//! Scenarios: files that put a command's question many times over, with some of its flags swept.
//!
//! This module reads the file and expands the sweeps. It does not know what the flags mean.

mod file;
mod grid;
mod shipped;

pub use file::{Scenario, ScenarioFile, Study};
use grid::{Choice, Grid, Sweep};
pub use grid::{Point, Setting};
pub use shipped::{SHIPPED, shipped};
