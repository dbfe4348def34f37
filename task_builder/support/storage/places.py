"""Where a file is kept: in a gs:// bucket, or at a local path."""

import dataclasses
import os
import pathlib
import re

from task_builder.support.diagnostics import InputError, printable, quoted

_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,221}")


@dataclasses.dataclass(frozen=True)
class BucketPath:
    bucket: str
    name: str  # Empty for the bucket as a whole. Never ends in a slash.

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.name}"

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.bucket, self.name.rpartition("/")[0])

    @property
    def parts(self) -> tuple[str, ...]:
        return ("gs:", self.bucket, *(self.name.split("/") if self.name else ()))


Place = BucketPath | pathlib.Path


def parse_place(text: str) -> Place:
    """A local path comes back absolute, with every link and ".." resolved."""
    if not text or not text.isprintable():
        raise InputError.of(f"{quoted(text)} is not a path or a gs:// URL")
    if text.startswith("gs://"):
        bucket, _, name = text.removeprefix("gs://").partition("/")
        if not _BUCKET_NAME.fullmatch(bucket):
            raise InputError.of(f"{text} has no valid bucket name", "write gs://BUCKET/NAME")
        # A bucket takes these literally, but a proxy or a mounted copy of it may not.
        if {".", ".."} & set(name.split("/")):
            raise InputError.of(f'{text} has "." or ".." in its path', "write the name out in full")
        return BucketPath(bucket, name.rstrip("/"))
    if re.match(r"\w+://|gs:", text, re.IGNORECASE):
        # Only the scheme is repeated: the rest of a URL may hold a password or a signature.
        scheme = text.partition(":")[0]
        raise InputError.of(f"cannot use this {scheme}: URL", "give gs://BUCKET/NAME or a local path")
    return pathlib.Path(os.path.realpath(os.path.expanduser(text)))


def is_under(place: Place, prefixes: tuple[Place, ...]) -> bool:
    """Compares whole components, so gs://models-evil is not under gs://models."""
    return any(place.parts[: len(prefix.parts)] == prefix.parts for prefix in prefixes)


def path_inside(folder: pathlib.Path, name: str) -> pathlib.Path:
    """The path for a name that came from a bucket or an archive. The folder must hold no links."""
    if name.startswith("/") or ".." in name.split("/") or "\0" in name:
        raise InputError.of(
            f"the name {printable(name[:200])} leads out of the model's folder", "remove that file"
        )
    return folder / name
