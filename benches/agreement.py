#!/usr/bin/env python3
"""Checks the ideal library against SimGrid, and prints the table in docs/fabrics.md.

Usage: benches/agreement.py RINGCAST
"""

import json
import subprocess
import sys

from peers import Case

HOSTS_PER_LEAF, LEAVES = 16, 8
# By the number of spines: a full fat-tree, and two thinner ones.
TOLERANCES = {16: 0.01, 8: 0.10, 4: 0.10}
SIZES = {"1 MiB": 1 << 20, "1 GiB": 1 << 30}


def main(binary: str) -> int:
    print("| Collective | Fat-tree | Size | SimGrid (us) | ringcast (us) | Difference |\n|---|---|---|--:|--:|--:|")
    misses = 0
    for collective in ["ring", "all-to-all"]:
        for spines, tolerance in TOLERANCES.items():
            for name, size in SIZES.items():
                case = Case(collective, size, HOSTS_PER_LEAF, LEAVES, spines)
                theirs = float(subprocess.check_output(case.for_simgrid())) * 1e6
                ours = json.loads(subprocess.check_output(case.for_ringcast(binary)))["results"][0]["time_us"]
                difference = ours / theirs - 1
                verdict = "" if abs(difference) <= tolerance else f", past {tolerance:.0%}"
                misses += bool(verdict)
                tree = f"{HOSTS_PER_LEAF // spines}:1"
                print(f"| {collective} | {tree} | {name} | {theirs:.0f} | {ours:.0f} | {difference:+.1%}{verdict} |")
    return min(misses, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
