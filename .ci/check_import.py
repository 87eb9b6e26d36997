#!/usr/bin/env python3
"""Checks that every real input file yields the facts that its manifest lists.

Usage: check_import.py BINARY SHARED

A node or fabric must also import, and run a collective. A matrix must come back from
`topology show` cell for cell, as read here by a separate and much simpler reader.
"""

import csv
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NODES = {"topo-matrix", "topo-p2p", "rocm-smi", "amd-smi", "nccl-xml"}
FABRICS = {"slurm-conf", "slurm-yaml", "ibnetdiscover"}
EVIDENCE = {"nccl-log", "lspci"}
# These describe the sample, and are not in it.
ABOUT_THE_SAMPLE = {
    "origin",
    "ansi",
    "trimmed",
    "excerpt",
    "non_nccl_lines_dropped",
    "gpu_model",
    "format",
    "root",
}
RENAMED = {
    "acs_reqredir_on": "acs_redirect_on",
    "cas": "adapters",
    "default": "topology",
    "nic_rows_without_header_columns": "nics_without_column",
    "nranks": "ranks",
    "switches_with_rows": "switches",
}
CELL = re.compile(r"X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC")


def ringcast(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = [sys.argv[1], *map(str, arguments), "--format", "json"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def fact(facts: dict[str, Any], key: str) -> Any:
    """What ringcast found, under the manifest's name for it."""
    numa = set(facts.get("numa_affinity", [])) - {None}
    if key in ("numa", "numa_in_rows_shown"):
        return "unknown" if not numa or any(re.fullmatch(r"\d+-\d+", node) for node in numa) else len(numa)
    if key == "gpu0_numa":
        return facts["numa_affinity"][0] or "N/A"
    if key == "gpu0_cpus":
        return facts["cpu_affinity"][0]
    if key == "env":  # NCCL reports this one as "set to", and the manifest lists those "set by environment".
        return [name for name in facts["env"] if name != "NCCL_IB_HCA"]
    if key == "nics":
        return facts["nics"] - facts["nics_without_column"]
    if key.startswith("gpu0-"):
        return facts["paths"].get(key)
    return facts.get(RENAMED.get(key, key))


def agrees(found: Any, listed: str) -> bool:
    if isinstance(found, bool):
        return found == (listed == "yes")
    if isinstance(found, (list, dict)):
        return {str(item) for item in found} == set(re.split("[|,]", listed)) - {"none"}
    return str("none" if found is None else found) == listed.replace("SOC", "SYS")


def gpu_cells(path: Path, gpus: int) -> Iterator[tuple[str, str]]:
    """Each cell above the diagonal in the GPUs' rows, named as `topology show` names it."""
    for line in path.read_text().splitlines():
        label, *words = line.replace("|", " ").split() or [""]
        cells = [word for word in words if CELL.fullmatch(word)]
        if re.fullmatch(r"GPU\d+", label) and "X" in cells:
            for column in range(cells.index("X") + 1, len(cells)):
                other = f"gpu{column}" if column < gpus else f"nic{column - gpus}"
                yield f"{label.lower()}-{other}", cells[column].replace("SOC", "SYS")


def check_topology(path: Path, kind: str, out: Path, facts: dict[str, Any]) -> Iterator[str]:
    run = ringcast("collective", out, "--op", "all-reduce", "--size", "1GiB")
    if run.returncode != 0:
        yield f"no collective runs on it: {run.stderr}"
    if kind == "topo-matrix":
        shown = json.loads(ringcast("topology", "show", out).stdout)["paths"]
        for pair, cell in gpu_cells(path, facts["gpus"]):
            if shown.get(pair) != cell:
                yield f"{pair} is {cell}, and comes back as {shown.get(pair)}"


def check_file(path: Path, kind: str, listed: dict[str, str], out: Path) -> Iterator[str]:
    run = (
        ringcast("diagnose", path) if kind in EVIDENCE else ringcast("import", path, "--out", out, "--force")
    )
    if listed.get("expect") == "reject":
        if run.returncode != 2 or "not a topology" not in run.stderr:
            yield "is not refused as the wrong kind"
        return
    if run.returncode != 0:
        yield f"is refused: {run.stderr}"
        return
    facts = next((read["facts"] for read in json.loads(run.stdout)["read"] if read["kind"] == kind), None)
    if facts is None:
        yield f"is not recognised as {kind}"
        return
    partial = listed.pop("partial", "")
    if kind == "topo-matrix" and partial and "cut off" not in run.stderr:
        yield "is cut off, and no message says so"
    for key, value in listed.items():
        if key not in ABOUT_THE_SAMPLE and not agrees(fact(facts, key), value):
            yield f"{key} is {value}, and is read as {fact(facts, key)}"
    if kind not in EVIDENCE:
        yield from check_topology(path, kind, out, facts)


def main() -> int:
    inputs = Path(sys.argv[2]) / "data" / "inputs"
    with (inputs / "manifest.csv").open() as manifest:
        rows = [
            row
            for row in csv.DictReader(manifest)
            if row["kind"] in NODES | FABRICS | EVIDENCE | {"nccl-graph-xml"}
        ]
    failed = 0
    with tempfile.TemporaryDirectory() as folder:
        for row in rows:
            listed = dict(item.split("=", 1) for item in row["facts"].split(";"))
            problems = list(
                check_file(inputs / row["file"], row["kind"], listed, Path(folder) / "imported.toml")
            )
            failed += bool(problems)
            for problem in problems:
                print(f"{row['file']}: {problem}")
    print(f"{len(rows) - failed} of {len(rows)} files yield their facts")
    return 1 if failed or not rows else 0


if __name__ == "__main__":
    sys.exit(main())
