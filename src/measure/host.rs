//! What the operating system says of this machine.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::source::Source;

/// The variable that makes NCCL write out the topology it sees.
pub const DUMP_VARIABLE: &str = "NCCL_TOPO_DUMP_FILE";

pub fn name() -> String {
    let kernel = fs::read_to_string("/proc/sys/kernel/hostname").ok();
    kernel.or_else(|| env::var("HOSTNAME").ok()).unwrap_or_default().trim().to_owned()
}

pub fn driver_version() -> Option<String> {
    Some(
        nvidia_smi(&["--query-gpu=driver_version", "--format=csv,noheader"])?
            .lines()
            .next()?
            .trim()
            .to_owned(),
    )
}

pub fn topology_matrix() -> Option<Source> {
    Some(Source::new("nvidia-smi topo -m", &nvidia_smi(&["topo", "-m"])?))
}

pub fn topology_dump() -> Option<Source> {
    Some(Source::new("NCCL's topology dump", &fs::read_to_string(env::var_os(DUMP_VARIABLE)?).ok()?))
}

fn nvidia_smi(arguments: &[&str]) -> Option<String> {
    let output = Command::new("nvidia-smi").args(arguments).stdin(Stdio::null()).output().ok()?;
    String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
}

/// NCCL's settings as `NAME=value`. The environment outranks the user's file, and that the system's.
pub fn nccl_settings() -> Vec<String> {
    let own_file = env::var_os("NCCL_CONF_FILE").map(PathBuf::from);
    let files =
        [Some("/etc/nccl.conf".into()), own_file.or_else(|| Some(env::home_dir()?.join(".nccl.conf")))];
    let text: String =
        files.iter().flatten().filter_map(|path| Some(fs::read_to_string(path).ok()? + "\n")).collect();
    let from_files =
        text.lines().filter_map(|line| line.split_once('=')).map(|(name, value)| (name.into(), value.into()));
    let from_environment =
        env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let settings: BTreeMap<String, String> = from_files.chain(from_environment).collect();
    let settings = settings
        .iter()
        .filter(|(name, value)| name.starts_with("NCCL_") && *name != DUMP_VARIABLE && !value.is_empty());
    // Settings are stored with spaces between them.
    settings.map(|(name, value)| format!("{name}={value}").split_whitespace().collect()).collect()
}
