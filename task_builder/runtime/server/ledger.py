"""The server's durable account of a task: the rounds done, who joined them, and the checkpoints."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..checkpoints import ORIGIN, CheckpointError, Origin, decode_checkpoint, encode_checkpoint, public_part
from ..files import locked, remove, write_private
from ..graphs import EVALUATION, TRAINING
from ..participation import Attendance
from . import layout
from .errors import JobError
from .replies import Arrays
from .rules import EVALUATIONS, Rules

# Format 1 has no format_version, noise or evaluations, and its folder is named for the graphs' bytes.
FORMAT_VERSION = 2
# The privacy record of each build that has run a round. A ledger that the second release began has no such entry
# and gets none, and its checkpoints get no origin, so that the job that began it can still finish it.
_BUILDS = "builds"
_LATEST = "latest"  # The newest line of metrics.jsonl, which a crash may have kept from that file.
_COHORT = ".cohort.json"
_NO_WAY_BACK = "restore it; starting from anywhere else would spend privacy that is not accounted for"

_log = logging.getLogger(__name__)


class Ledger:
    """A round is committed at the moment that ledger.json is replaced.

    Its checkpoint is written before that under a hidden name, and gets its real one afterwards. So a crash at any
    point leaves either a round that is recorded and can be continued from, or one that nobody has seen.

    Two checkpoints with correlated noise give a round's noise away. So only the newest has more than the weights, and
    none does once the task is finished.
    """

    def __init__(self, folder: pathlib.Path, rules: Rules) -> None:
        self.folder, self._rules = folder, rules
        fresh: dict[str, Any] = {
            "rounds_done": 0,
            "checkpoint_sha256": "",
            "sites": {},
            "evaluations": {},
            "noise": rules.noise,
            _BUILDS: [],
        }
        self._record = _read(folder / layout.LEDGER) if (folder / layout.LEDGER).exists() else fresh
        if (begun := self._record["noise"]) != rules.noise:
            rebuild = f"{_same_noise(begun, rules.noise)}, or " if rules.training else ""
            raise JobError(
                f"the task in {folder} began with other noise than this build's, and no ε covers a mix of the two. "
                f"To go on, {rebuild}{_other_ways(folder)}"
            )
        pending = folder / layout.PENDING
        if pending.exists() and _digest(pending.read_bytes()) == self._record["checkpoint_sha256"]:
            pending.replace(self.checkpoint(self.rounds_done))
        pending.unlink(missing_ok=True)
        if layout.newest_checkpoint_round(folder) > self.rounds_done:
            raise JobError(
                f"{folder / layout.LEDGER} is missing or older than the checkpoints; {_NO_WAY_BACK}"
            )
        if (latest := self._record.get(_LATEST)) and not self._has_metrics(latest["round"], latest["phase"]):
            self._add_metrics(latest)
        self._remove_old_secrets()

    @property
    def rounds_done(self) -> int:
        return self._record["rounds_done"]

    @property
    def is_finished(self) -> bool:
        """Whether the last round of training is done. Its evaluation may still be due."""
        return bool(self._rules.training and self.rounds_done >= self._rules.training.rounds)

    @property
    def owes_evaluation(self) -> bool:
        """Whether the last round that was done is to be evaluated, and that has neither run nor been given up."""
        is_due = self.rounds_done > 0 and self._rules.evaluates_after(self.rounds_done)
        return is_due and self._is_recorded() and not self._has_metrics(self.rounds_done, EVALUATION)

    def _is_recorded(self) -> bool:
        """Whether the checkpoints' records cover this build's evaluation, which a rebuild may have added."""
        if _BUILDS not in self._record:
            return self.has_evaluated or not self.is_finished
        return not self._rules.privacy_record or self._rules.privacy_record in self._record[_BUILDS]

    def attendance(self, sites: Sequence[str]) -> Attendance:
        entries = [self._record["sites"].get(site, {"count": 0, "last_round": -1}) for site in sites]
        joined, last_index = (
            np.array([entry[key] for entry in entries], int) for key in ("count", "last_round")
        )
        return Attendance(joined, last_index + 1)  # The file counts rounds from 0.

    def checkpoint(self, rounds_done: int) -> pathlib.Path:
        return layout.checkpoint(self.folder, rounds_done)

    def latest_state(self, names: Iterable[str]) -> Arrays | None:
        """None before the first round. `names` are those of the tensors that the job's graphs keep."""
        if not self.rounds_done:
            return None
        state = {name: value for name, value in self._newest().items() if name != ORIGIN}
        if state.keys() != set(names) and not self.is_finished:
            path = self.checkpoint(self.rounds_done)
            raise JobError(
                f"{path} is from a build that keeps another state. To go on, {_other_ways(self.folder)}"
            )
        return state

    def _newest(self) -> Arrays:
        path = self.checkpoint(self.rounds_done)
        if not path.is_file() or _digest(data := path.read_bytes()) != self._record["checkpoint_sha256"]:
            raise JobError(f"{path} is missing or has changed; {_NO_WAY_BACK}")
        return decode_checkpoint(data)

    def commit(self, state: Arrays, joined: Sequence[str], metrics: Mapping[str, float]) -> None:
        counts = zip(joined, self.attendance(joined).joined.tolist(), strict=True)
        record, own = dict(self._record), self._rules.privacy_record
        if own and _BUILDS in record:
            record[_BUILDS] = [*(each for each in record[_BUILDS] if each != own), own]
            state = {**state, **Origin(record[_BUILDS], self._rules.key).tensors()}
        record |= {
            "rounds_done": self.rounds_done + 1,
            "sites": self._record["sites"]
            | {s: {"count": n + 1, "last_round": self.rounds_done} for s, n in counts},
            _LATEST: {"round": self.rounds_done + 1, "phase": TRAINING, "metrics": metrics},
        }
        self._write_with_checkpoint(record, state)
        self._add_metrics(record[_LATEST])
        self._keep_only_weights(self.rounds_done - 1)

    def _write_with_checkpoint(self, record: dict[str, Any], state: Arrays) -> None:
        training = self._rules.training
        if training and record["rounds_done"] >= training.rounds:
            state = public_part(state)
            if training.sampling_odds:  # No limit is left to enforce, and the counts show the draws.
                record = record | {"sites": {}}
        write_private(self.folder / layout.PENDING, data := encode_checkpoint(state))
        self._write(record | {"checkpoint_sha256": _digest(data)})
        (self.folder / layout.PENDING).replace(self.checkpoint(self.rounds_done))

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
        if self.is_finished and _has_secrets(self._state(self.rounds_done)):
            self._write_with_checkpoint(self._record, self._newest())
        remove(*self.folder.glob(".*.building-*"))  # What a killed writer had not yet put in place.
        if self._rules.training and self._rules.training.sampling_odds:
            remove(*self.folder.glob(f"*{_COHORT}"))

    def list_cohort(self, devices: Iterable[str]) -> None:
        """Of the round about to be committed. It is a record for the operator; no rule is enforced from it."""
        path = self.checkpoint(self.rounds_done + 1).with_suffix(_COHORT)
        write_private(path, json.dumps(sorted(devices)).encode())

    @property
    def has_evaluated(self) -> bool:
        return bool(self._record["evaluations"])

    def evaluations_joined(self, site: str) -> int:
        return self._record["evaluations"].get(site, 0)

    def commit_evaluation(self, joined: Iterable[str], **outcome: object) -> None:
        """`outcome` is its `metrics`, or the `error` that it was given up for."""
        line = {"round": self.rounds_done, "phase": EVALUATION, **outcome}
        counts = self._record["evaluations"] | {site: self.evaluations_joined(site) + 1 for site in joined}
        self._write(self._record | {"evaluations": counts, _LATEST: line})
        self._add_metrics(line)

    def _write(self, record: dict[str, Any]) -> None:
        record = record | {"format_version": FORMAT_VERSION}
        write_private(self.folder / layout.LEDGER, json.dumps(record).encode())
        self._record = record

    def _has_metrics(self, round_number: int, phase: str) -> bool:
        lines = layout.metric_records(self.folder)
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
    """Only one job at a time may hold it."""
    folder = layout.task_folder(server_dir, rules)
    others = [
        path
        for path in sorted(folder.parent.glob(f"*/{layout.LEDGER}"))
        if path.parent != folder and rules.training
    ]
    if not (folder / layout.LEDGER).exists():
        for path in others:
            _refuse_if_from_an_earlier_release(path)
    if others:
        _log.warning(
            f"{folder.parent} holds other builds of this task; the privacy they spent adds to this one's"
        )
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / layout.LOCK))
        except BlockingIOError:
            raise JobError(
                f"another job is running this task from {folder}; wait for it or abort it"
            ) from None
        yield Ledger(folder, rules)


def _has_secrets(state: Arrays) -> bool:
    return state.keys() != public_part(state).keys()


def _refuse_if_from_an_earlier_release(path: pathlib.Path) -> None:
    """Its identity was worked out in another way or from other defaults, so its spec may have another one now."""
    record = _read(path)
    if record["rounds_done"] and _BUILDS not in record:
        kind = "an unversioned ledger" if record["format_version"] == 1 else "an earlier release's ledger"
        raise JobError(
            f"{path} is {kind} of this population, so this job cannot tell whether it is the "
            f"same task, and would spend its privacy budget again. To go on, {_other_ways(path.parent)}"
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
        record = _read(folder / layout.LEDGER)
        number = int(path.stem.removeprefix("round_"))
        is_listed = path == layout.checkpoint(folder, number) and 0 < number < record["rounds_done"]
    except (JobError, OSError):
        return None
    except ValueError:
        is_listed = False
    if not is_listed and _digest(path.read_bytes()) != record["checkpoint_sha256"]:
        return None
    if not rules or record["noise"] != rules.noise:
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


def _read(path: pathlib.Path) -> dict[str, Any]:
    try:
        record = {"format_version": 1, "noise": {}} | json.loads(path.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise JobError(f"a newer task_builder's job wrote {path}; build this job with that release")
        sites = {
            site: {key: int(entry[key]) for key in ("count", "last_round")}
            for site, entry in record["sites"].items()
        }
        rounds_done, digest = int(record["rounds_done"]), str(record["checkpoint_sha256"])
        evaluations = {site: int(count) for site, count in record.get("evaluations", {}).items()}
        if not (isinstance(record["noise"], dict) and isinstance(record.get(_BUILDS, []), list)):
            raise TypeError("an entry has another form")
        if _LATEST in record and not record[_LATEST].keys() >= {"round", "phase"}:
            raise KeyError(_LATEST)
        return record | {
            "rounds_done": rounds_done,
            "checkpoint_sha256": digest,
            "sites": sites,
            "evaluations": evaluations,
        }
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as cause:
        raise JobError(f"{path} is damaged; {_NO_WAY_BACK}") from cause


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
