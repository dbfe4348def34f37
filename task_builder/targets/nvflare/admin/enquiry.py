"""Finds a task's job on a server, and gets its progress and its population's account."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import tenacity

from task_builder.runtime.server.activity import Activity
from task_builder.runtime.server.population import Population
from task_builder.support.diagnostics import Diagnostic, InputError, TaskBuilderError, warning
from task_builder.targets.nvflare.admin.answers import Answer, answer_of
from task_builder.targets.nvflare.admin.job_folder import JobFolder
from task_builder.targets.nvflare.admin.jobs import Job, State
from task_builder.targets.nvflare.admin.kit import AdminKit
from task_builder.targets.nvflare.admin.server import NoAnswerError, Server, connect
from task_builder.targets.nvflare.job.progress import Progress

_PATIENCE_SECONDS = 60  # For a job that is starting or ending.

_Answers = Callable[[Job], Answer | None]
_patiently = tenacity.retry(
    retry=tenacity.retry_if_exception_type(NoAnswerError),
    wait=tenacity.wait_fixed(1),
    stop=tenacity.stop_after_delay(_PATIENCE_SECONDS),
    reraise=True,
)


@dataclasses.dataclass(frozen=True)
class Found:
    job: Job
    progress: Progress | None
    notes: tuple[Diagnostic, ...]
    population: Population | None = None
    activity: Activity | None = None  # Of a running job.
    is_stopped: bool = False  # For good, though the ledger may not know yet.

    @property
    def state(self) -> str:
        """NVFlare's is of the job. It may be running while nothing serves, or have failed after the last round."""
        if not self.job.is_active and self.progress and self.progress.is_finished:
            return State.COMPLETED.value
        if self.is_stopped:
            return State.STOPPED.value
        if self.activity and self.activity.waits_for and self.activity.serving == []:
            return "stalled" if self.activity.silent else State.WAITING.value
        return self.job.state.value

    @property
    def description(self) -> str:
        if self.state == State.COMPLETED:
            return "has completed"
        if self.is_stopped:
            return "was stopped for good"
        return (
            "is stalled: its job runs, and no leaf serves"
            if self.state == "stalled"
            else self.job.description
        )


def enquire(kit: AdminKit, folder: JobFolder, *, with_weights: bool) -> Found:
    with connect(kit) as server:
        return _enquire(server, folder, with_weights)


def enquire_all(kit: AdminKit) -> list[Found]:
    """Each task that `upload` has submitted."""
    with connect(kit) as server:
        return _enquire_all(server)


@_patiently
def _enquire(server: Server, folder: JobFolder, with_weights: bool) -> Found:
    # One that was submitted by hand has no identity here, so its answer must show it.
    listed = server.jobs(folder.rules.name)
    jobs = [job for job in listed if job.identity in (folder.identity, "")]
    if not jobs:
        message = f"{server.kit.server} has no job of this bundle's task"
        raise InputError.of(message, "submit it with `build_task upload`, or give the bundle that was")
    answers = functools.cache(functools.partial(answer_of, server, with_weights=with_weights))
    found = _latest(answers, folder, jobs)
    return _with_account(found, answers, listed) if found.progress and folder.rules.terms else found


@_patiently
def _enquire_all(server: Server) -> list[Found]:
    listed, answers = server.jobs(), functools.cache(functools.partial(answer_of, server))
    tasks: dict[tuple[str, str], list[Job]] = {}
    for job in listed:
        if job.identity:
            tasks.setdefault((job.name, job.identity), []).append(job)
    return [
        _with_account(_latest(answers, None, jobs), answers, [job for job in listed if job.name == name])
        for (name, _), jobs in tasks.items()
    ]


def _with_account(found: Found, answers: _Answers, jobs: Sequence[Job]) -> Found:
    population, notes = _newest_account(answers, jobs)
    return dataclasses.replace(found, population=population, notes=(*found.notes, *notes))


def last_account(server: Server, jobs: Sequence[Job]) -> tuple[Population, list[Diagnostic]]:
    """As the newest of a population's jobs that reported it saw it, and a warning if a newer one did not."""
    return _newest_account(functools.partial(answer_of, server), jobs)


def _newest_account(answers: _Answers, jobs: Sequence[Job]) -> tuple[Population, list[Diagnostic]]:
    notes: list[Diagnostic] = []
    started = sorted((job for job in jobs if job.has_started), key=lambda job: job.state is State.RUNNING)
    for job in reversed(started):
        why = f"job {job.id} left no account of it"
        try:
            if (answer := answers(job)) and (population := answer.population()):
                return population, notes[:1]
        except TaskBuilderError as failure:  # As when the job is another user's.
            why = failure.diagnostics[0].message
        help = "the server still stops a job that would pass the population's total"
        notes.append(warning(f"the population may have spent more than is known here: {why}", help))
    return Population(), notes[:1]


def _latest(answers: _Answers, folder: JobFolder | None, jobs: list[Job]) -> Found:
    jobs = sorted(jobs, key=lambda job: job.state is State.RUNNING)
    unknown = functools.partial(Found, jobs[-1], None, is_stopped=any(job.stops for job in jobs))
    # A job that never started has left the ledger as it was.
    last_run = next((job for job in reversed(jobs) if job.has_started), None)
    if not last_run:
        help = "NVFlare starts a job once enough clients are connected; `nvflare job meta` shows its attempts"
        return unknown((warning("no job of this task has started", help),))
    if folder and not folder.reports_progress:
        return unknown((warning("an earlier release built this job, which reports nothing"),))
    if (answer := answers(last_run)) is None:
        message = f"job {last_run.id} left no account of its rounds; the next job reads it from the ledger"
        return unknown((warning(message),))
    progress = answer.progress
    if folder and progress and progress.identity != folder.rules.identity and len(jobs) > 1:
        # Such as a rebuild that the ledger refused. It must not hide the task's own jobs.
        return _latest(answers, folder, [job for job in jobs if job is not last_run])
    if (
        folder
        and progress
        and (progress.identity, progress.noise) != (folder.rules.identity, folder.rules.noise)
    ):
        message = f"job {last_run.id} has this task's name, but another model, spec or noise than this bundle"
        raise InputError.of(message, "give the bundle that began the task")
    found = unknown((warning(f"job {last_run.id} says: {answer.failure}"),) if answer.failure else ())
    return dataclasses.replace(
        found,
        progress=progress,
        activity=answer.activity if last_run.state is State.RUNNING else None,
        is_stopped=found.is_stopped or bool(progress and progress.is_stopped),
    )
