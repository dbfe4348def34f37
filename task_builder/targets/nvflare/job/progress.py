"""What may leave the server of a task's ledger: the count of rounds, their metrics, and the weights.

A round may be committed while it reads. It does not open a `Ledger`, which would move files.
"""

import base64
import contextlib
import dataclasses
import hashlib
import io
import json
import pathlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ....runtime import graphs
from ....runtime.files import locked
from ....runtime.server.errors import JobError
from ....runtime.server.rules import Rules

FORMAT_VERSION = 1
TOPIC = "task_builder.progress"  # Of the app command that a running job answers.
FILE = "task_builder_progress.json"  # In the workspace of a job that has ended.
_LOCK_TRIES, _SECONDS_BETWEEN_TRIES = 50, 0.1  # NVFlare kills an aborted job after ten seconds.


@dataclasses.dataclass(frozen=True)
class Progress:
    identity: str
    noise: dict[str, Any]  # The parameters that the task began with, as in its report.
    rounds_done: int
    records: list[dict[str, Any]]  # Each has a round, a phase and metrics.
    weights: str = dataclasses.field(default="", repr=False)  # A .npz file in base64.

    def arrays(self) -> dict[str, np.ndarray]:
        with np.load(io.BytesIO(base64.b64decode(self.weights))) as file:
            return dict(file)


def read_progress(server_dir: pathlib.Path, rules: Rules, *, with_weights: bool) -> Progress:
    folder = server_dir / rules.name / rules.identity
    path, rounds_done, digest, noise = folder / "ledger.json", 0, "", rules.noise
    if path.exists() or any(folder.glob("round_*.ckp")):
        try:
            ledger = json.loads(path.read_bytes())
            rounds_done, digest, noise = (
                int(ledger["rounds_done"]),
                ledger["checkpoint_sha256"],
                ledger["noise"],
            )
        except (FileNotFoundError, ValueError, KeyError, TypeError) as cause:
            raise JobError(f"{path} is missing or damaged") from cause
    records = [each for each in _records(folder / "metrics.jsonl") if each["round"] <= rounds_done]
    weights = _weights(_checkpoint(folder, rounds_done, digest)) if with_weights and rounds_done else ""
    return Progress(rules.identity, noise, rounds_done, records, weights)


def wait_until_closed(server_dir: pathlib.Path, rules: Rules) -> None:
    """A count that is taken while a round can still be committed could understate the privacy spent."""
    folder = server_dir / rules.name / rules.identity
    for _ in range(_LOCK_TRIES):
        try:
            with contextlib.suppress(FileNotFoundError), locked(folder / ".lock"):
                pass
            return
        except BlockingIOError:
            time.sleep(_SECONDS_BETWEEN_TRIES)
    raise JobError(f"the ledger in {folder} was still in use when this job ended")


def _records(path: pathlib.Path) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        # A crash can cut a line short, and an evaluation that was left out has no metrics.
        with contextlib.suppress(ValueError, KeyError):
            record = json.loads(line)
            yield {key: record[key] for key in ("round", "phase", "metrics")}


def _checkpoint(folder: pathlib.Path, rounds_done: int, digest: str) -> bytes:
    """It gets its name just after its round is committed, so the hidden name is tried first."""
    named = folder / f"round_{rounds_done:06d}.ckp"
    for path in (folder / ".pending", named):
        with contextlib.suppress(FileNotFoundError):
            if hashlib.sha256(data := path.read_bytes()).hexdigest() == digest:
                return data
    raise JobError(f"{named} is missing or has changed")


def _weights(checkpoint: bytes) -> str:
    """The rest of a checkpoint is secret: with correlated noise it holds earlier noise."""
    from ....runtime.checkpoints import decode_checkpoint  # `status` starts without TensorFlow.

    state = decode_checkpoint(checkpoint)
    np.savez(file := io.BytesIO(), **{n: v for n, v in state.items() if n.startswith(graphs.WEIGHTS)})
    return base64.b64encode(file.getvalue()).decode()
