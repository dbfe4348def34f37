"""Submits a job once, however often the upload is killed and repeated."""

import dataclasses
import pathlib
import secrets
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from task_builder.support.diagnostics import InputError, TaskBuilderError, error
from task_builder.targets.journal import journal_folder, load_entry, locked_folder, save_entry
from task_builder.targets.nvflare.admin.job_folder import JobFolder
from task_builder.targets.nvflare.admin.jobs import Job, State
from task_builder.targets.nvflare.admin.kit import AdminKit

if TYPE_CHECKING:
    from task_builder.targets.nvflare.admin.server import Server

# NVFlare 2.9 fails a submission that has a token and a file larger than this.
LARGEST_FILE_WITH_A_TOKEN = 10 * 1024 * 1024
_REPEAT_HELP = (
    "--allow_repeat submits it again. The server's ledger allows only the rounds that are left; "
    "if the population's folder there is gone, the task starts anew and spends the privacy budget again"
)


@dataclasses.dataclass(frozen=True)
class JournalEntry:
    upload_id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(16))
    unanswered: bool = False  # Whether a job was asked for, and may or may not exist.
    job_id: str = ""


@dataclasses.dataclass(frozen=True)
class Submitted:
    job_id: str
    found: Job | None = None  # If an earlier attempt had made it.
    follows: Job | None = None  # The job that last ran this task.


@dataclasses.dataclass(frozen=True)
class Submission:
    job: JobFolder
    kit: AdminKit
    allow_repeat: bool
    retry_create: bool

    @property
    def _journal(self) -> pathlib.Path:
        return journal_folder(self.job.fingerprint, f"nvflare {self.kit.server}")

    def record(self) -> JournalEntry:
        return (
            load_entry(
                self._journal, lambda f: JournalEntry(str(f["upload_id"]), f["unanswered"], str(f["job_id"]))
            )
            or JournalEntry()
        )

    def submit(self, server: "Server", check: Callable[[Sequence[Job]], None]) -> Submitted:
        """`check` is given the population's jobs before a new one is sent, and may refuse it."""
        with locked_folder(self._journal):
            record, jobs = self.record(), server.jobs(self.job.rules.name)
            # An unfinished upload is finished first, even with allow_repeat: a command must be safe to repeat.
            found = next((job for job in jobs if job.upload_id == record.upload_id), None)
            if record.unanswered and found:
                self._note(JournalEntry(record.upload_id, job_id=found.id))
                return Submitted(found.id, found=found)
            earlier = [job for job in jobs if job.identity == self.job.identity]
            self._refuse_a_second_job(record, jobs, earlier)
            if not record.unanswered:
                check(jobs)
            job_id = self._send(server, record if record.unanswered else JournalEntry(), record)
            return Submitted(job_id, follows=earlier[-1] if earlier else None)

    def _refuse_a_second_job(self, record: JournalEntry, jobs: Sequence[Job], earlier: Sequence[Job]) -> None:
        if any(job.stops for job in earlier):
            help = "change the spec or the model to start a new task, whose privacy cost adds to this one's"
            raise InputError.of("this task was stopped for good on that server", help)
        if active := next((job for job in jobs if job.is_active), None):
            if active in earlier:
                message = f"this task has already been uploaded there: job {active.id} {active.description}"
                raise InputError.of(message, "`build_task status` shows how far it has got")
            raise InputError.of(
                f"job {active.id} has the same name, {self.job.rules.name}, and {active.description}",
                "wait for it to end, abort it, or build with another --population_name",
            )
        if self.allow_repeat or record.unanswered:  # The attempt that went unanswered passed these checks.
            return
        if earlier and earlier[-1].state is State.COMPLETED:
            message = f"this task has already been uploaded there, and job {earlier[-1].id} has completed"
            raise InputError.of(message, f"`build_task status --output` fetches its model. {_REPEAT_HELP}")
        if record.job_id and all(job.id != record.job_id for job in jobs):
            raise _gone(record.job_id)

    def _send(self, server: "Server", attempt: JournalEntry, before: JournalEntry) -> str:
        from task_builder.targets.nvflare.admin.server import DeletedError, RefusedError

        takes_token = all(file.size <= LARGEST_FILE_WITH_A_TOKEN for file in self.job.files.values())
        if attempt.unanswered and not (takes_token or self.retry_create):
            raise TaskBuilderError.of(
                "an earlier upload asked for this job and got no answer, and the server does not list it yet",
                "run the same command again to look for it; "
                "if it is still not found, add --retry_create to ask for it once more",
            )
        with tempfile.TemporaryDirectory() as parent:
            copy = self.job.copy_into(pathlib.Path(parent), attempt.upload_id)
            self._note(JournalEntry(attempt.upload_id, unanswered=True))
            try:
                job_id = server.submit(copy, attempt.upload_id if takes_token else None)
            except DeletedError as deleted:
                self._note(JournalEntry(attempt.upload_id, job_id=deleted.job_id))
                raise _gone(deleted.job_id) from deleted
            except RefusedError:
                self._note(before)
                raise
            except TaskBuilderError as failure:
                help = "run the same command again: it looks for the job, and makes no second one"
                unfinished = error("the upload is unfinished: the job may or may not exist", help)
                raise TaskBuilderError(*failure.diagnostics, unfinished) from failure
        self._note(JournalEntry(attempt.upload_id, job_id=job_id))
        return job_id

    def _note(self, record: JournalEntry) -> None:
        save_entry(self._journal, vars(record))


def _gone(job_id: str) -> InputError:
    return InputError.of(
        f"this bundle has already been uploaded there as job {job_id}, which is gone", _REPEAT_HELP
    )
