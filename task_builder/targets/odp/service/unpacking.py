"""Unpacks a model that came inside a request."""

import gzip
import io
import pathlib
import shutil
import tarfile
import zlib
from typing import Any

from task_builder.api.fetching import MAX_MODEL_FILES
from task_builder.support.diagnostics import InputError, quoted
from task_builder.support.storage.places import path_inside

_HELP = "send the model's file or folder as `tar czf model.tgz MODEL` packs it"


class _Limited(io.RawIOBase):
    """Counts every byte of the archive, so that headers cannot be used to pass the limit either."""

    def __init__(self, stream: Any, limit: int) -> None:
        self._stream, self._limit, self._count = stream, limit, 0

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self._count += len(data)
        if self._count > self._limit:
            raise _too_large(self._limit)
        return data


def unpack_model(data: bytes, folder: pathlib.Path, limit: int) -> pathlib.Path:
    """Makes `folder`, and returns the model's path. The archive holds the model, or its folder's content."""
    folder.mkdir()
    packed = io.BytesIO(data)
    stream = _Limited(gzip.GzipFile(fileobj=packed) if data.startswith(b"\x1f\x8b") else packed, limit)
    try:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for count, member in enumerate(archive, 1):
                if count > MAX_MODEL_FILES:
                    raise InputError.of(f"the inline model has more than {MAX_MODEL_FILES:,} entries", _HELP)
                if member.size > limit:
                    raise _too_large(limit)
                _extract(archive, member, folder)
        while stream.read(1 << 20):  # gzip's checksum is at the very end.
            pass
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError):
        raise InputError.of("the inline model is not a tar archive, or is damaged", _HELP) from None
    model = folder
    while (
        model.is_dir() and len(entries := list(model.iterdir())) == 1 and entries[0].name != "saved_model.pb"
    ):
        model = entries[0]
    return model


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, folder: pathlib.Path) -> None:
    path = path_inside(folder, member.name)
    if member.issparse() or not (member.isfile() or member.isdir()):
        message = f"{quoted(member.name)} in the inline model is a link, or a special or sparse file"
        raise InputError.of(message, "pack it with `tar --dereference --hard-dereference`")
    if path.name.startswith("._") or path.name == ".DS_Store":  # macOS's tar adds these.
        return
    try:
        (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if content := archive.extractfile(member):
            with path.open("xb") as file:
                shutil.copyfileobj(content, file)
    except gzip.BadGzipFile:
        raise
    except OSError as failure:
        raise InputError.of(f"cannot unpack {quoted(member.name)}: {failure.strerror}", _HELP) from None


def _too_large(limit: int) -> InputError:
    return InputError.of(f"the inline model unpacks to more than the limit of {limit >> 20:,} MiB")
