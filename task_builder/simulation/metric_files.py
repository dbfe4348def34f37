"""metrics.csv and TensorBoard's event file."""

import csv
import math
import pathlib

import numpy as np
import tensorflow as tf

from task_builder.runtime.files import remove
from task_builder.simulation.run_folder import METRICS
from task_builder.simulation.snapshots import Snapshot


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
