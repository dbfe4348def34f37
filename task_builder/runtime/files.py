"""Locks, and files and folders that appear whole or not at all."""

import contextlib
import ctypes
import fcntl
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_CLAIM = "task_builder.claim"  # Put in a workspace once its writer has locked it.


@contextlib.contextmanager
def locked(path: pathlib.Path, *, wait: bool = False) -> Iterator[int]:
    """Locks a folder, or a file that it makes, until the block or the process ends. Yields the descriptor.

    Without `wait`, raises BlockingIOError if the lock is taken.
    """
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield descriptor
    finally:
        os.close(descriptor)


def write_private(path: pathlib.Path, data: bytes) -> None:
    """Writes a file that only its owner can read, as one with a secret must be."""
    with staged(path) as new, open(os.open(new, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)


@contextlib.contextmanager
def staged(destination: pathlib.Path, *, sweep: bool = False, durable: bool = True) -> Iterator[pathlib.Path]:
    """Yields a path for the block to make a file or folder at. If the block ends well, that replaces `destination`.

    `sweep` first clears away what killed writers left in the same folder. `durable` lasts through a power cut.
    """
    parent, prefix = destination.parent, f".{destination.name[:50]}.building-"
    for other in _unlocked(parent.glob(".*.building-*") if sweep else ()):
        if other.name.startswith(prefix):
            _discard(other, destination)
        elif (other / _CLAIM).exists() and not (other / "old").exists():
            shutil.rmtree(other, ignore_errors=True)
    workspace = pathlib.Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        with locked(workspace):
            (workspace / _CLAIM).touch()
            yield (new := workspace / "new")
            if durable:
                _sync(new, *new.rglob("*"))
            _put_in_place(new, destination)
            if durable:
                _sync(parent)
    finally:
        _discard(workspace, destination)


@contextlib.contextmanager
def scratch(parent: pathlib.Path, prefix: str) -> Iterator[pathlib.Path]:
    """Yields a private temporary folder, having cleared away those of this prefix that killed processes left."""
    for other in _unlocked(parent.glob(f"{prefix}*")):
        if (other / _CLAIM).exists():
            shutil.rmtree(other, ignore_errors=True)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as name,
        locked(folder := pathlib.Path(name)),
    ):
        (folder / _CLAIM).touch()
        yield folder


def _unlocked(workspaces: Iterable[pathlib.Path]) -> Iterator[pathlib.Path]:
    """Holds each one's lock while it is yielded. An empty one may be about to be locked by its writer."""
    for workspace in workspaces:
        with contextlib.suppress(OSError):
            if any(workspace.iterdir()):
                with locked(workspace):
                    yield workspace


def remove(*paths: pathlib.Path) -> None:
    """Files or folders: a killed writer leaves a hidden folder that starts with its destination's name."""
    for path in paths:
        (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _discard(workspace: pathlib.Path, destination: pathlib.Path) -> None:
    if (workspace / "old").is_dir() and not destination.exists():  # Stopped between two renames.
        (workspace / "old").rename(destination)
    shutil.rmtree(workspace, ignore_errors=True)


def _sync(*paths: pathlib.Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _put_in_place(new: pathlib.Path, destination: pathlib.Path) -> None:
    if new.is_dir() and destination.is_dir():
        paths = (_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(destination))
        if ctypes.CDLL(None).renameat2(*paths, _RENAME_EXCHANGE) == 0:
            return
        destination.rename(new.with_name("old"))  # Some file systems, NFS for one, cannot exchange.
    new.replace(destination)
