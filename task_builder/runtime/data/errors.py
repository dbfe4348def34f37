"""What is said about data that cannot be read."""

import contextlib
import json
import lzma
import pathlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence

_MOST_REASONS = 20
_LONGEST_REASON = 1000


class DataError(Exception):
    """Its str() gives the place, what was found there and a way out. It may quote the data."""


class LeftOut:
    """The rows that a site cannot use: how many, and why for the first few. It quotes the data."""

    def __init__(self, cells: list[str] | None = None) -> None:
        """`cells` is given every cell that cannot be used or is out of range, which takes longer."""
        self.cells = cells
        self.count = 0
        self.reasons: list[str] = []

    def add(self, reason: str, rows: int = 1, cells: Sequence[str] = ()) -> None:
        """`cells` are all of the row's faults, if they are known."""
        self.count += rows
        if self.cells is not None:
            self.cells += [each[:_LONGEST_REASON] for each in cells or [reason]]
        if len(self.reasons) < _MOST_REASONS:
            self.reasons.append(reason[:_LONGEST_REASON])

    def summary(self, path: pathlib.Path, used: int) -> str:
        found = f"{self.count:,} of {self.count + used:,} rows cannot be used, and count as nothing"
        if not used:
            found = f"no row can be used, of {self.count:,}, so this site learns from nothing"
        return "\n  ".join([f"{path}: {found}", *self.reasons])


def refuse_row(reason: str, left_out: LeftOut | None) -> None:
    """Raises DataError, except at a site."""
    if left_out is None:
        raise DataError(reason) from None
    left_out.add(reason)


@contextlib.contextmanager
def reading(path: pathlib.Path) -> Iterator[None]:
    """Turns the failures of files and archives into DataError."""
    try:
        yield
    # zipfile takes some damage for a feature that it lacks, or for a name in another encoding.
    except (
        EOFError,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
        NotImplementedError,
        UnicodeDecodeError,
    ) as problem:
        raise DataError(f"{path} is damaged or cut short ({problem}); copy or write it again") from problem
    except OSError as problem:
        raise DataError(f"cannot read {path}: {problem.strerror or problem}") from problem


def quoted(text: str) -> str:
    """The user's text, short and with no control characters."""
    return repr(text if len(text) <= 40 else text[:40] + "…")


def listed(names: Sequence[str]) -> str:
    shown = [quoted(name) for name in names]
    return ", ".join(shown if len(shown) <= 10 else [*shown[:6], "…", *shown[-3:]]) or "none"


class CellError(Exception):
    """A fault in one of a column's values. The reason completes "the value ...". Ellipsis is a whole cell."""

    def __init__(self, index: int, value: object, reason: str) -> None:
        super().__init__(reason)
        self.index, self.value, self.reason = index, value, reason


def spec_string(text: str) -> str:
    """The user's text as it is written in a spec. Names match whatever their spacing."""
    literal = json.dumps(" ".join(text.encode(errors="replace").decode().split()), ensure_ascii=False)
    return "".join(
        char if char.isprintable() else "".join(f"\\{byte:03o}" for byte in char.encode()) for char in literal
    )
