"""A rehearsal's results, read from the folder in which the server keeps its ledger."""

import dataclasses
import pathlib
from collections.abc import Mapping, Sequence

from task_builder.runtime.graphs import EVALUATION, TRAINING
from task_builder.runtime.server import layout
from task_builder.runtime.server.rules import Rules
from task_builder.simulation.metric_names import short_name


@dataclasses.dataclass(frozen=True)
class Record:
    round: int
    phase: str
    metrics: Mapping[str, float]  # By the names that `simulate` gives them.
    error: str  # Why an evaluation was left out.


@dataclasses.dataclass(frozen=True)
class LedgerFolder:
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

    def records(self) -> list[Record]:
        records = []
        for fields in layout.metric_records(self._path):
            metrics = {short_name(name): value for name, value in fields.get("metrics", {}).items()}
            records.append(Record(max(fields["round"], 1), fields["phase"], metrics, fields.get("error", "")))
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


def have_reached(records: Sequence[Record], rules: Rules, rounds: int) -> bool:
    """Whether that round is over, with its evaluation if it has one."""
    phase = EVALUATION if rounds in evaluated_rounds(rules, rounds) else TRAINING
    return any(record.round > rounds or (record.round, record.phase) == (rounds, phase) for record in records)
