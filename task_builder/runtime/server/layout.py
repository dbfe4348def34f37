"""The files in which a server keeps a task. Readers that must not load TensorFlow use this too."""

import contextlib
import json
import pathlib
import re
from collections.abc import Iterator
from typing import Any

from .rules import Rules

LEDGER, DATABASE = "ledger.json", "ledger.sqlite"
METRICS, PENDING, LOCK = "metrics.jsonl", ".pending", ".lock"
MASKED = "masked_round.npz"  # With secure aggregation: the round that the keyholder was last asked for.
BESIDE_THE_GRAPHS = "runtime/"  # Starts the names of a checkpoint's tensors that no graph keeps.
IDENTITY = re.compile(r"[0-9a-f]{16}")  # The name of a task's folder.


def task_folder(server_dir: pathlib.Path, rules: Rules) -> pathlib.Path:
    return server_dir / rules.name / rules.identity


def task_folders(population_folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(
        {path.parent for name in (LEDGER, DATABASE) for path in population_folder.glob(f"*/{name}")}
    )


def checkpoint(folder: pathlib.Path, rounds_done: int) -> pathlib.Path:
    return folder / f"round_{rounds_done:06d}.ckp"


def checkpoint_rounds(folder: pathlib.Path) -> list[int]:
    """In order."""
    numbers = (path.stem.removeprefix("round_") for path in folder.glob("round_*.ckp"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def newest_checkpoint_round(folder: pathlib.Path) -> int:
    return max(checkpoint_rounds(folder), default=0)


def metric_lines(folder: pathlib.Path) -> Iterator[dict[str, Any]]:
    """Each has a round and a phase, and either metrics or the error that an evaluation was left out for."""
    path = folder / METRICS
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # It is being written, or a crash cut it short.
            yield json.loads(line)
