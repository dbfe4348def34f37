"""A job as the server lists it."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from task_builder.support.diagnostics import shortened
from task_builder.targets.nvflare.job.settings import LABEL


class State(enum.StrEnum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    COMPLETED = enum.auto()
    STOPPED = enum.auto()  # It failed, was aborted, or could not be scheduled.
    LOST = enum.auto()  # The server went down under it.


@dataclasses.dataclass(frozen=True)
class Job:
    id: str
    state: State
    status: str  # NVFlare's word, such as FINISHED:ABORTED.
    has_started: bool
    # These two are empty unless `upload` submitted it. A clone of such a job has the first.
    identity: str
    upload_id: str
    name: str = ""
    submitted: float = 0.0  # By the server's clock.
    is_watched: bool = False  # Whether `watch` may clone it.
    stops: bool = False  # `stop` submitted it.
    # At the server. NVFlare lists a job as running until each client has said goodbye.
    has_process: bool = False
    refused_by: frozenset[str] = frozenset()  # The clients that would not have it.

    @classmethod
    def from_meta(
        cls, meta: Mapping[str, Any], server_started: float, original: Mapping[str, Any], has_process: bool
    ) -> "Job":
        """`original` is the meta of the job that it is a clone of, or its own. NVFlare drops a clone's label."""
        status, label, inherited = str(meta["status"]), meta.get(LABEL, {}), original.get(LABEL, {})
        outcomes = (str(line).partition(": ") for line in meta.get("job_deploy_detail") or ())
        if status.startswith("FINISHED:"):
            state = State.COMPLETED if status == "FINISHED:COMPLETED" else State.STOPPED
        # A server that starts again neither resumes such a job nor ever changes its status.
        elif status in ("DISPATCHED", "RUNNING") and 0 < meta.get("last_schedule_time", 0) < server_started:
            state = State.LOST
        else:
            state = State.RUNNING if status == "RUNNING" else State.WAITING
        return cls(
            id=shortened(str(meta["job_id"])),
            state=state,
            status=shortened(status),
            has_started=bool(meta.get("start_time")) or state is State.LOST,
            identity=inherited.get("identity", ""),
            upload_id=label.get("upload_id", ""),
            name=str(meta.get("name")),
            submitted=float(meta.get("submit_time", 0)),
            is_watched=bool(inherited.get("watch")),
            stops=bool(label.get("stops")),
            has_process=has_process,
            refused_by=frozenset(name for name, _, how in outcomes if not how.startswith(("OK", "no reply"))),
        )

    @property
    def is_active(self) -> bool:
        return self.state in (State.WAITING, State.RUNNING)

    @property
    def description(self) -> str:
        return {
            State.WAITING: "is waiting to start",
            State.RUNNING: "is running",
            State.COMPLETED: "has completed",
            State.STOPPED: f"stopped as {self.status}",
            State.LOST: "was lost when the server went down",
        }[self.state]
