"""A device's own record of the rounds that it has joined. With it, no server gets more than a task's terms allow."""

import base64
import contextlib
import dataclasses
import hashlib
import json
import math
import os
import pathlib
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from ..round.graphs import EVALUATION, TRAINING
from .manifest import DeviceError
from .terms import AGREEMENT_SLACK, TaskTerms

FORMAT_VERSION = 1
_FILE = "privacy.sqlite"
_TABLES = """
CREATE TABLE IF NOT EXISTS tasks (key TEXT PRIMARY KEY, population TEXT, epsilon REAL, delta REAL, mu REAL);
CREATE TABLE IF NOT EXISTS phases (
    key TEXT, phase TEXT, joined INTEGER, last_round INTEGER, broadcast TEXT, result TEXT, PRIMARY KEY (key, phase)
);
"""
_BUSY_SECONDS = 60
_MOST_TASKS = 100  # Or a server could state that each of its tasks is all but free.

Result = dict[str, Any]  # As it is sent.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceLimits:
    """What an app allows all tasks together to cost its user. Each task counts in full."""

    total_epsilon: float = 10.0
    delta: float = 1e-6
    allow_no_guarantee: bool = False  # For trials. The device then keeps no limit for such a task.

    def __post_init__(self) -> None:
        if not (self.total_epsilon > 0 and 0 < self.delta < 1):
            raise DeviceError("total_epsilon must be above 0, and delta between 0 and 1")


@dataclasses.dataclass(frozen=True)
class JoinedTask:
    population_name: str
    epsilon: float | None  # As the task states it. None if it has no guarantee.
    delta: float | None
    rounds_joined: int
    evaluations_joined: int


@dataclasses.dataclass(frozen=True)
class Spending:
    epsilon: float  # Of all the tasks that have a guarantee, at `delta`.
    delta: float
    total_epsilon: float
    tasks: tuple[JoinedTask, ...]


@dataclasses.dataclass(frozen=True)
class Invitation:
    population: str
    terms: TaskTerms | None
    phase: str
    round: int
    broadcast: str  # Its address.

    @property
    def key(self) -> str:
        return task_key(self.population, self.terms)


def task_key(population: str, terms: TaskTerms | None) -> str:
    return terms.key if terms else json.dumps(population)


class Declined(Exception):
    """The server asks for what a task's terms do not allow."""


def total_epsilon(costs: Sequence[tuple[float, float, float | None]], delta: float) -> float:
    """Each cost is an ε, a δ and a μ. Those with a μ compose exactly. The others add their ε, and use up their δ."""
    from ..accounting import gaussian  # It imports SciPy.

    mus = [mu for *_, mu in costs if mu is not None]
    left = delta * AGREEMENT_SLACK - sum(each for _, each, mu in costs if mu is None)
    if left <= 0:
        return math.inf
    gaussians = gaussian.epsilon(math.hypot(*mus), min(left, delta)) if mus else 0.0
    return gaussians + sum(epsilon for epsilon, _, mu in costs if mu is None)


def state_home() -> pathlib.Path:
    return pathlib.Path(
        os.environ.get("XDG_STATE_HOME") or pathlib.Path.home() / ".local/state", "task_builder"
    )


def default_state_dir(token: str | None, device_id: str | None) -> pathlib.Path:
    """One for each name that a device signs in under, so that one machine can play several."""
    name = device_id or token or ""
    with contextlib.suppress(ValueError, IndexError, KeyError, TypeError):
        name = str(json.loads(base64.urlsafe_b64decode((token or "").split(".")[1] + "=="))["sub"])
    return state_home() / "devices" / hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]


class Record:
    """Processes may share one. Without a folder it lasts only as long as this object."""

    def __init__(self, folder: pathlib.Path | None, limits: DeviceLimits) -> None:
        self._path, self._limits, self._lock = folder and folder / _FILE, limits, threading.Lock()
        self._memory = None if folder else sqlite3.connect(":memory:", check_same_thread=False)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, contextlib.ExitStack() as stack:
                if self._path:
                    self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    self._path.touch(0o600)
                database = self._memory or stack.enter_context(
                    contextlib.closing(sqlite3.connect(str(self._path), _BUSY_SECONDS))
                )
                ((version,),) = database.execute("PRAGMA user_version")
                if version > FORMAT_VERSION:
                    raise DeviceError(f"a newer task_builder wrote {self._path}; upgrade it")
                if not version:
                    database.executescript(f"{_TABLES} PRAGMA user_version = {FORMAT_VERSION};")
                database.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON;")
                with database:
                    database.execute("BEGIN IMMEDIATE")
                    yield database
        except (OSError, sqlite3.Error) as failure:
            raise DeviceError(
                f"cannot keep the device's privacy record in {self._path}, so it sends nothing: {failure}"
            ) from failure

    def admit(self, population: str, terms: TaskTerms | None) -> None:
        """Raises DeviceError for a task that this device must stay out of.

        A sampled task is counted now: it also spends the privacy of those whom it could have drawn.
        """
        if not terms:
            if not self._limits.allow_no_guarantee:
                raise DeviceError(
                    f"the task of {population!r} states no privacy guarantee, or an earlier release built it; "
                    "for a trial, pass limits=DeviceLimits(allow_no_guarantee=True)"
                )
            return
        with self._transaction() as database:
            self._require_room(database, terms)
            if terms.mu is None:
                self._count(database, terms.key, population, terms)

    def _require_room(self, database: sqlite3.Connection, terms: TaskTerms) -> None:
        counted = {
            key: cost
            for key, *cost in database.execute("SELECT key, epsilon, delta, mu FROM tasks WHERE delta")
        }
        if terms.key in counted or self._limits.total_epsilon == math.inf:
            return
        costs = [*map(tuple, counted.values()), (terms.epsilon, terms.delta, terms.mu)]
        total, most = total_epsilon(costs, self._limits.delta), self._limits.total_epsilon
        if total == math.inf and terms.mu is None:
            raise DeviceError(
                f"the task of {terms.population_name!r} has δ = {terms.delta:.4g}, which with its earlier tasks "
                f"would pass this device's total δ of {self._limits.delta:.4g}"
            )
        if total > most * AGREEMENT_SLACK:
            raise DeviceError(
                f"the task of {terms.population_name!r} would bring this device to ε = {total:.4g} at "
                f"δ = {self._limits.delta:.4g}, over its total of {most:g}"
            )
        if len(costs) > _MOST_TASKS:
            raise DeviceError(f"this device has joined {_MOST_TASKS} tasks, which is the most")

    def _count(
        self, database: sqlite3.Connection, key: str, population: str, terms: TaskTerms | None
    ) -> None:
        cost = (terms.epsilon, terms.delta, terms.mu) if terms else (None, None, None)
        database.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?, ?, ?, ?)", (key, population, *cost))

    def open_phases(self, terms: TaskTerms) -> list[str]:
        """Those in which the device has a participation left."""
        with self._transaction() as database:
            joined = dict(database.execute("SELECT phase, joined FROM phases WHERE key = ?", [terms.key]))
        return [name for name, each in terms.phases.items() if joined.get(name, 0) < each.max_participations]

    def earlier_result(self, invitation: Invitation) -> Result | None:
        """What the device has sent for this very round, or None if it may join it. Raises Declined otherwise."""
        with self._transaction() as database:
            return self._check(database, invitation)

    def commit(self, invitation: Invitation, result: Result) -> Result:
        """Returns what to send, once the round is on disk. Another process may have been first."""
        with self._transaction() as database:
            if earlier := self._check(database, invitation):
                return earlier
            self._count(database, invitation.key, invitation.population, invitation.terms)
            database.execute(
                "INSERT INTO phases VALUES (?, ?, 1, ?, ?, ?) ON CONFLICT (key, phase) DO UPDATE "
                "SET joined = joined + 1, "
                "last_round = excluded.last_round, broadcast = excluded.broadcast, result = excluded.result",
                (
                    invitation.key,
                    invitation.phase,
                    invitation.round,
                    invitation.broadcast,
                    json.dumps(result),
                ),
            )
        return result

    def _check(self, database: sqlite3.Connection, invitation: Invitation) -> Result | None:
        terms, number = invitation.terms, invitation.round
        query = "SELECT joined, last_round, broadcast, result FROM phases WHERE key = ? AND phase = ?"
        row = database.execute(query, (invitation.key, invitation.phase)).fetchone()
        joined, last_round, broadcast, result = row or (0, -math.inf, None, None)
        if result and (last_round, broadcast) == (number, invitation.broadcast):
            return json.loads(result)
        if not terms:
            return None
        self._require_room(database, terms)
        own = terms.phases[invitation.phase]
        if not min(terms.rounds, 1) <= number <= terms.rounds:
            raise Declined(f"the task has {terms.rounds:,} rounds")
        if number < last_round + own.separation:
            raise Declined(f"it has joined round {last_round:,}, and the separation is {own.separation:,}")
        if joined >= own.max_participations:
            raise Declined(f"it has joined {joined:,}, which is the task's most")
        return None

    def forget_results(self, population: str, *, but: str = "") -> None:
        """Of its tasks that are over, which are all but the one of that key. They were made from the device's data."""
        with self._transaction() as database:
            over = "SELECT key FROM tasks WHERE population = ? AND key != ?"
            database.execute(f"UPDATE phases SET result = NULL WHERE key IN ({over})", (population, but))

    def spending(self) -> Spending:
        with self._transaction() as database:
            joined = {
                (key, phase): n for key, phase, n in database.execute("SELECT key, phase, joined FROM phases")
            }
            rows = database.execute(
                "SELECT key, population, epsilon, delta, mu FROM tasks ORDER BY rowid"
            ).fetchall()
        tasks = tuple(
            JoinedTask(name, epsilon, delta, joined.get((key, TRAINING), 0), joined.get((key, EVALUATION), 0))
            for key, name, epsilon, delta, _ in rows
        )
        spent = total_epsilon([row[2:] for row in rows if row[3]], self._limits.delta)
        return Spending(spent, self._limits.delta, self._limits.total_epsilon, tasks)
