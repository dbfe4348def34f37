"""Ends a task for good, with one more job, which closes the ledger and tells the leaves.

That job stays on the server's list with its label, so `watch` and `upload` respect it wherever they run.
"""

import contextlib
import pathlib
import secrets
import tempfile
import time
from collections.abc import Callable

from task_builder.support.diagnostics import InputError, TaskBuilderError
from task_builder.targets.nvflare.admin.answers import Answer, answer_of
from task_builder.targets.nvflare.admin.job_folder import JobFolder
from task_builder.targets.nvflare.admin.jobs import Job, State
from task_builder.targets.nvflare.admin.server import Server

_PATIENCE_SECONDS = 180
_AGAIN = "`watch` no longer submits the task. Run this command again to close its ledger"


def stop_task(server: Server, folder: JobFolder, progress: Callable[[str], None]) -> Answer:
    """Returns the last answer of the task's last job."""

    def listed() -> list[Job]:
        return [job for job in server.jobs(folder.rules.name) if job.identity == folder.identity]

    if not (jobs := listed()):
        message = f"{server.kit.server} has no uploaded job of this bundle's task"
        raise InputError.of(message, "give the bundle that was uploaded")
    if not folder.can_be_watched:
        help = "`watch` leaves it alone, so `nvflare job abort` ends it"
        raise InputError.of("an earlier release built this job, which cannot be stopped for good", help)
    last = jobs[-1]
    if not last.is_active and last.has_started and (answer := answer_of(server, last)) and answer.is_over:
        return answer
    if not (closing := next((job.id for job in jobs if job.stops and job.is_active), None)):
        with tempfile.TemporaryDirectory() as parent:
            closing = server.submit(
                folder.copy_into(pathlib.Path(parent), secrets.token_hex(16), stops=True), None
            )
    progress(f"Waiting for job {closing} to close the task's ledger")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        jobs = listed()
        for job in jobs:
            if job.is_active and not job.stops:
                with contextlib.suppress(TaskBuilderError):  # It is starting or ending, and is tried again.
                    server.abort(job)
        last = next(job for job in jobs if job.id == closing)
        if not last.is_active:
            break
        if time.monotonic() > deadline:
            needs = ", as it needs a connected client" if last.state is State.WAITING else ""
            raise TaskBuilderError.of(f"job {closing} {last.description}{needs}", _AGAIN)
        time.sleep(1)
    answer = answer_of(server, last) if last.has_started else None
    if not (answer and answer.is_over):
        why = f": {answer.failure}" if answer and answer.failure else ""
        raise TaskBuilderError.of(f"job {closing} {last.description}{why}", _AGAIN)
    return answer
