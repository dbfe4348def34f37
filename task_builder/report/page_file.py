"""A page that a command writes to a path of the user's choice."""

import dataclasses
import pathlib

from task_builder.user_files import Destination, PathLike, ends_with, file_path, refusal


@dataclasses.dataclass(frozen=True)
class PageOutput:
    """It replaces nothing but an earlier page of the same command, which it knows by the page's last line."""

    destination: Destination
    mark: bytes

    @classmethod
    def claim(cls, path: PathLike, command: str, flag: str) -> "PageOutput":
        mark = f"\n<!-- build_task {command} -->\n".encode()

        def objection(found: pathlib.Path) -> str:
            return "" if ends_with(found, mark) else f"it is not a page that {command} wrote"

        if file_path(path, flag).suffix.lower() not in (".html", ".htm"):
            raise refusal(path, "the page's name must end in .html", f"choose another {flag}")
        return cls(Destination.claim(path, flag, "page", objection), mark)

    @property
    def path(self) -> pathlib.Path:
        return self.destination.path

    def write(self, page: str, *, private: bool = False) -> None:
        self.destination.write(page.encode() + self.mark, private=private)
