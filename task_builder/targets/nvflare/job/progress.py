"""What may leave the server of a task's ledger: the count of rounds, their metrics, and the weights.

A round may be committed while it reads. It does not open a `Ledger`, which would move files.
"""

import base64
import contextlib
import dataclasses
import hashlib
import io
import pathlib
import time
from typing import Any

import numpy as np

from ....runtime.files import locked
from ....runtime.round.graphs import EVALUATION
from ....runtime.server import layout
from ....runtime.server.errors import JobError
from ....runtime.server.ledger_file import Summary, read_summary
from ....runtime.server.rules import Rules

FORMAT_VERSION = 2  # In 1, a progress ends with its weights, and a running job tells no activity.
TOPIC = "task_builder.progress"  # Of the app command that a running job answers.
FILE = "task_builder_progress.json"  # In the workspace of a job that has ended.
_RECORD_KEYS = ("round", "phase", "metrics")  # An evaluation that was left out has no metrics.
_LOCK_TRIES, _SECONDS_BETWEEN_TRIES = 50, 0.1  # NVFlare kills an aborted job after ten seconds.


@dataclasses.dataclass(frozen=True)
class Progress:
    identity: str
    noise: dict[str, Any]  # The parameters that the task began with, as in its report.
    rounds_done: int
    records: list[dict[str, Any]]  # Each has a round, a phase and metrics.
    weights: str = dataclasses.field(default="", repr=False)  # A .npz file in base64, with their origin.
    rounds: int | None = None
    last_round_at: float | None = None
    is_finished: bool = False  # With its last evaluation.
    is_stopped: bool = False

    def arrays(self) -> dict[str, np.ndarray]:
        with np.load(io.BytesIO(base64.b64decode(self.weights))) as file:
            return dict(file)


def read_progress(server_dir: pathlib.Path, rules: Rules, *, with_weights: bool) -> Progress:
    folder = layout.task_folder(server_dir, rules)
    summary = read_summary(folder) or Summary(rules.noise)
    rounds_done, digest = summary.rounds_done, summary.checkpoint_sha256
    if not rounds_done and layout.newest_checkpoint_round(folder) and not read_summary(folder):
        raise JobError(f"{folder / layout.DATABASE} is missing")
    lines = list(layout.metric_lines(folder))
    records = [
        {key: each[key] for key in _RECORD_KEYS}
        for each in lines
        if all(key in each for key in _RECORD_KEYS) and each["round"] <= rounds_done
    ]
    weights = _weights(_checkpoint(folder, rounds_done, digest)) if with_weights and rounds_done else ""
    rounds = rules.training.rounds if rules.training else 0
    is_evaluated = any((each.get("round"), each.get("phase")) == (rounds, EVALUATION) for each in lines)
    return Progress(
        rules.identity,
        summary.noise,
        rounds_done,
        records,
        weights,
        rounds,
        summary.last_round_at,
        is_finished=rounds_done >= rounds and (is_evaluated or not rules.evaluation),
        is_stopped=summary.is_stopped,
    )


def wait_until_closed(server_dir: pathlib.Path, rules: Rules) -> None:
    """A count that is taken while a round can still be committed could understate the privacy spent."""
    folder = layout.task_folder(server_dir, rules)
    for _ in range(_LOCK_TRIES):
        try:
            with contextlib.suppress(FileNotFoundError), locked(folder / layout.LOCK):
                pass
            return
        except BlockingIOError:
            time.sleep(_SECONDS_BETWEEN_TRIES)
    raise JobError(f"the ledger in {folder} was still in use when this job ended")


def _checkpoint(folder: pathlib.Path, rounds_done: int, digest: str) -> bytes:
    """It gets its name just after its round is committed, so the hidden name is tried first."""
    named = layout.checkpoint(folder, rounds_done)
    for path in (folder / layout.PENDING, named):
        with contextlib.suppress(FileNotFoundError):
            if hashlib.sha256(data := path.read_bytes()).hexdigest() == digest:
                return data
    if (now := read_summary(folder)) and now.rounds_done > rounds_done:
        return named.read_bytes()  # A round was committed meanwhile, so this one now has only its weights.
    raise JobError(f"{named} is missing or has changed")


def _weights(checkpoint: bytes) -> str:
    from ....runtime.round.checkpoints import decode_checkpoint, public_part

    np.savez(file := io.BytesIO(), **public_part(decode_checkpoint(checkpoint)))
    return base64.b64encode(file.getvalue()).decode()
