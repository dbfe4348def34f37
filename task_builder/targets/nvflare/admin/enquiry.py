"""Finds a task's job on a server, and gets its progress."""

import dataclasses
from typing import Any

import tenacity

from task_builder.diagnostics import Diagnostic, InputError, TaskBuilderError, error, warning
from task_builder.diagnostics.wording import printable
from task_builder.targets.nvflare.admin.job_folder import JobFolder
from task_builder.targets.nvflare.admin.jobs import Job, State
from task_builder.targets.nvflare.admin.kit import AdminKit
from task_builder.targets.nvflare.admin.server import NoAnswerError, Server, connect
from task_builder.targets.nvflare.job.progress import FORMAT_VERSION, Progress

_PATIENCE_SECONDS = 60  # For a job that is starting or ending.
_LONGEST_FAILURE = 1000


@dataclasses.dataclass(frozen=True)
class Found:
    job: Job
    progress: Progress | None
    notes: tuple[Diagnostic, ...]


def enquire(kit: AdminKit, folder: JobFolder, *, with_weights: bool) -> Found:
    with connect(kit) as server:
        return _enquire(server, folder, with_weights)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(NoAnswerError),
    wait=tenacity.wait_fixed(1),
    stop=tenacity.stop_after_delay(_PATIENCE_SECONDS),
    reraise=True,
)
def _enquire(server: Server, folder: JobFolder, with_weights: bool) -> Found:
    # One that was submitted by hand has no identity here, so its answer must show it.
    jobs = [job for job in server.jobs(folder.rules.name) if job.identity in (folder.identity, "")]
    if not jobs:
        message = f"{server.kit.server} has no job of this bundle's task"
        raise InputError(error(message, "submit it with `build_task upload`, or give the bundle that was"))
    jobs.sort(key=lambda job: job.state is State.RUNNING)
    return _latest(server, folder, jobs, with_weights)


def _latest(server: Server, folder: JobFolder, jobs: list[Job], with_weights: bool) -> Found:
    current = jobs[-1]
    # A job that never started has left the ledger as it was.
    last_run = next((job for job in reversed(jobs) if job.has_started), None)
    if not last_run:
        help = "NVFlare starts a job once enough clients are connected; `nvflare job meta` shows its attempts"
        return Found(current, None, (warning("no job of this task has started", help),))
    if not folder.reports_progress:
        return Found(current, None, (warning("an earlier release built this job, which reports nothing"),))
    answer = None
    if last_run.state is State.RUNNING:
        answer = server.ask(last_run, with_weights=with_weights)
    elif last_run.state is not State.LOST:
        answer = server.last_answer(last_run)
    if answer is None:
        message = f"job {last_run.id} left no account of its rounds; the next job reads it from the ledger"
        return Found(current, None, (warning(message),))
    progress, failure = _read(answer, last_run)
    if progress and progress.identity != folder.rules.identity and len(jobs) > 1:
        # Such as a rebuild that the ledger refused. It must not hide the task's own jobs.
        return _latest(server, folder, [job for job in jobs if job is not last_run], with_weights)
    if progress and (progress.identity, progress.noise) != (folder.rules.identity, folder.rules.noise):
        message = f"job {last_run.id} has this task's name, but another model, spec or noise than this bundle"
        raise InputError(error(message, "give the bundle that began the task"))
    notes = (warning(f"job {last_run.id} says: {printable(failure[:_LONGEST_FAILURE])}"),) if failure else ()
    return Found(current, progress, notes)


def _read(answer: dict[str, Any], job: Job) -> tuple[Progress | None, str]:
    try:
        if answer["format_version"] > FORMAT_VERSION:
            raise InputError(error(f"a newer task_builder built job {job.id}", "upgrade task_builder"))
        return Progress(**answer["progress"]) if "progress" in answer else None, str(answer["failure"])
    except (KeyError, TypeError):
        raise TaskBuilderError(error(f"job {job.id} gave an answer that is not its progress")) from None
