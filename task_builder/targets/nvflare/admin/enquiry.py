"""Finds a task's job on a server, and gets its progress and its population's account."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import tenacity

from task_builder.runtime.server.population import Population
from task_builder.runtime.stored import NewerFormatError, require_readable
from task_builder.support.diagnostics import Diagnostic, InputError, TaskBuilderError, printable, warning
from task_builder.targets.nvflare.admin.job_folder import JobFolder
from task_builder.targets.nvflare.admin.jobs import Job, State
from task_builder.targets.nvflare.admin.kit import AdminKit
from task_builder.targets.nvflare.admin.server import NoAnswerError, Server, connect
from task_builder.targets.nvflare.job.progress import FORMAT_VERSION, Progress

_PATIENCE_SECONDS = 60  # For a job that is starting or ending.
_LONGEST_FAILURE = 1000

_Answers = Callable[[Job], dict[str, Any] | None]


@dataclasses.dataclass(frozen=True)
class Found:
    job: Job
    progress: Progress | None
    notes: tuple[Diagnostic, ...]
    population: Population | None = None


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
    listed = server.jobs(folder.rules.name)
    jobs = [job for job in listed if job.identity in (folder.identity, "")]
    if not jobs:
        message = f"{server.kit.server} has no job of this bundle's task"
        raise InputError.of(message, "submit it with `build_task upload`, or give the bundle that was")
    jobs.sort(key=lambda job: job.state is State.RUNNING)
    answers = functools.cache(functools.partial(_answer, server, with_weights=with_weights))
    found = _latest(answers, folder, jobs)
    if not (found.progress and folder.rules.terms):
        return found
    population, notes = _newest_account(answers, listed)
    return dataclasses.replace(found, population=population, notes=(*found.notes, *notes))


def last_account(server: Server, jobs: Sequence[Job]) -> tuple[Population, list[Diagnostic]]:
    """As the newest of a population's jobs that reported it saw it, and a warning if a newer one did not."""
    return _newest_account(functools.partial(_answer, server, with_weights=False), jobs)


def _newest_account(answers: _Answers, jobs: Sequence[Job]) -> tuple[Population, list[Diagnostic]]:
    notes: list[Diagnostic] = []
    started = sorted((job for job in jobs if job.has_started), key=lambda job: job.state is State.RUNNING)
    for job in reversed(started):
        why = f"job {job.id} left no account of it"
        try:
            if "population" in (answer := answers(job) or {}):
                _read(answer, job)
                return Population.from_json(json.loads(answer["population"])), notes[:1]
        except TaskBuilderError as failure:  # As when the job is another user's.
            why = failure.diagnostics[0].message
        except (ValueError, KeyError, TypeError, AttributeError):
            why = f"job {job.id} left a damaged account of it"
        help = "the server still stops a job that would pass the population's total"
        notes.append(warning(f"the population may have spent more than is known here: {why}", help))
    return Population(), notes[:1]


def _answer(server: Server, job: Job, *, with_weights: bool) -> dict[str, Any] | None:
    if job.state is State.RUNNING:
        return server.ask(job, with_weights=with_weights)
    return None if job.state is State.LOST else server.last_answer(job)


def _latest(answers: _Answers, folder: JobFolder, jobs: list[Job]) -> Found:
    current = jobs[-1]
    # A job that never started has left the ledger as it was.
    last_run = next((job for job in reversed(jobs) if job.has_started), None)
    if not last_run:
        help = "NVFlare starts a job once enough clients are connected; `nvflare job meta` shows its attempts"
        return Found(current, None, (warning("no job of this task has started", help),))
    if not folder.reports_progress:
        return Found(current, None, (warning("an earlier release built this job, which reports nothing"),))
    if (answer := answers(last_run)) is None:
        message = f"job {last_run.id} left no account of its rounds; the next job reads it from the ledger"
        return Found(current, None, (warning(message),))
    progress, failure = _read(answer, last_run)
    if progress and progress.identity != folder.rules.identity and len(jobs) > 1:
        # Such as a rebuild that the ledger refused. It must not hide the task's own jobs.
        return _latest(answers, folder, [job for job in jobs if job is not last_run])
    if progress and (progress.identity, progress.noise) != (folder.rules.identity, folder.rules.noise):
        message = f"job {last_run.id} has this task's name, but another model, spec or noise than this bundle"
        raise InputError.of(message, "give the bundle that began the task")
    notes = (warning(f"job {last_run.id} says: {printable(failure[:_LONGEST_FAILURE])}"),) if failure else ()
    return Found(current, progress, notes)


def _read(answer: dict[str, Any], job: Job) -> tuple[Progress | None, str]:
    try:
        require_readable(answer["format_version"], FORMAT_VERSION)
        return Progress(**answer["progress"]) if "progress" in answer else None, str(answer["failure"])
    except NewerFormatError:
        raise InputError.of(f"a newer task_builder built job {job.id}", "upgrade task_builder") from None
    except (KeyError, TypeError):
        raise TaskBuilderError.of(f"job {job.id} gave an answer that is not its progress") from None
