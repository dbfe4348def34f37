"""Writes artifacts to either kind of place."""

import contextlib
import enum
import functools
import pathlib
from collections.abc import Callable, Iterable, Iterator

from task_builder.runtime.files import locked, write_private
from task_builder.support.diagnostics import InputError
from task_builder.support.storage.gcs import ABSENT, Gcs, gunzip
from task_builder.support.storage.places import BucketPath, Place
from task_builder.targets.odp.upload.lease import Lease


class Holds(enum.Enum):
    NOTHING = enum.auto()
    THE_SAME = enum.auto()
    SOMETHING_ELSE = enum.auto()


class Store:
    def __init__(self) -> None:
        self._gcs = Gcs()
        self._leases: list[Lease] = []

    def sign_in(self) -> None:
        self._gcs.sign_in()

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
                    raise InputError.of(f"cannot write {place}: it is a folder or a special file")
                found = place.read_bytes() if place.stat().st_size <= limit else None
        is_same = found is not None and (found == data or gunzip(found, limit) == data)
        return Holds.THE_SAME if is_same else Holds.SOMETHING_ELSE

    def create(self, place: Place, data: bytes) -> None:
        """Writes only where there is nothing, and raises InputError if there is something else."""
        if isinstance(place, BucketPath):
            if self._gcs.upload(place, data, generation=ABSENT):
                return
            found = self.compare(place, data)
        else:
            with self.alone_at([place], lambda folder: None):
                if (found := self.compare(place, data)) is Holds.NOTHING:
                    return self.write(place, data)
        if found is not Holds.THE_SAME:
            raise InputError.of(f"another upload has just written {place}", "wait for it to end")

    @contextlib.contextmanager
    def alone_at(self, places: Iterable[Place], on_wait: Callable[[Place], None]) -> Iterator[None]:
        """Locks the places' folders against any other `alone_at`. They are taken in order, so none waits for ever."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._leases.clear)
            for folder in sorted({place.parent for place in places}, key=str):
                if isinstance(folder, BucketPath):
                    lease = Lease(self._gcs, folder)
                    stack.enter_context(lease.held(functools.partial(on_wait, folder)))
                    self._leases.append(lease)
                    continue
                with _explained("write in", folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    try:
                        stack.enter_context(locked(folder))
                    except BlockingIOError:
                        on_wait(folder)
                        stack.enter_context(locked(folder, wait=True))
            yield

    def write(self, place: Place, data: bytes) -> None:
        """The file appears whole or not at all."""
        for lease in self._leases:
            lease.confirm()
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
        raise InputError.of(f"cannot {verb} {path}: {failure.strerror or failure}") from failure
