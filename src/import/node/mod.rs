//! Descriptions of one node. Each format ends as a [`Wiring`].

pub mod amd;
mod grid;
pub mod layout;
pub mod logged;
pub mod matrix;
mod wiring;
pub mod xml;

pub use wiring::{Device, Uplink, Wiring};

/// GPUs and NICs in one node's description.
const MOST_DEVICES: usize = 256;
