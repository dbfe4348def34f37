"""One request's folder, through which the server and a worker talk."""

import dataclasses
import enum
import pathlib

from task_builder.proto.service_pb2 import BuildTaskResponse, ErrorInfo
from task_builder.runtime.private_files import write_private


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
