"""Paths that a user names, and the one way to write at such a path without losing what is there."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import pathlib
import shutil
from collections.abc import Callable, Iterator

from task_builder.runtime.files import staged
from task_builder.support.diagnostics import InputError, printable
from task_builder.support.disk import explaining_full_disk

PathLike = str | os.PathLike[str]
# Says why the file or folder at a path may not be replaced, or nothing if it may.
Objection = Callable[[pathlib.Path], str]

_MAX_MANIFEST_BYTES = 1 << 20


def user_path(given: PathLike) -> pathlib.Path:
    """A shell leaves the ~ in --flag=~/name as it is."""
    return pathlib.Path(os.path.expanduser(given))


def file_path(given: PathLike, flag: str) -> pathlib.Path:
    """The path of a file, which need not exist."""
    if not os.fspath(given):
        raise InputError.of(f"{flag} is empty", "give the path of a file")
    if os.path.basename(given) in ("", ".", "..") or os.path.isdir(user_path(given)):
        raise InputError.of(f"this names a folder, and {flag} takes a file", "add the file's name", at=given)
    return user_path(given)


def folder_of(file: pathlib.Path) -> pathlib.Path | None:
    """What a relative path in the file starts from. None for a link into another folder, as that has two."""
    folder = pathlib.Path(os.path.realpath(file.parent))
    return folder if pathlib.Path(os.path.realpath(file)).parent == folder else None


def names_beside(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """spec.new.textproto, spec.new2.textproto and so on."""
    for number in itertools.chain([""], itertools.count(2)):
        yield path.with_name(f"{path.stem}.new{number}{path.suffix}")


def check_outside_bundles(folder: pathlib.Path, shown: PathLike, flag: str) -> None:
    """Refuses to write in `folder` if it is a bundle or is in one. Links are followed."""
    real = pathlib.Path(os.path.realpath(folder))
    if bundle := next(filter(_is_bundle, (real, *real.parents)), None):
        message = f"this is inside the bundle {printable(str(bundle))}, which holds only what a build wrote"
        raise InputError.of(message, f"choose a {flag} outside it", at=shown)


def ends_with(path: pathlib.Path, mark: bytes) -> bool:
    """Reads only the file's end."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(mark), 0))
        return file.read(len(mark)) == mark


@dataclasses.dataclass(frozen=True)
class Destination:
    """Where a result will go. Claim it before the work, and write it once."""

    path: pathlib.Path  # As the user named it.
    target: pathlib.Path  # With its links followed, so that they stay links.
    flag: str
    kind: str  # "page", "spec" or "model".
    found: str | None  # The digest of what was there when it was claimed.

    @classmethod
    def claim(
        cls, given: PathLike, flag: str, kind: str, objection: Objection, *, is_folder: bool = False
    ) -> "Destination":
        """Refuses a place that cannot take the result. `objection` is asked about anything that is not empty."""
        path = user_path(given) if is_folder else file_path(given, flag)
        target = pathlib.Path(os.path.realpath(path))
        check_outside_bundles(target, path, flag)
        unclaimed = cls(path, target, flag, kind, None)
        with unclaimed._explained():
            folder = next(filter(os.path.lexists, target.parents))
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise unclaimed._refusal(f"cannot write the {kind} in {printable(str(folder))}")
            if os.path.lexists(target) and (reason := _why_kept(target, objection, is_folder=is_folder)):
                raise unclaimed._refusal(f"{reason}, so it will not be replaced")
            return dataclasses.replace(unclaimed, found=_digest(target))

    def write(self, data: bytes, *, private: bool = False) -> None:
        """A `private` file starts as one that only its owner can read."""
        with self.staged() as new:
            new.touch(0o600 if private else 0o666)
            new.write_bytes(data)

    @contextlib.contextmanager
    def staged(self) -> Iterator[pathlib.Path]:
        """Yields a path with the same extension. What the block makes there appears whole or not at all.

        Raises:
          InputError: The destination has changed since it was claimed. The result is kept beside it.
        """
        with self._explained():
            check_outside_bundles(self.target, self.path, self.flag)
            self.target.parent.mkdir(parents=True, exist_ok=True)
            with staged(self.target, sweep=True) as new:
                yield (made := new.with_name(f"made{self.path.suffix}"))
                made.rename(new)
                now = _digest(self.target)
                if now is not None:
                    copy_permissions(self.target, new)
                if now not in (None, self.found) and now != _digest(new):
                    raise self._kept_beside(new)

    def _refusal(self, message: str) -> InputError:
        return InputError.of(message, f"choose another {self.flag}", at=self.path)

    def _kept_beside(self, new: pathlib.Path) -> InputError:
        # A link's own folder may be read-only, or on another disk.
        beside = self.target if self.path.is_symlink() else self.path
        kept = next(each for each in names_beside(beside) if not os.path.lexists(each))
        with staged(kept) as place:
            new.rename(place)
        message = (
            "this changed while the command ran, so it was not replaced; "
            f"the new {self.kind} is at {printable(str(kept))}"
        )
        return InputError.of(message, "compare the two, and keep what you want of each", at=self.path)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with explaining_full_disk(self.path):
                yield
        except OSError as failure:
            raise self._refusal(f"cannot write the {self.kind}: {failure.strerror or failure}") from None


def _is_bundle(folder: pathlib.Path) -> bool:
    """Other programs have a manifest.json too, and a bundle of any format version counts."""
    path = folder / "manifest.json"
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        text = file.read(_MAX_MANIFEST_BYTES)
    return b'"tool_versions"' in text and b'"input_hashes"' in text


def _why_kept(target: pathlib.Path, objection: Objection, *, is_folder: bool) -> str:
    if not (target.is_dir() if is_folder else target.is_file()):
        return f"it exists and is not a {'folder' if is_folder else 'regular file'}"
    if is_folder and pathlib.Path.cwd().is_relative_to(target):
        return "it holds the working directory"
    is_empty = not (any(target.iterdir()) if is_folder else target.stat().st_size)
    if not is_empty and (reason := objection(target)):
        return reason
    return "" if os.access(target, os.W_OK) else "it is read-only"


def _digest(target: pathlib.Path) -> str | None:
    """Of a file's content, or a folder's names and contents. None if nothing is there."""
    if not os.path.lexists(target):
        return None
    digest = hashlib.sha256()
    for path in (target, *sorted(target.rglob("*"))):
        digest.update(os.fsencode(path.relative_to(target)) + b"\0")
        if path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def copy_permissions(old: pathlib.Path, new: pathlib.Path) -> None:
    if old.is_dir() == new.is_dir():
        status = old.stat()
        with contextlib.suppress(OSError):  # Only root may give a file away, as it must in a container.
            os.chown(new, status.st_uid, status.st_gid)
        shutil.copymode(old, new)
