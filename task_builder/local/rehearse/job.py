"""Follows a submitted job to its end, and says why if it fails."""

import dataclasses
import shutil
import time
from collections.abc import Callable, Mapping

from task_builder.local.rehearse.cluster import COMPLETED, SERVER, Cluster, has_ended
from task_builder.local.rehearse.participants import Participants, Progress
from task_builder.local.rehearse.server_folder import ServerFolder, have_reached
from task_builder.support.diagnostics import TaskBuilderError, error, printable
from task_builder.targets.nvflare.job.executor import PRIVATE_LOG

_POLL_SECONDS = 0.5
_STALL_MINUTES = 15  # An edge server would wait for ever for a round's last device.


@dataclasses.dataclass(frozen=True)
class Job:
    cluster: Cluster
    id: str
    ledger: ServerFolder
    participants: Participants

    def follow(self, rounds: int, on_round: Callable[[int, int, Mapping[str, float]], None]) -> None:
        """Returns when the job has completed or, if it has more than `rounds` rounds, once those are over."""
        rules = self.ledger.rules
        stops_early = rules.training is not None and rounds < rules.training.rounds
        told, last_news = len(self.ledger.records()), time.monotonic()
        progress = Progress(self.ledger.rounds_done(), rounds, {})
        while True:
            self.cluster.check_running()
            status = self.cluster.status(self.id)  # Before the records, so that none is missed at the end.
            records = self.ledger.records()
            for record in records[told:]:
                if record.round <= rounds:
                    progress = Progress(record.round, rounds, {**progress.metrics, **record.metrics})
                    on_round(record.round, rounds, record.metrics)
                told, last_news = told + 1, time.monotonic()
            self.participants.attend(progress)
            if status == COMPLETED or (stops_early and have_reached(records, rules, rounds)):
                return
            if has_ended(status):
                reason = self.cluster.failure(self.id)
                raise self._failure(f"the job ended as {status}{f': {printable(reason)}' if reason else ''}")
            if time.monotonic() > last_news + 60 * _STALL_MINUTES:
                raise self._failure(f"the job is {status}, but finished no round in {_STALL_MINUTES} minutes")
            time.sleep(_POLL_SECONDS)

    def _failure(self, message: str) -> TaskBuilderError:
        """A site's own errors are in its workspace, which is about to go."""
        logs = [self.cluster.log(SERVER)]
        for name in self.participants.clients:
            if (errors := self.cluster.workspace(name) / PRIVATE_LOG).exists():
                logs.append(self.cluster.log(name).with_suffix(".errors.txt"))
                shutil.copy(errors, logs[-1])
        help = f"see {' and '.join(map(str, logs[:2]))}. The same command goes on after the last round that was done"
        return TaskBuilderError(error(message, help))
