"""A session with an NVFlare server, whose failures come as diagnostics."""

import contextlib
import dataclasses
import json
import logging
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

from nvflare.fuel.flare_api import api_spec
from nvflare.fuel.flare_api.flare_api import Session, new_secure_session
from nvflare.fuel.hci.client import api as admin_api

from task_builder.support.diagnostics import TaskBuilderError, error, printable
from task_builder.targets.nvflare.admin.jobs import Job
from task_builder.targets.nvflare.admin.kit import AdminKit
from task_builder.targets.nvflare.job import progress

_CONNECT_SECONDS = 20
_COMMAND_SECONDS = 120  # A command may carry a whole model.
_CLIENT_SECONDS = 5  # The server waits as long as it may for a client that dies while it is asked.
_LONGEST_REASON = 300

# NVFlare prints on standard output as it connects. Redirecting that would also take other threads' output.
admin_api._print_hci_message = logging.getLogger(__name__).info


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

    def jobs(self, name: str | None = None) -> list[Job]:
        """Those of this name, or all, oldest first."""
        with _explained(self.kit, "list the jobs", rights="view"):
            listed = {meta["job_id"]: meta for meta in self.session.list_jobs(detailed=True)}
            system = self.session.get_system_info()
            started, running = system.server_info.start_time, {job.job_id for job in system.job_info}
            return [
                Job.from_meta(meta, started, listed.get(meta.get("cloned_from"), meta), key in running)
                for key, meta in listed.items()
                if name in (None, meta.get("name"))
            ]

    def clients(self) -> dict[str, set[str]]:
        """Each client that answers now, with the ids of the jobs that it runs."""
        with _explained(self.kit, "ask the clients for their jobs", rights="view"):
            if not self.session.get_connected_client_list():
                return {}
            found: dict[str, set[str]] = {}
            self.session.set_timeout(_CLIENT_SECONDS)
            rows = self.session.get_client_job_status()
            self.session.set_timeout(_COMMAND_SECONDS)
            for row in rows or ():
                if row["status"] not in ("no_reply", "error"):
                    found.setdefault(row["client_name"], set()).update(filter(None, [row.get("job_id")]))
            return found

    def clone(self, job: Job) -> str:
        """The one way to run a job again without its folder that also works for a lost one."""
        with _explained(self.kit, f"submit job {job.id} again", rights="clone_job and byoc"):
            return printable(self.session.clone_job(job.id))

    def abort(self, job: Job) -> None:
        with _explained(self.kit, f"abort job {job.id}", rights="abort_job"):
            self.session.abort_job(job.id)

    def submit(self, folder: pathlib.Path, token: str | None) -> str:
        """Returns the job's id. A token that was sent before gets the job that it made then."""
        with _explained(self.kit, "submit the job", rights="submit_job and byoc"):
            try:
                return printable(self.session.submit_job(str(folder), submit_token=token))
            except api_spec.SubmitTokenJobDeleted as deleted:
                raise DeletedError(printable(str(deleted.job_id))) from deleted

    def ask(self, job: Job, *, with_weights: bool, leave: bool = False) -> dict[str, Any]:
        """What a running job's `ProgressReporter` says. With `leave`, the job ends after its open round."""
        with _explained(self.kit, f"ask job {job.id} for its progress", rights="app_command"):
            try:
                return self.session.do_app_command(
                    job.id, progress.TOPIC, {"weights": with_weights, "leave": leave}
                )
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
    close = session.api.close  # Signing out would wait for a server that may be gone.
    try:
        yield Server(kit, session)
        close = session.close
    finally:
        with contextlib.suppress(Exception):  # Failing to sign out undoes nothing.
            close()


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
