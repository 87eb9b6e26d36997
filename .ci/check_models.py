#!/usr/bin/env python3
"""Checks `ringcast train`'s parameter counts against every config's true count.

usage: check_models.py BINARY SHARED_FOLDER
"""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

TOLERANCE = 0.005


def counted(binary: str, model: str) -> int | None:
    """The parameter count, or None if ringcast refuses the model."""
    command = [binary, "train", "dgx-h100", "--model", model, "--gpus", "1", "--seq-len", "128", "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return int(json.loads(done.stdout)["parameters"]) if done.returncode == 0 else None


def main() -> int:
    binary, folder = sys.argv[1], Path(sys.argv[2]) / "data/models"
    with (folder / "manifest.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    errors: dict[str, float] = {}
    for row in rows:
        text_model = re.search(r"text model alone (\d+)", row["how_known"])
        true = int(text_model[1] if text_model else row["parameters"])
        errors[row["model"]] = abs((counted(binary, str(folder / f"{row['model']}.json")) or 0) / true - 1)
        if (preset := counted(binary, row["model"])) is not None:
            errors[f"the preset {row['model']}"] = abs(preset / true - 1)
    wrong = {name: error for name, error in errors.items() if error > TOLERANCE}
    for name, error in wrong.items():
        print(f"{name}: off by {error:.2%}")
    print(f"models: {len(rows)} configs and {len(errors) - len(rows)} presets, worst error {max(errors.values()):.4%}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
