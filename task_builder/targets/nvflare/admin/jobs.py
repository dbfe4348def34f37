"""A job as the server lists it."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from task_builder.support.diagnostics import shortened
from task_builder.targets.nvflare.admin.job_folder import LABEL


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
    # These two are empty unless `upload` submitted it.
    identity: str
    upload_id: str

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any], server_started: float) -> "Job":
        status, label = str(meta["status"]), meta.get(LABEL, {})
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
            identity=label.get("identity", ""),
            upload_id=label.get("upload_id", ""),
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
