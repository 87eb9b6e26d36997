//! Capacity planning: which layout to run, for how long, on how many GPUs and on whose cluster.
//!
//! A [`Planner`] holds one question. Every other study varies that question and searches again, so
//! a changed cluster is always judged by its own best layout.

mod acceptance;
mod budget;
mod compare;
mod draws;
mod planner;
mod rivals;
mod scaling;
mod search;
mod sensitivity;
mod space;

#[cfg(test)]
mod tests;

pub use acceptance::{Check, acceptance};
pub use budget::{Bill, Budget, Failures, Price};
pub use compare::{Bid, Standing, standings};
pub use planner::Planner;
pub use rivals::{Fate, Rival, rivals};
pub use scaling::{Curve, Growth, LEAST_GAIN, MOST_GPUS, Point};
pub use search::{Fit, Priced, Progress, Ranking};
pub use sensitivity::{Effect, sensitivity};
