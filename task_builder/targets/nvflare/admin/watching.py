"""Keeps uploaded tasks running, by cloning a task's job when that has failed, is lost or lacks a client.

It stores nothing, so it may be killed at any time. It cannot spend a round twice: every job goes on from the ledger.
"""

import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from task_builder.support.diagnostics import TaskBuilderError, printable
from task_builder.targets.nvflare.admin.answers import Answer, answer_of
from task_builder.targets.nvflare.admin.jobs import Job, State
from task_builder.targets.nvflare.admin.kit import AdminKit
from task_builder.targets.nvflare.admin.server import NoAnswerError, Server, connect

_SECONDS_BETWEEN_LOOKS = 3
_SHORTEST_BACKOFF, _LONGEST_BACKOFF = 2, 3600
_STARTING_SECONDS = 10  # For a client to list a job that has just started.
_ENDING_SECONDS = 60  # After which a job that is listed as running, and has no process, counts as lost.


@dataclasses.dataclass(frozen=True)
class Watched:
    """A population's newest task."""

    job: Job
    jobs: int  # That the task has had.
    answer: Answer | None  # The newest that any of them gave.


class Watcher:
    def __init__(self, kit: AdminKit, notify: Callable[[str], None]) -> None:
        self._kit, self._notify = kit, notify
        # By population, as of the last look. Empty while the server is away.
        self.tasks: dict[str, Watched] = {}
        self.is_connected = False
        self._answers: dict[tuple[str, str], Answer] = {}  # By population and identity.
        self._left: dict[str, Answer | None] = {}  # By the id of a job that has ended.
        self._since: dict[tuple[str, str], float] = {}  # When something about a job was first seen.
        self._told: set[tuple[str, str]] = set()  # A finished task, and a leaf that it was cloned for.
        self._said: dict[str, str] = {}

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                with connect(self._kit) as server:
                    self._say("", f"watching {self._kit.server}")
                    while not stop.is_set():
                        self.look(server)
                        stop.wait(_SECONDS_BETWEEN_LOOKS)
            except TaskBuilderError as failure:
                self.tasks, self.is_connected = {}, False
                self._say("", f"{failure.diagnostics[0].message}; trying again")
                stop.wait(_SECONDS_BETWEEN_LOOKS)

    def look(self, server: Server) -> None:
        populations: dict[str, list[Job]] = {}
        for job in server.jobs():
            populations.setdefault(job.name, []).append(job)
        clients, tasks = server.clients(), {}
        for name, listed in populations.items():
            # Stopping an earlier task does not make it the newest.
            ranked = sorted((job for job in listed if job.identity), key=lambda job: not job.stops)
            newest = ranked[-1] if ranked else None
            if not (newest and newest.is_watched):
                continue
            jobs = [job for job in listed if job.identity == newest.identity]
            try:
                self._keep_running(server, jobs, listed, clients)
            except NoAnswerError:  # It is starting or ending.
                pass
            except TaskBuilderError as failure:  # One task's trouble must not leave the others unwatched.
                self._say(name, failure.diagnostics[0].message)
            current = next((job for job in jobs if job.state is State.RUNNING), jobs[-1])
            tasks[name] = Watched(current, len(jobs), self._answers.get((name, newest.identity)))
        self.tasks, self.is_connected = tasks, True

    def _keep_running(
        self, server: Server, jobs: Sequence[Job], listed: Sequence[Job], clients: Mapping[str, set[str]]
    ) -> None:
        is_stopped = any(job.stops for job in jobs)
        if active := [job for job in listed if self._is_active(job)]:
            for job in active:
                if job in jobs and job.state is State.RUNNING:
                    self._follow(server, job, jobs, clients, is_stopped)
            return
        last = jobs[-1]
        answer = self._last_answer(server, last)
        if answer and answer.is_over:
            self._tell_leaves(server, answer, jobs, clients)
        elif is_stopped:
            self._say(last.name, "the task was stopped; run `build_task stop` again to close its ledger")
        elif answer and answer.is_refused:
            self._say(last.name, f"job {last.id} was refused, and is not submitted again: {answer.failure}")
        else:
            why = f": {answer.failure}" if answer and answer.failure else ""
            backoff = self._backoff(jobs)
            self._say(last.name, f"job {last.id} {last.description}{why}; the next follows in {backoff:,} s")
            if self._has_lasted(last, "ended", backoff) and clients:
                self._clone(server, jobs)

    def _is_active(self, job: Job) -> bool:
        if job.state is State.RUNNING and not job.has_process:
            return not self._has_lasted(job, "ending", _ENDING_SECONDS)
        return job.is_active

    def _follow(
        self, server: Server, job: Job, jobs: Sequence[Job], clients: Mapping[str, set[str]], is_stopped: bool
    ) -> None:
        answer = self._note(answer_of(server, job))
        if not answer or answer.is_over or job.stops:
            return
        lacking = sorted(
            name for name, ids in clients.items() if job.id not in ids and name not in job.refused_by
        )
        if is_stopped:  # It was cloned just as `stop` came.
            server.abort(job)
        elif not lacking:
            self._since.pop((job.id, "lacking"), None)
            self._say(job.name, f"job {job.id} is running")
        elif self._has_lasted(job, "lacking", max(_STARTING_SECONDS, self._backoff(jobs))):
            self._say(job.name, f"job {job.id} lacks {', '.join(lacking)}, and ends after its open round")
            server.ask(job, with_weights=False, leave=True)

    def _tell_leaves(
        self, server: Server, answer: Answer, jobs: Sequence[Job], clients: Mapping[str, set[str]]
    ) -> None:
        """A leaf that was away at the end would tell its devices to wait for ever."""
        job, told = answer.job, answer.activity.told if answer.activity else None
        self._say(job.name, "the task is over")
        untold = {
            (job.identity, name) for name in clients if told is not None and name not in told
        } - self._told
        if untold and self._has_lasted(job, "ended", _STARTING_SECONDS):
            self._told |= untold
            self._clone(server, jobs)

    def _last_answer(self, server: Server, job: Job) -> Answer | None:
        if job.id not in self._left:  # It comes with the job's whole workspace.
            has_left_one = job.has_started and job.state is not State.RUNNING
            self._left[job.id] = self._note(answer_of(server, job)) if has_left_one else None
        return self._left[job.id]

    def _note(self, answer: Answer | None) -> Answer | None:
        if answer and answer.progress:
            answer = dataclasses.replace(
                answer, progress=dataclasses.replace(answer.progress, records=[], weights="")
            )
            self._answers[answer.job.name, answer.job.identity] = answer
        return answer

    def _backoff(self, jobs: Sequence[Job]) -> int:
        """It doubles with each job since the last round that was applied."""
        answer = self._answers.get((jobs[-1].name, jobs[-1].identity))
        last_round_at = (answer and answer.progress and answer.progress.last_round_at) or 0
        fruitless = sum(job.submitted > last_round_at for job in jobs)
        return min(_SHORTEST_BACKOFF << fruitless, _LONGEST_BACKOFF)

    def _clone(self, server: Server, jobs: Sequence[Job]) -> None:
        """Always from an upload, which has the label. A clone of the job that stops a task would not stop it."""
        if uploads := [job for job in jobs if job.upload_id and not job.stops]:
            self._say(uploads[-1].name, f"submitted job {server.clone(uploads[-1])}")

    def _has_lasted(self, job: Job, what: str, seconds: float) -> bool:
        return time.monotonic() >= self._since.setdefault((job.id, what), time.monotonic()) + seconds

    def _say(self, population: str, news: str) -> None:
        if self._said.get(population) != news:
            self._said[population] = news
            self._notify(printable(f"{population}: {news}" if population else news))
