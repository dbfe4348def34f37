"""The server's durable account of a task: the rounds done, who joined them, and the checkpoints."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import math
import os
import pathlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..files import locked, remove, write_private
from ..round.checkpoints import (
    ORIGIN,
    CheckpointError,
    Origin,
    decode_checkpoint,
    encode_checkpoint,
    public_part,
)
from ..round.graphs import EVALUATION, TRAINING
from ..round.participation import Attendance
from . import layout
from .errors import JobError, PopulationBusy, Refused
from .ledger_file import (
    FORMAT_VERSION,
    NO_WAY_BACK,
    LedgerFile,
    Summary,
    make_current,
    read_account,
    read_summary,
)
from .population import TOTAL, Entry, Population, write_population
from .replies import Arrays
from .rules import EVALUATIONS, Rules

_COHORT = ".cohort.json"

_log = logging.getLogger(__name__)


class Ledger:
    """A round is committed at the moment that ledger.sqlite has it.

    Its checkpoint is written before that under a hidden name, and gets its real one afterwards. So a crash at any
    point leaves either a round that is recorded and can be continued from, or one that nobody has seen.

    Two checkpoints with correlated noise give a round's noise away. So only the newest has more than the weights, and
    none does once the task is finished.
    """

    def __init__(self, folder: pathlib.Path, rules: Rules, file: LedgerFile, population: Population) -> None:
        self.folder, self._rules, self._file, self._population = folder, rules, file, population
        self._summary = file.summary()
        pending = folder / layout.PENDING
        if pending.exists() and _digest(pending.read_bytes()) == self._summary.checkpoint_sha256:
            pending.replace(self.checkpoint(self.rounds_done))
        pending.unlink(missing_ok=True)
        self._tell_population()
        if (latest := self._summary.latest) and not self._has_metrics(latest["round"], latest["phase"]):
            self._add_metrics(latest)
        self._remove_old_secrets()
        if self.is_over:  # A crash may have come just after the last commit.
            self._forget_masked_round()

    @property
    def rounds_done(self) -> int:
        return self._summary.rounds_done

    @property
    def is_finished(self) -> bool:
        """Whether the last round of training is done. Its evaluation may still be due."""
        return self._is_last(self.rounds_done)

    def _is_last(self, round_number: int) -> bool:
        return bool(self._rules.training and round_number >= self._rules.training.rounds)

    def _trains_no_more(self, rounds_done: int) -> bool:
        return self.is_stopped or self._is_last(rounds_done)

    @property
    def is_over(self) -> bool:
        """Whether no round of either phase may run. A task that only evaluates, with exact metrics, may run again."""
        if self._rules.training:
            return self.is_stopped or (self.is_finished and not self.owes_evaluation)
        return self.is_stopped or (self._rules.noised_metrics and self.has_evaluated)

    @property
    def is_stopped(self) -> bool:
        return self._summary.is_stopped

    def stop(self) -> None:
        """For good: it drops the state that another round would need."""
        self._summary = dataclasses.replace(self._summary, is_stopped=True)
        self._file.commit(self._summary)
        self._remove_old_secrets()
        self._forget_masked_round()

    @property
    def owes_evaluation(self) -> bool:
        """Whether the last round that was done is to be evaluated, and that has neither run nor been given up."""
        is_due = self.rounds_done > 0 and self._rules.evaluates_after(self.rounds_done)
        return is_due and self._is_recorded() and not self._has_metrics(self.rounds_done, EVALUATION)

    def _is_recorded(self) -> bool:
        """Whether the checkpoints' records cover this build's evaluation, which a rebuild may have added."""
        if self._summary.builds is None:
            # Only this release writes `latest`.
            return self.has_evaluated or not self.is_finished or bool(self._summary.latest)
        return not self._rules.privacy_record or self._rules.privacy_record in self._summary.builds

    def attendance(self, names: Sequence[str]) -> Attendance:
        return self._file.attendance(names)

    def free_to_train(self, names: Sequence[str]) -> list[str]:
        """Those that the limits allow in the next round, the least used first."""
        assert self._rules.training is not None
        attendance = self.attendance(names)
        free = self._rules.training.limits.free(attendance, self.rounds_done + 1)
        return [names[index] for index in attendance.in_turn(free)]

    def free_to_evaluate(self, names: Sequence[str]) -> list[str]:
        """The same for the next evaluation."""
        assert self._rules.evaluation is not None
        joined = dict(zip(names, self._file.evaluations_joined(names), strict=True))
        most = self._rules.evaluation.max_participations or math.inf
        return sorted((name for name in names if joined[name] < most), key=joined.__getitem__)

    def checkpoint(self, rounds_done: int) -> pathlib.Path:
        return layout.checkpoint(self.folder, rounds_done)

    def latest_state(self, names: Iterable[str]) -> Arrays | None:
        """None before the first round. `names` are those of the tensors that the job's graphs keep."""
        if not self.rounds_done:
            return None
        state = {name: value for name, value in self._newest().items() if name != ORIGIN}
        of_graphs = {name for name in state if not name.startswith(layout.BESIDE_THE_GRAPHS)}
        if of_graphs != set(names) and not self.is_finished:
            path = self.checkpoint(self.rounds_done)
            raise JobError(
                f"{path} is from a build that keeps another state. To go on, {_other_ways(self.folder)}"
            )
        return state

    def _newest(self) -> Arrays:
        path = self.checkpoint(self.rounds_done)
        if not path.is_file() or _digest(data := path.read_bytes()) != self._summary.checkpoint_sha256:
            raise JobError(f"{path} is missing or has changed; {NO_WAY_BACK}")
        return decode_checkpoint(data)

    def commit(self, state: Arrays, invited: Sequence[str], metrics: Mapping[str, float]) -> None:
        number, builds, own = self.rounds_done + 1, self._summary.builds, self._rules.privacy_record
        if own and builds is not None:
            builds = [*(each for each in builds if each != own), own]
            state = {**state, **Origin(builds, self._rules.key).tensors()}
        line = {"round": number, "phase": TRAINING, "metrics": metrics}
        summary = self._after(line, rounds_done=number, builds=builds, last_round_at=round(time.time()))
        self._commit_with_checkpoint(summary, state, invited)
        self._tell_population()
        self._add_metrics(line)
        self._keep_only_weights(number - 1)
        self._forget_masked_round()
        self._forget_draws()

    def _after(self, line: dict[str, Any], **changes: Any) -> Summary:
        entry = Entry.of(self._rules, self._summary.entry, line["round"])
        return dataclasses.replace(self._summary, latest=line, entry=entry, **changes)

    def _commit_with_checkpoint(self, summary: Summary, state: Arrays, invited: Sequence[str] = ()) -> None:
        if self._trains_no_more(summary.rounds_done):
            state = public_part(state)
        write_private(self.folder / layout.PENDING, data := encode_checkpoint(state))
        summary = dataclasses.replace(summary, checkpoint_sha256=_digest(data))
        self._file.commit(summary, trained=invited)
        self._summary = summary
        (self.folder / layout.PENDING).replace(self.checkpoint(self.rounds_done))

    def _tell_population(self) -> None:
        if entry := self._summary.entry:
            self._population = self._population.with_task(entry)
        write_population(self.folder.parent, self._population)

    @property
    def _is_sampled(self) -> bool:
        return bool(self._rules.training and self._rules.training.sampling_odds)

    def _forget_draws(self) -> None:
        """Once no limit is left to enforce, the counts would only show who was drawn."""
        if self._trains_no_more(self.rounds_done) and self._is_sampled:
            self._file.forget_training()

    def _keep_only_weights(self, rounds_done: int) -> None:
        if _has_secrets(state := self._state(rounds_done)):
            write_private(self.checkpoint(rounds_done), encode_checkpoint(public_part(state)))

    def _state(self, rounds_done: int) -> Arrays:
        """Empty for a checkpoint that is gone or unreadable, which is its operator's."""
        try:
            return decode_checkpoint(self.checkpoint(rounds_done).read_bytes())
        except (FileNotFoundError, CheckpointError):
            return {}

    def _may_follow_secrets(self, rounds_done: int) -> bool:
        return not (state := self._state(rounds_done)) or _has_secrets(state)

    def _remove_old_secrets(self) -> None:
        """Those that a crash, or the job of an earlier release, has left."""
        older = [number for number in layout.checkpoint_rounds(self.folder) if number < self.rounds_done]
        # Oldest first, so that all before a checkpoint with only weights have only weights.
        for number in reversed(list(itertools.takewhile(self._may_follow_secrets, reversed(older)))):
            self._keep_only_weights(number)
        if self._trains_no_more(self.rounds_done) and _has_secrets(self._state(self.rounds_done)):
            self._commit_with_checkpoint(self._summary, self._newest())
        self._forget_draws()
        remove(*self.folder.glob(".*.building-*"))  # What a killed writer had not yet put in place.
        if self._is_sampled:
            remove(*self.folder.glob(f"*{_COHORT}"))

    def list_cohort(self, devices: Iterable[str]) -> None:
        """Of the round about to be committed. It is a record for the operator; no rule is enforced from it."""
        path = self.checkpoint(self.rounds_done + 1).with_suffix(_COHORT)
        write_private(path, json.dumps(sorted(devices)).encode())

    @property
    def has_evaluated(self) -> bool:
        return self._summary.has_evaluated

    def commit_evaluation(self, invited: Sequence[str], **outcome: object) -> None:
        """`outcome` is its `metrics`, or the `error` that it was given up for."""
        line = {"round": self.rounds_done, "phase": EVALUATION, **outcome}
        summary = self._after(line, has_evaluated=self.has_evaluated or bool(invited))
        self._file.commit(summary, evaluated=invited)
        self._summary = summary
        self._tell_population()
        self._add_metrics(line)
        self._forget_masked_round()

    def _forget_masked_round(self) -> None:
        """With the keyholder's key, it would give a sum that has no noise."""
        (self.folder / layout.MASKED).unlink(missing_ok=True)

    def _has_metrics(self, round_number: int, phase: str) -> bool:
        lines = layout.metric_lines(self.folder)
        return any((line.get("round"), line.get("phase")) == (round_number, phase) for line in lines)

    def _add_metrics(self, record: Mapping[str, object]) -> None:
        with open(
            os.open(self.folder / layout.METRICS, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "a+b"
        ) as file:
            file.seek(max(file.tell() - 1, 0))
            start = b"" if file.read() in (b"", b"\n") else b"\n"  # A crash may have cut the last line short.
            file.write(start + json.dumps(record).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())  # The ledger keeps only the newest line.
        _log.info(json.dumps(record))


@contextlib.contextmanager
def open_ledger(server_dir: pathlib.Path, rules: Rules) -> Iterator[Ledger]:
    """One job at a time may hold a population's ledgers. Raises JobError if the task may not go on."""
    folder = layout.task_folder(server_dir, rules)
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:

        def lock(path: pathlib.Path) -> None:
            try:
                stack.enter_context(locked(path))
            except BlockingIOError:
                raise PopulationBusy(
                    f"another job is using {folder.parent}; wait for it or abort it"
                ) from None

        lock(folder.parent)
        if not folder.exists():  # A task that is refused leaves no folder.
            _admit(folder, rules, None)
            folder.mkdir(mode=0o700)
        lock(folder / layout.LOCK)  # The jobs of earlier releases take only this one.
        found = read_summary(folder)
        population = _admit(folder, rules, found)
        if not found:
            make_current(folder, Summary(rules.noise, builds=[]))
        elif found.format_version < FORMAT_VERSION:
            entry = dataclasses.replace(
                Entry.of(rules, None, found.rounds_done), inherited_rounds=found.rounds_done
            )
            make_current(folder, dataclasses.replace(found, entry=entry))
        yield Ledger(folder, rules, stack.enter_context(contextlib.closing(LedgerFile(folder))), population)


def _admit(folder: pathlib.Path, rules: Rules, found: Summary | None) -> Population:
    """Returns the population's account."""
    for other in layout.task_folders(folder.parent):
        if other != folder:
            _refuse_if_from_an_earlier_release(other)
    if found and found.noise != rules.noise:
        rebuild = f"{_same_noise(found.noise, rules.noise)}, or " if rules.training else ""
        raise Refused(
            f"the task in {folder} began with other noise than this build's, and no ε covers a mix of the two. "
            f"To go on, {rebuild}{_other_ways(folder)}"
        )
    population, entry = read_account(folder.parent), found.entry if found else None
    if layout.newest_checkpoint_round(folder) > (found.rounds_done if found else 0):
        raise Refused(f"{folder / layout.DATABASE} is missing or older than the checkpoints; {NO_WAY_BACK}")
    if entry and population.is_ahead_of(entry):
        raise Refused(f"{folder} is older than its population's account of it; {NO_WAY_BACK}")
    if reason := population.why_not(Entry.of(rules, entry)):
        raise Refused(
            f"{reason}. Lower the task's dp_target_epsilon, or ask the server's operator to write a higher total in "
            f"{folder.parent / TOTAL}"
        )
    return population


def _has_secrets(state: Arrays) -> bool:
    return state.keys() != public_part(state).keys()


def _refuse_if_from_an_earlier_release(folder: pathlib.Path) -> None:
    """Its identity was worked out in another way or from other defaults, so its spec may have another one now."""
    summary = read_summary(folder)
    if summary and summary.rounds_done and not summary.entry:
        kind = "an unversioned ledger" if summary.format_version == 1 else "an earlier release's ledger"
        raise Refused(
            f"{folder / layout.LEDGER} is {kind} of this population, so this job cannot tell what that task spent, "
            f"or whether it is the same one. To go on, {_other_ways(folder)}. "
            "Once it is moved, the population's total counts it only if a spec lists its bundle in earlier_tasks"
        )


def _same_noise(begun: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    fields = [f"{name}: {value}" for name, value in begun.items() if name != EVALUATIONS]
    if EVALUATIONS in now and EVALUATIONS not in begun:
        fields.append("exact_metrics: true")
    schedule = f" and {begun[EVALUATIONS]}" if EVALUATIONS in begun else ""
    return (
        f"build with differential_privacy {{ {'  '.join(fields)} }}{schedule} "
        "(and with --skip_dp_check, if its ε counted on sampling that its spec did not state)"
    )


def is_checkpoint_of(path: pathlib.Path, rules: Rules | None) -> bool | None:
    """Whether the ledger beside the file shows it to be of that task, or of another. None if it shows neither.

    It changes nothing. `rules` is None for a build that has no job, and so no ledger.
    """
    folder = path.parent
    try:
        summary = read_summary(folder)
    except (JobError, OSError):
        return None
    if not summary:
        return None
    older = (
        layout.checkpoint(folder, n) for n in layout.checkpoint_rounds(folder) if 0 < n < summary.rounds_done
    )
    if path not in older and _digest(path.read_bytes()) != summary.checkpoint_sha256:
        return None
    if not rules or summary.noise != rules.noise:
        return False
    if folder.name != rules.identity:
        return False if layout.IDENTITY.fullmatch(folder.name) else None
    # Under another name it may have been moved, or be another population's.
    return folder.parent.name == rules.name or None


def _other_ways(folder: pathlib.Path) -> str:
    return (
        "submit the job folder that began the task, which carries its own code. To start a new task on purpose, "
        f"whose privacy cost adds to the old one's, move {folder} out of {folder.parent}, "
        "or build with another --population_name"
    )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
