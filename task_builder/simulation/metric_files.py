"""metrics.csv and TensorBoard's event file. Both start again from the checkpoint, and grow with each round."""

import contextlib
import csv
import math
import os
import pathlib
import time
from typing import Self

import numpy as np
import tensorflow as tf

from task_builder.simulation.snapshots import Snapshot

CSV_FILE = "metrics.csv"
_EVENTS = "events.out.tfevents."


class MetricFiles:
    def __init__(self, folder: pathlib.Path, start: Snapshot) -> None:
        board = folder.absolute() / "tensorboard"
        board.mkdir(exist_ok=True)
        for earlier in board.glob(f"{_EVENTS}*.simulation"):
            earlier.unlink()
        with contextlib.ExitStack() as stack:
            self._text = stack.enter_context((folder / CSV_FILE).open("w", encoding="utf-8", newline=""))
            # A TensorBoard that is already running only notices a file with a later name.
            events = board / f"{_EVENTS}{time.time():.6f}.simulation"
            self._events = stack.enter_context(tf.io.TFRecordWriter(os.fsencode(events)))
            self._rows = csv.writer(self._text, lineterminator="\n")
            self._rows.writerow(["round", *start.metric_names])
            self._write_event(file_version="brain.Event:2")
            self.add(start, first_round=1)
            self._open = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def add(self, snapshot: Snapshot, first_round: int) -> None:
        for number in range(first_round, snapshot.rounds_done + 1):
            row = snapshot.table[number - 1]
            self._rows.writerow([number, *map(_cell, row)])
            values = [
                {"tag": name, "simple_value": value}
                for name, value in zip(snapshot.metric_names, row, strict=True)
                if not math.isnan(value)
            ]
            self._write_event(step=number, summary={"value": values})
        self._text.flush()
        self._events.flush()

    def _write_event(self, **fields: object) -> None:
        self._events.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())


def _cell(value: float) -> str:
    """The shortest text that gives back the graph's float32."""
    return "" if math.isnan(value) else str(np.float32(value)).removesuffix(".0")
