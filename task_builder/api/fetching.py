"""Reads a spec or a model from a gs:// URL."""

import contextlib
import dataclasses
import pathlib
import posixpath
import tempfile
from collections.abc import Iterator
from typing import Any

from task_builder.spec.text import reading
from task_builder.spec.text.spec import Spec
from task_builder.support.diagnostics import Diagnostic, InputError, Location, printable
from task_builder.support.storage.gcs import Gcs
from task_builder.support.storage.places import BucketPath, parse_place, path_inside

MAX_MODEL_BYTES = 2 << 30
MAX_MODEL_FILES = 1000


def fetch_spec(url: str) -> Spec:
    place, gcs = _bucket_path(url), Gcs()
    if (blob := gcs.find(place)) is None:
        raise InputError.of(
            "cannot read the spec: there is no such object", "give the URL of a spec file", at=url
        )
    if (data := gcs.download(blob, reading.MAX_BYTES)) is None:
        message = f"the spec is larger than the limit of {reading.MAX_BYTES >> 20} MiB"
        raise InputError.of(message, "give the URL of a spec file", at=url)
    return reading.parse_spec(data, url, str(BucketPath(place.bucket, posixpath.dirname(place.name))))


@contextlib.contextmanager
def fetched_model(url: str) -> Iterator[pathlib.Path]:
    """A temporary copy of the object, or else of the folder of objects below it."""
    place, gcs = _bucket_path(url), Gcs()
    blobs = _blobs_of_model(gcs, place, url)
    with tempfile.TemporaryDirectory() as folder:
        root, room = pathlib.Path(folder, posixpath.basename(place.name) or "model"), MAX_MODEL_BYTES
        paths = [path_inside(root, blob.name.removeprefix(place.name).removeprefix("/")) for blob in blobs]
        for blob, path in zip(blobs, paths, strict=True):
            if (data := gcs.download(blob, room)) is None:
                raise _too_large(url)
            room -= len(data)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    file.write(data)
            except OSError as failure:
                raise InputError.of(
                    f"cannot copy {printable(blob.name)}: {failure.strerror}", at=url
                ) from failure
            del data  # Or the last file would stay in memory for the whole build.
        try:
            yield root
        except InputError as failure:
            raise InputError(*(_at_url(each, root, url) for each in failure.diagnostics)) from failure


def _blobs_of_model(gcs: Gcs, place: BucketPath, url: str) -> list[Any]:
    blob = gcs.find(place)
    # Some tools mark a folder with an empty object, named with or without a final slash.
    blobs = [blob] if blob and blob.size else gcs.find_below(place, MAX_MODEL_FILES + 1)
    if len(blobs) > MAX_MODEL_FILES:
        raise InputError.of(
            f"the model has more than {MAX_MODEL_FILES:,} files", "give the model's own folder", at=url
        )
    folders = {posixpath.dirname(each.name) for each in blobs}
    blobs = [each for each in blobs if each.size or not (each.name.endswith("/") or each.name in folders)]
    if not blobs:
        raise InputError.of(
            "there is no model at this URL", "give the URL of a model's file or folder", at=url
        )
    if sum(each.size for each in blobs) > MAX_MODEL_BYTES:
        raise _too_large(url)
    return blobs


def _at_url(diagnostic: Diagnostic, copy: pathlib.Path, url: str) -> Diagnostic:
    if diagnostic.location != Location(str(copy)):
        return diagnostic
    return dataclasses.replace(diagnostic, location=Location(url))


def _bucket_path(url: str) -> BucketPath:
    if not isinstance(place := parse_place(url), BucketPath):
        raise InputError.of("this is not a gs:// URL", at=url)
    return place


def _too_large(url: str) -> InputError:
    return InputError.of(f"the model is larger than the limit of {MAX_MODEL_BYTES >> 20:,} MiB", at=url)
