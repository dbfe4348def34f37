"""A session with an NVFlare server, whose failures come as diagnostics."""

import contextlib
import dataclasses
import json
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

from nvflare.fuel.flare_api import api_spec
from nvflare.fuel.flare_api.flare_api import Session, new_secure_session

from task_builder.support.diagnostics import TaskBuilderError, error, printable
from task_builder.targets.nvflare.admin.jobs import Job
from task_builder.targets.nvflare.admin.kit import AdminKit
from task_builder.targets.nvflare.job import progress

_CONNECT_SECONDS = 20
_COMMAND_SECONDS = 120  # A command may carry a whole model.
_LONGEST_REASON = 300


class RefusedError(TaskBuilderError):
    """The server answered, and did nothing."""


class DeletedError(TaskBuilderError):
    """A token had made a job, which someone has deleted since."""

    def __init__(self, job_id: str) -> None:
        super().__init__(error(f"job {job_id} has been deleted"))
        self.job_id = job_id


class NoAnswerError(TaskBuilderError):
    """A job that is listed as running did not answer, as when it is starting or ending."""


@dataclasses.dataclass(frozen=True)
class Server:
    kit: AdminKit
    session: Session

    def jobs(self, name: str) -> list[Job]:
        """Those of this name, oldest first."""
        with _explained(self.kit, "list the jobs", rights="view"):
            started = self.session.get_system_info().server_info.start_time
            listed = self.session.list_jobs(detailed=True)
            return [Job.from_meta(meta, started) for meta in listed if meta.get("name") == name]

    def submit(self, folder: pathlib.Path, token: str | None) -> str:
        """Returns the job's id. A token that was sent before gets the job that it made then."""
        with _explained(self.kit, "submit the job", rights="submit_job and byoc"):
            try:
                return printable(self.session.submit_job(str(folder), submit_token=token))
            except api_spec.SubmitTokenJobDeleted as deleted:
                raise DeletedError(printable(str(deleted.job_id))) from deleted

    def ask(self, job: Job, *, with_weights: bool) -> dict[str, Any]:
        """What a running job's `ProgressReporter` says."""
        with _explained(self.kit, f"ask job {job.id} for its progress", rights="app_command"):
            try:
                return self.session.do_app_command(job.id, progress.TOPIC, {"weights": with_weights})
            except (api_spec.JobNotRunning, api_spec.NoReply, api_spec.InternalError) as failure:
                raise NoAnswerError(error(f"job {job.id} does not answer: {_reason(failure)}")) from failure

    def last_answer(self, job: Job) -> dict[str, Any] | None:
        """What it left when the job ended. None if the job's process was killed."""
        with (
            _explained(self.kit, f"download the result of job {job.id}", rights="download_job"),
            tempfile.TemporaryDirectory() as folder,
        ):
            path = pathlib.Path(self.session.download_job_result(job.id, folder), "workspace", progress.FILE)
            return json.loads(path.read_bytes()) if path.exists() else None


@contextlib.contextmanager
def connect(kit: AdminKit) -> Iterator[Server]:
    with _explained(kit, "sign in", rights="view"):
        session = new_secure_session(
            kit.user,
            str(kit.folder),
            timeout=_CONNECT_SECONDS,
            command_timeout=_COMMAND_SECONDS,
            auto_login_max_tries=2,
        )
    try:
        yield Server(kit, session)
    finally:
        with contextlib.suppress(Exception):  # Failing to sign out undoes nothing.
            session.close()


@contextlib.contextmanager
def _explained(kit: AdminKit, action: str, *, rights: str) -> Iterator[None]:
    try:
        yield
    except TaskBuilderError:
        raise
    except Exception as failure:  # NVFlare's exceptions have no base class of their own.
        message = f"cannot {action} on {kit.server}: {_reason(failure)}"
        if isinstance(failure, api_spec.AuthorizationError):
            help = f"the user's role needs {rights} in the server's local/authorization.json"
            raise RefusedError(error(message, help)) from failure
        if isinstance(failure, api_spec.InvalidJobDefinition):
            raise RefusedError(error(message)) from failure
        help = "check that the server is running, and that the kit is whole and was provisioned with it"
        raise TaskBuilderError.of(message, help) from failure


def _reason(failure: Exception) -> str:
    return printable(str(failure)[:_LONGEST_REASON]) or type(failure).__name__
