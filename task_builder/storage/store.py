"""Writes artifacts to either kind of place."""

import contextlib
import enum
import pathlib
from collections.abc import Iterator

from task_builder.diagnostics import InputError, error
from task_builder.runtime.files import write_private
from task_builder.storage.gcs import Gcs, gunzip
from task_builder.storage.places import BucketPath, Place


class Holds(enum.Enum):
    NOTHING = enum.auto()
    THE_SAME = enum.auto()
    SOMETHING_ELSE = enum.auto()


class Store:
    def __init__(self) -> None:
        self._gcs = Gcs()

    def compare(self, place: Place, data: bytes) -> Holds:
        """A gzipped copy counts as the same, since ODP's server compresses what was uploaded."""
        limit = 2 * len(data) + 1024  # Room for gzip to have made it larger.
        if isinstance(place, BucketPath):
            if (blob := self._gcs.find(place)) is None:
                return Holds.NOTHING
            found = self._gcs.download(blob, limit)
        else:
            with _explained("read", place):
                if not place.exists():
                    return Holds.NOTHING
                if not place.is_file():
                    raise InputError(error(f"cannot write {place}: it is a folder or a special file"))
                found = place.read_bytes() if place.stat().st_size <= limit else None
        is_same = found is not None and (found == data or gunzip(found, limit) == data)
        return Holds.THE_SAME if is_same else Holds.SOMETHING_ELSE

    def write(self, place: Place, data: bytes) -> None:
        """The file appears whole or not at all."""
        if isinstance(place, BucketPath):
            self._gcs.upload(place, data)
        else:
            with _explained("write", place):
                place.parent.mkdir(parents=True, exist_ok=True)
                write_private(place, data)

    def remove(self, place: Place) -> None:
        if isinstance(place, BucketPath):
            self._gcs.remove(place)
        else:
            with _explained("remove", place):
                place.unlink(missing_ok=True)


@contextlib.contextmanager
def _explained(verb: str, path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise InputError(error(f"cannot {verb} {path}: {failure.strerror or failure}")) from failure
