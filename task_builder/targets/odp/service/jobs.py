"""What the server and a worker share: the operator's settings, and each request's folder."""

import dataclasses
import enum
import pathlib
from collections.abc import Sequence

from task_builder.proto.service_pb2 import BuildTaskResponse, ErrorInfo
from task_builder.runtime.files import write_private


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Each has the meaning of `build_task serve`'s flag of the same name."""

    host: str = "127.0.0.1"
    port: int = 5000
    task_management_server: str | None = None
    model_prefixes: Sequence[str] = ()
    artifact_prefixes: Sequence[str] = ()
    workers: int = 2
    queue_size: int = 8
    max_seconds: int = 600
    max_memory_mib: int = 4096
    max_request_mib: int = 256


SCRATCH_VARIABLE = "TASK_BUILDER_SERVE_SCRATCH"  # Tells the fork server which folder holds the jobs.
CLIENT_HAS_GONE = "its client has gone"


class Route(enum.StrEnum):
    TASK_GROUP = "build-task-group"
    ARTIFACTS = "build-artifacts"


@dataclasses.dataclass(frozen=True)
class Job:
    folder: pathlib.Path  # Its name starts with the route and a dot.

    @property
    def route(self) -> Route:
        return Route(self.folder.name.partition(".")[0])

    @property
    def request(self) -> pathlib.Path:
        return self.folder / "request"

    @property
    def journal(self) -> pathlib.Path:
        return self.folder / "journal"

    @property
    def abandoned(self) -> pathlib.Path:
        """Exists once the client has closed its connection."""
        return self.folder / "abandoned"

    def write_answer(self, status: int, response: BuildTaskResponse) -> None:
        write_private(self.folder / "answer", b"%3d" % status + response.SerializeToString())

    def read_answer(self) -> tuple[int, BuildTaskResponse] | None:
        try:
            data = (self.folder / "answer").read_bytes()
        except FileNotFoundError:
            return None
        return int(data[:3]), BuildTaskResponse.FromString(data[3:])


def failed(kind: ErrorInfo.Type, message: str) -> BuildTaskResponse:
    return BuildTaskResponse(error_info=ErrorInfo(error_type=kind, error_message=message))
