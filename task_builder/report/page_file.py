"""A page that a command writes to a path of the user's choice."""

import dataclasses
import os
import pathlib

from task_builder.bundle.reading import Bundle, is_inside
from task_builder.diagnostics import InputError, Location, error
from task_builder.diagnostics.disk import explaining_full_disk, sign_of_full_disk
from task_builder.diagnostics.wording import printable
from task_builder.runtime.files import staged, write_private
from task_builder.user_files import Destination, PathLike, ends_with, file_path, refusal


@dataclasses.dataclass(frozen=True)
class PageFile:
    """It replaces nothing but an earlier page of the same command."""

    path: pathlib.Path
    command: str
    flag: str

    def check(self, bundle: Bundle | None = None) -> None:
        """Refuses a bad path before the work is done."""
        if bundle and is_inside(self.path, bundle):
            raise self._refusal("the page would be inside the bundle")
        if self.path.suffix.lower() not in (".html", ".htm"):
            raise self._refusal("the page's name must end in .html")
        folder = next(each for each in self.path.absolute().parents if os.path.lexists(each))
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise self._refusal(f"cannot write the page in {printable(str(folder))}")
        if os.path.exists(self.path) and not self._is_own():
            raise self._refusal(f"it is not a page that {self.command} wrote, so it will not be replaced")

    def write(self, page: str, *, private: bool = False) -> None:
        self.check()
        data = page.encode() + self._mark
        with explaining_full_disk(self.path):
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                if private:
                    write_private(self.path, data)
                else:
                    with staged(self.path) as new:
                        new.write_bytes(data)
            except OSError as failure:
                if sign_of_full_disk(failure):
                    raise
                raise self._refusal(f"cannot write the page: {failure.strerror}") from None

    @property
    def _mark(self) -> bytes:
        return f"\n<!-- build_task {self.command} -->\n".encode()

    def _is_own(self) -> bool:
        is_readable = os.path.isfile(self.path) and os.access(self.path, os.R_OK)
        return is_readable and self.path.read_bytes().endswith(self._mark)

    def _refusal(self, message: str) -> InputError:
        where = Location(printable(str(self.path)))
        return InputError(error(message, f"choose another {self.flag}", location=where))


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
