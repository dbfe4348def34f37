"""The server's component that `status`, `watch` and `stop` talk to."""

import contextlib
import dataclasses
import json
import pathlib
import time
from collections.abc import Callable
from typing import Any, Protocol

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext

from ....runtime.files import locked, write_private
from ....runtime.server import layout
from ....runtime.server.activity import Activity
from ....runtime.server.errors import JobError, PopulationBusy, Refused, TaskOver
from ....runtime.server.ledger_file import read_account
from ....runtime.server.rules import Rules
from . import progress
from .settings import LABEL, Settings
from .workspace import (
    assets_of,
    certificate_ends,
    drop_message_statistics,
    kit_of,
    server_dir_of,
    settings_of,
)

ID = "progress"  # The component's.
_BEGUN = "task_builder_begun"  # In the server's kit: an empty file for each task that has had a ledger.
_STOP_SECONDS = 60  # For the task's running job to end.


class Rounds(Protocol):
    def activity(self) -> Activity: ...

    def leave(self) -> None:
        """Has the job end soon, between two rounds if it can."""


@dataclasses.dataclass(frozen=True)
class ServerJob:
    assets: pathlib.Path
    server_dir: pathlib.Path
    kit: pathlib.Path
    settings: Settings
    stops: bool  # It was submitted only to stop its task.
    is_clone: bool  # As the jobs of `watch` are.

    @classmethod
    def of(cls, fl_ctx: FLContext) -> "ServerJob":
        meta = fl_ctx.get_prop(FLContextKey.JOB_META) or {}
        stops, is_clone = meta.get(LABEL, {}).get("stops", False), "cloned_from" in meta
        return cls(
            assets_of(fl_ctx), server_dir_of(fl_ctx), kit_of(fl_ctx), settings_of(fl_ctx), stops, is_clone
        )


def reporter_of(fl_ctx: FLContext) -> "ProgressReporter":
    return fl_ctx.get_engine().get_component(ID)


class ProgressReporter(FLComponent):
    """Answers an app command while the job runs, and leaves its last answer in the job's workspace."""

    def __init__(self) -> None:
        super().__init__()
        self._failure = ""
        self._is_refused = False
        self._rounds: Rounds | None = None

    def run(self, job: ServerJob, rounds: Rounds, run_rounds: Callable[[], None]) -> None:
        """Raises JobError if the job has failed."""
        self._rounds, rules = rounds, Rules.load(job.assets)
        try:
            _open_ledger_once(job, rules)
            run_rounds()
        except Refused as refusal:
            self._is_refused = True
            if not (isinstance(refusal, TaskOver) and (job.stops or job.is_clone)):
                raise

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            fl_ctx.get_engine().register_app_command(progress.TOPIC, self._on_command)
        elif event_type == EventType.FATAL_SYSTEM_ERROR:
            self._failure = self._failure or str(fl_ctx.get_prop(FLContextKey.EVENT_DATA))
        elif event_type == EventType.END_RUN:
            drop_message_statistics()
            answer = self._answer(fl_ctx, with_weights=True, is_last=True)
            folder = fl_ctx.get_workspace().get_run_dir(fl_ctx.get_job_id())
            write_private(pathlib.Path(folder, progress.FILE), json.dumps(answer).encode())

    def _on_command(self, topic: str, request: dict[str, bool], fl_ctx: FLContext) -> dict[str, Any]:
        if self._rounds and request.get("leave"):
            self._rounds.leave()
        return self._answer(fl_ctx, with_weights=request["weights"], is_last=False)

    def _answer(self, fl_ctx: FLContext, *, with_weights: bool, is_last: bool) -> dict[str, Any]:
        rules = Rules.load(assets_of(fl_ctx))
        activity = self._rounds.activity() if self._rounds else Activity("the job to start")
        certificates = {**activity.certificates, "the server": certificate_ends(kit_of(fl_ctx))}
        answer: dict[str, Any] = {
            "format_version": progress.FORMAT_VERSION,
            "failure": self._failure,
            "is_refused": self._is_refused,
            "activity": vars(activity) | {"certificates": certificates},
        }
        try:
            server_dir = server_dir_of(fl_ctx)
            if is_last:
                progress.wait_until_closed(server_dir, rules)
            found = progress.read_progress(server_dir, rules, with_weights=with_weights)
        except (JobError, OSError) as failure:
            return answer | {"failure": self._failure or str(failure)}
        folder = server_dir / rules.name
        answer["progress"] = dataclasses.asdict(found)
        # The progress is worth having without it. If another job has the population, this word would soon be stale.
        with contextlib.suppress(JobError, OSError), locked(folder) if is_last else contextlib.nullcontext():
            answer["population"] = json.dumps(dataclasses.asdict(read_account(folder)))
        return answer


def _open_ledger_once(job: ServerJob, rules: Rules) -> None:
    """Before the rounds do: to stop the task, or to note in a second place that it has a ledger."""
    from ....runtime.server.ledger import open_ledger  # Imports TensorFlow.

    folder, begun = (
        layout.task_folder(job.server_dir, rules),
        job.kit / _BEGUN / f"{rules.name}-{rules.identity}",
    )
    if job.is_clone and begun.exists() and not folder.exists():
        raise Refused(
            f"{folder} is gone, so this job would spend the task's budget again; restore it. "
            "To start anew on purpose, use `build_task upload`"
        )
    deadline = time.monotonic() + (_STOP_SECONDS if job.stops else 0)
    while True:
        try:
            with open_ledger(job.server_dir, rules) as ledger:
                if job.stops and (ledger.owes_evaluation or not ledger.is_finished):
                    ledger.stop()
            break
        except PopulationBusy:
            if time.monotonic() >= deadline:
                raise
            time.sleep(1)
    begun.parent.mkdir(exist_ok=True)
    begun.touch()
