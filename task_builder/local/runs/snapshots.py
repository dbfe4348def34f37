"""A run between two rounds, and its files. One checkpoint holds all of it, so a kill cannot leave it torn."""

import csv
import dataclasses
import math
import pathlib
import re
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from task_builder.bundle.reading import Bundle
from task_builder.local.runs import run_folder
from task_builder.local.runs.run_folder import METRICS
from task_builder.models.privacy_record import record_fields
from task_builder.report.statement.restating import bundle_records
from task_builder.runtime.files import remove, write_private
from task_builder.runtime.round import graphs
from task_builder.runtime.round.checkpoints import (
    SIMULATION,
    CheckpointError,
    Origin,
    decode_checkpoint,
    encode_checkpoint,
)
from task_builder.runtime.round.participation import Attendance
from task_builder.runtime.round.runner import Values

KEPT = 3
_FOLDER = "checkpoints"
_NAME = re.compile(r"round_\d{7}\.ckp")


@dataclasses.dataclass(frozen=True)
class Snapshot:
    rounds_done: int
    state: Values
    attendance: Attendance
    # A row for each round that the run may reach, and a column for each metric. Snapshots share it.
    table: np.ndarray
    metric_names: Sequence[str]

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        """Each metric's value in the rounds done. NaN where it has none."""
        return dict(zip(self.metric_names, self.table[: self.rounds_done].T, strict=True))

    @property
    def curves(self) -> dict[str, list[tuple[int, float]]]:
        """Each metric's (round, value) pairs, for the rounds that measured it."""
        return {
            name: [
                (number, value) for number, value in enumerate(values.tolist(), 1) if not math.isnan(value)
            ]
            for name, values in self.metrics.items()
        }

    def after_round(self, state: Values, attendance: Attendance, metrics: Mapping[str, float]) -> "Snapshot":
        self.table[self.rounds_done] = [metrics.get(name, np.nan) for name in self.metric_names]
        return Snapshot(self.rounds_done + 1, state, attendance, self.table, self.metric_names)


def blank_table(rounds: int, metric_names: Sequence[str]) -> np.ndarray:
    return np.full((rounds, len(metric_names)), np.nan)


def checkpoint_path(folder: pathlib.Path, rounds_done: int) -> pathlib.Path:
    return folder / _FOLDER / f"round_{rounds_done:07}.ckp"


def origin_of(bundle: Bundle) -> Origin:
    """For the checkpoints in a run folder."""
    return Origin([record_fields(bundle_records(bundle))], run_folder.bundle_key(bundle))


def save_snapshot(folder: pathlib.Path, snapshot: Snapshot, origin: Origin) -> None:
    """A server checkpoint, with the simulator's own records beside the state."""
    records = {
        f"{SIMULATION}joined": snapshot.attendance.joined,
        f"{SIMULATION}last_round": snapshot.attendance.last_round,
        f"{SIMULATION}metric_names": np.array([name.encode() for name in snapshot.metric_names], object),
        f"{SIMULATION}metrics": snapshot.table[: snapshot.rounds_done],
    }
    path = checkpoint_path(folder, snapshot.rounds_done)
    path.parent.mkdir(exist_ok=True)
    write_private(path, encode_checkpoint(snapshot.state | records | origin.tensors()))
    remove(*_checkpoints(folder)[:-KEPT], *path.parent.glob(".round_*.ckp.*"))


def load_snapshot(folder: pathlib.Path, rounds: int, metric_names: Sequence[str]) -> Snapshot | None:
    """The newest, with room for `rounds` rounds."""
    if not (paths := _checkpoints(folder)):
        return None
    try:
        values = decode_checkpoint(paths[-1].read_bytes())
        attendance = Attendance(values[f"{SIMULATION}joined"], values[f"{SIMULATION}last_round"])
        names, rows = values[f"{SIMULATION}metric_names"], values[f"{SIMULATION}metrics"]
    except (CheckpointError, KeyError) as failure:
        help = "delete it, and the run resumes from the one before"
        raise run_folder.refusal(
            paths[-1], "the checkpoint is damaged, or is not this run's", help
        ) from failure
    table = blank_table(max(rounds, len(rows)), metric_names)
    saved = {name.decode(): column for name, column in zip(names, rows.T, strict=True)}
    for index, name in enumerate(metric_names):
        table[: len(rows), index] = saved.get(name, np.nan)
    state = {name: value for name, value in values.items() if name.startswith(graphs.STATE)}
    return Snapshot(len(rows), state, attendance, table, metric_names)


def _checkpoints(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(path for path in (folder / _FOLDER).glob("*.ckp") if _NAME.fullmatch(path.name))


class MetricFiles:
    """Both start again from the checkpoint, and grow with each round."""

    def __init__(self, folder: pathlib.Path, start: Snapshot) -> None:
        board = folder.absolute() / "tensorboard"
        remove(*board.glob("events.out.tfevents.*.simulation"))
        self._events = tf.summary.create_file_writer(str(board), filename_suffix=".simulation")
        self._text = (folder / METRICS).open("w", encoding="utf-8", newline="")
        self._rows = csv.writer(self._text, lineterminator="\n")
        self._rows.writerow(["round", *start.metric_names])
        self.add(start, first_round=1)

    def close(self) -> None:
        self._text.close()
        self._events.close()

    def add(self, snapshot: Snapshot, first_round: int) -> None:
        for number in range(first_round, snapshot.rounds_done + 1):
            row = snapshot.table[number - 1]
            self._rows.writerow([number, *map(_cell, row)])
            values = [
                {"tag": name, "simple_value": value}
                for name, value in zip(snapshot.metric_names, row, strict=True)
                if not math.isnan(value)
            ]
            with self._events.as_default(number):
                tf.summary.experimental.write_raw_pb(tf.compat.v1.Summary(value=values).SerializeToString())
        self._text.flush()
        self._events.flush()


def _cell(value: float) -> str:
    """The shortest text that gives back the graph's float32."""
    return "" if math.isnan(value) else str(np.float32(value)).removesuffix(".0")
