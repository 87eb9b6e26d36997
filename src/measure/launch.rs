//! This process's place in a job, from the variables that launchers set.

use crate::error::{Error, Result};

const DEFAULT_PORT: u16 = 29_617;
const MOST_PROCESSES: usize = 4096;

/// A launcher's variables for the rank, the size of the job, and the processes on this host.
/// A launcher may run inside another's allocation, so the innermost comes first.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
    // SLURM_NTASKS is set in a batch script too, where only one process runs.
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"],
];

#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub process: usize,
    pub processes: usize,
    /// Where process 0 listens, as `host:port`. A lone process needs none.
    pub address: Option<String>,
}

impl Launch {
    /// `rendezvous` is the user's `HOST[:PORT]`, and `variable` reads the environment.
    pub fn detect(rendezvous: Option<&str>, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let found =
            LAUNCHERS.iter().find_map(|names| Some((names, variable(names[0])?, variable(names[1])?)));
        let Some(([rank_name, size_name, local_name], rank, size)) = found else {
            return Ok(Self { process: 0, processes: 1, address: None });
        };
        let (process, processes) = match (rank.parse(), size.parse()) {
            (Ok(process), Ok(processes @ ..=MOST_PROCESSES)) if process < processes => (process, processes),
            _ => {
                return Err(Error::new(format!(
                    "{rank_name}={rank} and {size_name}={size} make no sense together"
                ))
                .fix(format!(
                    "unset them, or launch up to {MOST_PROCESSES} processes with srun, mpirun or torchrun"
                )));
            }
        };
        if processes == 1 {
            return Ok(Self { process, processes, address: None });
        }
        let host = (rendezvous.map(str::to_owned))
            .or_else(|| variable("MASTER_ADDR"))
            .or_else(|| (variable(local_name)? == size).then(|| "127.0.0.1".to_owned()))
            .or_else(|| {
                first_host(&variable("SLURM_STEP_NODELIST").or_else(|| variable("SLURM_JOB_NODELIST"))?)
            })
            .ok_or_else(|| {
                Error::new("the launcher does not say where its first process runs")
                    .fix("name that host, as in `--rendezvous node01`")
            })?;
        // torchrun itself listens on MASTER_PORT.
        let beside_torchrun =
            variable("MASTER_PORT").and_then(|port| port.parse::<u16>().ok()?.checked_add(1));
        let address = with_port(&host, beside_torchrun.unwrap_or(DEFAULT_PORT));
        Ok(Self { process, processes, address: Some(address) })
    }
}

fn with_port(host: &str, port: u16) -> String {
    match host.matches(':').count() {
        0 => format!("{host}:{port}"),
        2.. if !host.starts_with('[') => format!("[{host}]:{port}"),
        _ => host.to_owned(),
    }
}

fn first_host(list: &str) -> Option<String> {
    crate::topology::hostlist::expand(list).ok()?.into_iter().next()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(flag: Option<&str>, variables: &str) -> Result<(usize, usize, String)> {
        let value = |name: &str| {
            variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(String::from)
        };
        Launch::detect(flag, value)
            .map(|launch| (launch.process, launch.processes, launch.address.unwrap_or_default()))
    }

    #[test]
    fn each_launcher_is_recognised() {
        for (variables, process, processes, address) in [
            ("SLURM_PROCID=0 SLURM_NTASKS=16", 0, 1, ""),
            ("SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=gpu[08-09,12]", 3, 4, "gpu08:29617"),
            (
                "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=9 WORLD_SIZE=16 MASTER_ADDR=a MASTER_PORT=100",
                9,
                16,
                "a:101",
            ),
            (
                "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2",
                1,
                2,
                "127.0.0.1:29617",
            ),
        ] {
            assert_eq!(detect(None, variables), Ok((process, processes, address.to_owned())));
        }
    }

    #[test]
    fn mpirun_across_hosts_needs_the_flag() {
        let variables = "PMI_RANK=1 PMI_SIZE=2";
        assert!(detect(None, variables).unwrap_err().to_string().contains("--rendezvous"));
        assert_eq!(detect(Some("a:7"), variables), Ok((1, 2, "a:7".to_owned())));
        assert!(detect(Some("a"), "RANK=2 WORLD_SIZE=2").is_err());
    }
}
