"""Makes a bundle appear whole or not at all, and never in place of anything but an earlier bundle."""

import contextlib
import ctypes
import fcntl
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

from task_builder.bundle import layout
from task_builder.bundle.manifest import file_names, read_manifest
from task_builder.diagnostics import InputError, Location, error

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextlib.contextmanager
def staged_bundle(output_dir: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields an empty folder, which becomes `output_dir` if the block ends well."""
    try:
        destination = pathlib.Path(os.path.realpath(output_dir))
        _check_replaceable(destination, output_dir)
        with _workspace(destination) as workspace:
            staging = workspace / "new"
            staging.mkdir()
            yield staging
            _flush(staging)
            _check_replaceable(destination, output_dir)
            _put_in_place(staging, destination)
    except OSError as failure:
        raise _refusal(output_dir, f"cannot write the bundle: {failure.strerror or failure}") from failure


def _refusal(output_dir: pathlib.Path, message: str, help: str = "choose another --output_dir") -> InputError:
    return InputError(error(message, help, location=Location(str(output_dir))))


def _check_replaceable(destination: pathlib.Path, shown: pathlib.Path) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise _refusal(shown, "this is a file, so the bundle cannot go here")
    if not os.access(destination, os.W_OK):
        raise _refusal(shown, "cannot write the bundle: the folder is read-only")
    if pathlib.Path.cwd().is_relative_to(destination):
        raise _refusal(shown, "the bundle would replace the working directory")
    if not any(destination.iterdir()):
        return
    try:
        known = {layout.MANIFEST, *read_manifest(destination).files}
    except InputError as cause:
        raise _refusal(shown, f"the folder will not be replaced: {cause.diagnostics[0].message}") from cause
    if added := [name for name in file_names(destination) if name not in known]:
        more = f" and {len(added) - 1} more" if len(added) > 1 else ""
        raise _refusal(
            shown,
            f"replacing the bundle would lose {added[0]!r}{more}, which no build wrote",
            "move it out of the bundle, or choose another --output_dir",
        )


@contextlib.contextmanager
def _workspace(destination: pathlib.Path) -> Iterator[pathlib.Path]:
    """A hidden folder beside the destination. Its lock shows that the build is still alive."""
    parent, prefix = destination.parent, f".{destination.name[:100]}.building-"
    parent.mkdir(parents=True, exist_ok=True)
    for other in (path for path in parent.iterdir() if path.name.startswith(prefix)):
        # A workspace has its "new" folder only after it has been locked.
        with contextlib.suppress(OSError):
            if (other / "new").is_dir():
                with _locked(other):
                    _discard(other, destination)
    workspace = pathlib.Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        with _locked(workspace):
            yield workspace
    finally:
        _discard(workspace, destination)


def _discard(workspace: pathlib.Path, destination: pathlib.Path) -> None:
    if (workspace / "old").is_dir() and not destination.exists():  # Stopped between two renames.
        (workspace / "old").rename(destination)
    shutil.rmtree(workspace, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: pathlib.Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _flush(folder: pathlib.Path) -> None:
    for name in file_names(folder):
        with (folder / name).open("rb") as file:
            os.fsync(file.fileno())


def _put_in_place(staging: pathlib.Path, destination: pathlib.Path) -> None:
    if destination.exists():
        paths = (_AT_FDCWD, os.fsencode(staging), _AT_FDCWD, os.fsencode(destination))
        if ctypes.CDLL(None).renameat2(*paths, _RENAME_EXCHANGE) == 0:
            return
        destination.rename(staging.with_name("old"))  # Some file systems, NFS for one, cannot exchange.
    staging.rename(destination)
