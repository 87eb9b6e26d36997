//! Descriptions of the network between nodes. Each format ends as a [`Network`].

pub mod ibnetdiscover;
mod network;
pub mod slurm;
pub mod slurm_yaml;

pub use network::{Host, Network};
