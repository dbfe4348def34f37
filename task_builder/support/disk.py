"""Recognises a full disk, which libraries report in their own ways and callers then take for something else."""

import contextlib
import errno
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

from task_builder.support.diagnostics import TaskBuilderError, error

# TensorFlow, HDF5 and pip give only the system's words. The last is tempfile's, when it cannot write anywhere.
_SIGNS = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "No usable temporary directory")


class _FullDiskError(TaskBuilderError):
    pass


def sign_of_full_disk(failure: BaseException | None) -> str:
    """The words that show it, in the failure or in any that led to it. Empty if there are none."""
    while failure:
        # Our own messages quote the user's text, which could say anything.
        text = "" if isinstance(failure, TaskBuilderError) else str(failure)
        if sign := next((sign for sign in _SIGNS if sign in text), ""):
            return sign
        failure = failure.__cause__ or failure.__context__
    return ""


@contextlib.contextmanager
def explaining_full_disk(*outputs: pathlib.Path) -> Iterator[None]:
    """A failed write seldom names its file, so the advice gives the room in each place that was written to."""
    try:
        yield
    except _FullDiskError:  # A block within this one knew better where it was writing.
        raise
    except Exception as failure:
        if not (sign := sign_of_full_disk(failure)):
            raise
        rooms = [f"{output} has {_room(output)}" for output in outputs]
        with contextlib.suppress(FileNotFoundError):
            rooms.append(f"the temporary folder (TMPDIR) has {_room(pathlib.Path(tempfile.gettempdir()))}")
        help = "; ".join(["make room, or choose another place", *rooms])
        raise _FullDiskError(error(f"the disk is full: {sign}", help)) from failure


def _room(path: pathlib.Path) -> str:
    existing = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
    return f"{shutil.disk_usage(existing).free / 1e6:,.1f} MB free"
