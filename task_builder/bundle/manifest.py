"""manifest.json: what made a bundle, and the size and hash of each of its files."""

import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Mapping

from task_builder.bundle import layout
from task_builder.runtime.stored import NewerFormatError, versioned
from task_builder.support.diagnostics import InputError

FORMAT_VERSION = 3
_MAX_BYTES = 1 << 20
# What Python and file managers leave in folders that they open.
_LITTER = {"__pycache__", ".DS_Store", "Thumbs.db", "desktop.ini"}


@dataclasses.dataclass(frozen=True)
class FileHash:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: pathlib.Path) -> "FileHash":
        with path.open("rb") as file:
            return cls(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


@dataclasses.dataclass(frozen=True)
class Manifest:
    format_version: int
    tool_versions: Mapping[str, str]
    input_hashes: Mapping[str, str]
    files: Mapping[str, FileHash]  # By path within the bundle.

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2) + "\n"


def file_names(folder: pathlib.Path) -> list[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.as_posix() for path in paths if _LITTER.isdisjoint(path.parts))


def hash_files(folder: pathlib.Path) -> dict[str, FileHash]:
    return {name: FileHash.of(folder / name) for name in file_names(folder)}


def listing_hash(files: Mapping[str, FileHash]) -> str:
    """Names a set of files. Upload journals are filed under it, so its form is fixed."""
    lines = (f"{record.sha256} {name}\n" for name, record in sorted(files.items()))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def bundle_hash(files: Mapping[str, FileHash]) -> str:
    """What a reviewer signs for: every file but the page that shows it."""
    return listing_hash({name: each for name, each in files.items() if name != layout.REPORT_HTML})


def content_hash(path: pathlib.Path) -> str:
    """A file's SHA-256; for a folder, that of a line "<hash>  <name>" for each of its files, by name."""
    if not path.is_dir():
        return FileHash.of(path).sha256
    names = sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    listing = "".join(f"{FileHash.of(path / name).sha256}  {name}\n" for name in names)
    return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()


def read_manifest(folder: pathlib.Path) -> Manifest:
    path = folder / layout.MANIFEST

    def refusal(message: str, help: str) -> InputError:
        return InputError.of(message, help, at=folder)

    try:
        with path.open("rb") as file:
            fields = versioned(file.read(_MAX_BYTES), FORMAT_VERSION)
        files = {
            name: FileHash(int(record["size"]), str(record["sha256"]))
            for name, record in fields["files"].items()
        }
        if any(name.startswith("/") or ".." in name.split("/") or not name.isprintable() for name in files):
            raise ValueError("a file is outside the bundle")
        return Manifest(
            fields["format_version"], dict(fields["tool_versions"]), dict(fields["input_hashes"]), files
        )
    except NewerFormatError as failure:
        raise refusal(f"the bundle {failure}", "upgrade task_builder") from None
    except (FileNotFoundError, NotADirectoryError):
        reason = "it is a file" if folder.is_file() else "there is no such folder"
        if folder.is_dir():
            reason = f"it has no {layout.MANIFEST}"
        raise refusal(f"this is not a bundle: {reason}", "give the folder that a build wrote") from None
    except OSError as failure:
        raise refusal(f"cannot read {layout.MANIFEST}: {failure.strerror}", "check its permissions") from None
    except (ValueError, ArithmeticError, KeyError, TypeError, AttributeError, RecursionError):
        raise refusal(
            f"{layout.MANIFEST} is damaged, or is not a bundle's", "build the bundle again"
        ) from None
