"""Where the record of one bundle's upload to one destination is kept, so that a broken upload can go on.

Whatever cannot be undone is recorded before it is tried. The record is outside the bundle, so a moved or copied
bundle finds it too.
"""

import contextlib
import hashlib
import json
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from google.protobuf import json_format

from task_builder.runtime.files import locked, write_private
from task_builder.runtime.stored import NewerFormatError, versioned
from task_builder.support.diagnostics import InputError, TaskBuilderError

FORMAT_VERSION = 1
_RECORD = "journal.json"

T = TypeVar("T")


def journal_folder(fingerprint: str, destination: str) -> pathlib.Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    key = hashlib.sha256(f"{fingerprint}\n{destination}".encode(errors="surrogateescape")).hexdigest()
    return pathlib.Path(state, "task_builder", "uploads", key[:32])


def load_entry(folder: pathlib.Path, parse: Callable[[dict[str, Any]], T]) -> T | None:
    path = folder / _RECORD
    try:
        return parse(versioned(path.read_bytes(), FORMAT_VERSION))
    except NewerFormatError:
        message = "a newer task_builder wrote this record of the upload"
        raise InputError.of(message, "upgrade task_builder", at=path) from None
    except FileNotFoundError:
        return None
    except OSError as failure:
        raise _unusable(folder, failure) from failure
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, json_format.ParseError):
        message = "this record of an earlier upload is damaged, so its tasks may or may not exist"
        help = "look for them on the server; to upload as if for the first time, delete the file's folder"
        raise InputError.of(message, help, at=path) from None


def save_entry(folder: pathlib.Path, fields: Mapping[str, Any]) -> None:
    save_file(folder / _RECORD, json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2).encode())


def save_file(path: pathlib.Path, data: bytes) -> None:
    try:
        write_private(path, data)
    except OSError as failure:
        raise _unusable(path.parent, failure) from failure


@contextlib.contextmanager
def locked_folder(folder: pathlib.Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(locked(folder / "lock"))
        except BlockingIOError:
            message = "another process is uploading this bundle to the same place"
            raise TaskBuilderError.of(message, "wait for it to end") from None
        except OSError as failure:
            raise _unusable(folder, failure) from failure
        yield


def _unusable(folder: pathlib.Path, failure: OSError) -> TaskBuilderError:
    message = f"cannot keep the record of the upload in {folder}: {failure.strerror}"
    return TaskBuilderError.of(message, "make that folder writable, or set XDG_STATE_HOME to another")
