"""The server's durable account of a task: the rounds done, who joined them, and the checkpoints."""

import contextlib
import hashlib
import json
import logging
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..checkpoints import ORIGIN, Origin, decode_checkpoint, encode_checkpoint
from ..files import locked, write_private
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
_NO_WAY_BACK = "restore it; starting from anywhere else would spend privacy that is not accounted for"

_log = logging.getLogger(__name__)


class Ledger:
    """A round is committed at the moment that ledger.json is replaced.

    Its checkpoint is written before that under a hidden name, and gets its real one afterwards. So a crash at any
    point leaves either a round that is recorded and can be continued from, or one that nobody has seen.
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

    @property
    def rounds_done(self) -> int:
        return self._record["rounds_done"]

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
        path = self.checkpoint(self.rounds_done)
        if not path.is_file() or _digest(data := path.read_bytes()) != self._record["checkpoint_sha256"]:
            raise JobError(f"{path} is missing or has changed; {_NO_WAY_BACK}")
        state = {name: value for name, value in decode_checkpoint(data).items() if name != ORIGIN}
        if state.keys() != set(names):
            raise JobError(
                f"{path} is from a build that keeps another state. To go on, {_other_ways(self.folder)}"
            )
        return state

    def commit(self, state: Arrays, joined: Sequence[str]) -> None:
        counts = zip(joined, self.attendance(joined).joined.tolist(), strict=True)
        record, own = dict(self._record), self._rules.privacy_record
        if own and _BUILDS in record:
            record[_BUILDS] = [*(each for each in record[_BUILDS] if each != own), own]
            state = {**state, **Origin(record[_BUILDS], self._rules.key).tensors()}
        data = encode_checkpoint(state)
        record |= {
            "rounds_done": self.rounds_done + 1,
            "checkpoint_sha256": _digest(data),
            "sites": self._record["sites"]
            | {s: {"count": n + 1, "last_round": self.rounds_done} for s, n in counts},
        }
        write_private(self.folder / layout.PENDING, data)
        self._write(record)
        (self.folder / layout.PENDING).replace(self.checkpoint(self.rounds_done))

    def list_cohort(self, devices: Iterable[str]) -> None:
        """Of the round about to be committed. It is a record for the operator; no rule is enforced from it."""
        path = self.checkpoint(self.rounds_done + 1).with_suffix(".cohort.json")
        write_private(path, json.dumps(sorted(devices)).encode())

    @property
    def has_evaluated(self) -> bool:
        return bool(self._record["evaluations"])

    def evaluations_joined(self, site: str) -> int:
        return self._record["evaluations"].get(site, 0)

    def commit_evaluation(self, joined: Iterable[str]) -> None:
        counts = self._record["evaluations"] | {site: self.evaluations_joined(site) + 1 for site in joined}
        self._write(self._record | {"evaluations": counts})

    def _write(self, record: dict[str, Any]) -> None:
        record = record | {"format_version": FORMAT_VERSION}
        write_private(self.folder / layout.LEDGER, json.dumps(record).encode())
        self._record = record

    def add_metrics(self, record: Mapping[str, object]) -> None:
        with open(
            os.open(self.folder / layout.METRICS, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "a"
        ) as file:
            file.write(json.dumps(record) + "\n")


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
