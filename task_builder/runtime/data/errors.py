"""What is said about data that cannot be read."""

import contextlib
import json
import pathlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence


class DataError(Exception):
    """Its str() gives the place, what was found there and a way out. It may quote the data."""


@contextlib.contextmanager
def reading(path: pathlib.Path) -> Iterator[None]:
    """Turns the failures of files and archives into DataError."""
    try:
        yield
    # zipfile takes some damage for a feature that it lacks.
    except (EOFError, zlib.error, zipfile.BadZipFile, NotImplementedError) as problem:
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
