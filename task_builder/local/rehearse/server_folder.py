"""A rehearsal's results, read from the folder in which the server keeps its ledger."""

import dataclasses
import pathlib
from collections.abc import Mapping, Sequence

import numpy as np

from task_builder.bundle.contents import initial_weights
from task_builder.bundle.reading import Bundle
from task_builder.local.runs import caveats
from task_builder.local.runs.metric_names import short_name
from task_builder.local.runs.run_folder import Simulation
from task_builder.local.runs.snapshots import MetricFiles, Snapshot, blank_table, checkpoint_path, origin_of
from task_builder.report.statement.restating import weaknesses
from task_builder.runtime.files import write_private
from task_builder.runtime.round.checkpoints import SIMULATION, decode_checkpoint, encode_checkpoint
from task_builder.runtime.round.graphs import EVALUATION, TRAINING
from task_builder.runtime.round.participation import Attendance
from task_builder.runtime.server import layout
from task_builder.runtime.server.rules import Rules
from task_builder.support.diagnostics import warning


@dataclasses.dataclass(frozen=True)
class MetricLine:
    round: int
    phase: str
    metrics: Mapping[str, float]  # By the names that `simulate` gives them.
    error: str  # Why an evaluation was left out.


@dataclasses.dataclass(frozen=True)
class ServerFolder:
    """It only reads, so the server may be writing."""

    server_dir: pathlib.Path
    rules: Rules

    @property
    def _path(self) -> pathlib.Path:
        return layout.task_folder(self.server_dir, self.rules)

    def checkpoint(self, rounds_done: int) -> pathlib.Path:
        return layout.checkpoint(self._path, rounds_done)

    def rounds_done(self) -> int:
        """A task that only evaluates has one round."""
        if not self.rules.training:
            return min(len(self.records()), 1)
        return layout.newest_checkpoint_round(self._path)

    def records(self) -> list[MetricLine]:
        records = []
        for fields in layout.metric_lines(self._path):
            metrics = {short_name(name): value for name, value in fields.get("metrics", {}).items()}
            records.append(
                MetricLine(max(fields["round"], 1), fields["phase"], metrics, fields.get("error", ""))
            )
        return records

    def owes_evaluation(self, rounds: int) -> bool:
        """Whether the job was stopped between that round and its evaluation."""
        is_due = rounds == self.rounds_done() and rounds in evaluated_rounds(self.rules, rounds)
        return is_due and not have_reached(self.records(), self.rules, rounds)


def evaluated_rounds(rules: Rules, rounds: int) -> list[int]:
    """Those of the first `rounds` after which the server evaluates."""
    if not (rules.training and rules.evaluation):
        return [1] if rules.evaluation else []
    return [number for number in range(1, rounds + 1) if rules.evaluates_after(number)]


def have_reached(records: Sequence[MetricLine], rules: Rules, rounds: int) -> bool:
    """Whether that round is over, with its evaluation if it has one."""
    phase = EVALUATION if rounds in evaluated_rounds(rules, rounds) else TRAINING
    return any(record.round > rounds or (record.round, record.phase) == (rounds, phase) for record in records)


def write_results(folder: pathlib.Path, ledger: ServerFolder, rounds: int, bundle: Bundle) -> Simulation:
    """The metrics of the first `rounds` rounds, and the checkpoint of the last of them."""
    records = [record for record in ledger.records() if record.round <= rounds]
    names = list(dict.fromkeys(name for record in records for name in record.metrics))
    table = blank_table(rounds, names)
    for record in records:
        table[record.round - 1, [names.index(name) for name in record.metrics]] = list(
            record.metrics.values()
        )
    snapshot = Snapshot(rounds, {}, Attendance.empty(0), table, names)
    MetricFiles(folder, snapshot).close()

    checkpoint = checkpoint_path(folder, rounds)
    checkpoint.parent.mkdir(exist_ok=True)
    state = (
        decode_checkpoint(ledger.checkpoint(rounds).read_bytes())
        if ledger.rules.training
        else initial_weights(bundle)
    )
    marks = {f"{SIMULATION}rehearsed": np.array(True), **origin_of(bundle).tensors()}
    write_private(checkpoint, encode_checkpoint(state | marks))

    left_out = (
        warning(f"the evaluation after round {record.round:,} was left out: {record.error}")
        for record in records
        if record.error
    )
    warnings = (*weaknesses(bundle), *caveats.troubles(snapshot.metrics), *left_out)
    return Simulation(folder, checkpoint, rounds, snapshot.curves, (), warnings)
