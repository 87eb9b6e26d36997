"""Installs the peers under target/benches, and puts the same question to SimGrid and to ringcast."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = HERE.parent / "target" / "benches"
BYTES_PER_S = 50e9
LATENCY_US = 1


def install_debian(package: str, is_present: bool) -> None:
    if not is_present and subprocess.run(["apt-get", "install", "-y", package], stdout=sys.stderr, check=False).returncode:
        sys.exit(f"install Debian's {package}, then run this again")


def gnu_time() -> str:
    install_debian("time", Path("/usr/bin/time").exists())
    return "/usr/bin/time"


def simgrid() -> str:
    """The compiled SimGrid program."""
    source, program = HERE / "simgrid_peer.cpp", WORK / "simgrid_peer"
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        install_debian("libsimgrid-dev", Path("/usr/include/simgrid/s4u.hpp").exists())
        install_debian("g++", shutil.which("g++") is not None)
        WORK.mkdir(parents=True, exist_ok=True)
        subprocess.run(["g++", "-O2", "-std=c++17", source, "-o", program, "-lsimgrid"], check=True)
    return str(program)


def llm_analysis() -> str:
    """A Python that has llm-analysis. Transformers is left out, since it only fetches configs."""
    python, done = WORK / "venv" / "bin" / "python", WORK / "venv" / "installed"
    if not done.exists():
        subprocess.run([sys.executable, "-m", "venv", WORK / "venv"], check=True)
        packages = ["llm-analysis==0.2.2", "fire", "termcolor"]
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", *packages], stdout=sys.stderr, check=True)
        done.touch()
    return str(python)


@dataclass(frozen=True)
class Case:
    """A collective on a two-tier fat-tree with a cable from each leaf to each spine, routed d-mod-k."""

    collective: str  # ring or all-to-all
    size: int
    hosts_per_leaf: int
    leaves: int
    spines: int

    def for_simgrid(self) -> list[str]:
        shape = [self.size, self.hosts_per_leaf, self.leaves, self.spines, BYTES_PER_S, LATENCY_US / 1e6]
        model = ["network/model:CM02", "network/crosstraffic:0", "network/TCP-gamma:0", "contexts/stack-size:128"]
        quiet = "--log=root.thres:error"
        return [simgrid(), quiet, *(f"--cfg={one}" for one in model), self.collective, *map(str, shape)]

    def for_ringcast(self, binary: str) -> list[str]:
        op, algorithm = ("all-reduce", "ring") if self.collective == "ring" else ("all-to-all", "pairwise")
        fields = {
            "nodes": self.hosts_per_leaf * self.leaves,
            "nodes_per_leaf": self.hosts_per_leaf,
            "radix": self.leaves,
            "oversubscription": f"{self.hosts_per_leaf}:{self.spines}",
            "nic_bandwidth": f"{BYTES_PER_S:.0f}B/s",
            "nic_latency": f"{LATENCY_US}us",
            "fabric.link_latency": f"{LATENCY_US}us",
        }
        changes = [f"--set={field}={value}" for field, value in fields.items()]
        question = f"--op {op} --algorithm {algorithm} --size {self.size} --library ideal --format json"
        return [binary, "collective", str(HERE / "hosts.toml"), *changes, *question.split()]
