"""A deployment's folder: what it was asked to be, and which of its files are still as `deploy` wrote them."""

import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Mapping

from task_builder.runtime.files import write_private
from task_builder.runtime.stored import NewerFormatError, from_plain, to_plain, versioned
from task_builder.support.diagnostics import InputError
from task_builder.targets.nvflare.deployment.topology import Topology

FORMAT_VERSION = 1
DESCRIPTION = "deployment.json"


@dataclasses.dataclass(frozen=True)
class _Description:
    topology: Topology
    written: Mapping[str, str]  # The hash of what each file was last meant to hold.


def _read(folder: pathlib.Path) -> _Description:
    path = folder / DESCRIPTION
    try:
        return from_plain(_Description, versioned(path.read_bytes(), FORMAT_VERSION))
    except NewerFormatError as failure:
        raise InputError.of(f"this file {failure}", "use the release that wrote it", at=path) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError.of("this file is damaged", "restore it", at=path) from None


def read_topology(folder: pathlib.Path) -> Topology:
    return _read(folder).topology


def has_written(folder: pathlib.Path) -> bool:
    """Whether any run has got to its end."""
    return bool(_read(folder).written)


def describe(folder: pathlib.Path, topology: Topology, written: Mapping[str, str]) -> None:
    fields = {"format_version": FORMAT_VERSION, **to_plain(_Description(topology, written))}
    write_private(folder / DESCRIPTION, json.dumps(fields, indent=2).encode() + b"\n")


def write_files(
    folder: pathlib.Path, topology: Topology, files: Mapping[str, bytes]
) -> tuple[list[str], list[str]]:
    """Returns the files that changed, and those whose new content went beside them because someone has edited them.

    Only its owner can read any of them.
    """
    before, changed, edited = _read(folder).written, [], []
    for name, content in files.items():
        path = folder / name
        found = _digest(path.read_bytes()) if path.exists() else None
        if found == _digest(content) or (found and before.get(name) == _digest(content)):
            continue
        if found in (None, before.get(name)):
            changed.append(name)
        else:
            edited.append(name)
            path = path.with_name(f"{path.name}.new")
        for parent in reversed(path.relative_to(folder).parents):
            (folder / parent).mkdir(mode=0o700, exist_ok=True)
        write_private(path, content)
        if content.startswith(b"#!"):
            path.chmod(0o700)
    describe(folder, topology, {**before, **{name: _digest(content) for name, content in files.items()}})
    return changed, edited


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
