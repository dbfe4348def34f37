"""Makes a bundle appear whole or not at all, and never in place of anything but an earlier bundle as it was built."""

import contextlib
import os
import pathlib
from collections.abc import Iterator

from task_builder.bundle import layout
from task_builder.bundle.manifest import FileHash, file_names, read_manifest
from task_builder.runtime.files import staged
from task_builder.support.diagnostics import InputError, TaskBuilderError
from task_builder.support.user_files import check_outside_bundles, copy_permissions


@contextlib.contextmanager
def staged_bundle(output_dir: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields an empty folder, which becomes `output_dir` if the block ends well."""
    try:
        destination = pathlib.Path(os.path.realpath(output_dir))
        check_outside_bundles(destination.parent, output_dir, "--output_dir")
        _check_replaceable(destination, output_dir)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with staged(destination, sweep=True) as folder:
            folder.mkdir()
            with _naming_other_files(folder):
                yield folder
            _check_replaceable(destination, output_dir)
            if destination.exists():
                copy_permissions(destination, folder)
    except OSError as failure:
        raise _refusal(output_dir, f"cannot write the bundle: {failure.strerror or failure}") from failure


@contextlib.contextmanager
def _naming_other_files(folder: pathlib.Path) -> Iterator[None]:
    """Another --output_dir does not mend a failure outside `folder`, such as that of an import."""
    try:
        yield
    except OSError as failure:
        if failure.errno is None:  # A library's own words, as when a shared object cannot be loaded.
            raise TaskBuilderError.of(f"the build failed: {failure}") from failure
        names = (failure.filename, failure.filename2)
        paths = [os.fsdecode(name) for name in names if isinstance(name, str | bytes | os.PathLike)]
        # A failed write names no file.
        if paths and not any(pathlib.Path(os.path.realpath(path)).is_relative_to(folder) for path in paths):
            message = f"the build cannot use this file: {failure.strerror}"
            raise TaskBuilderError.of(message, at=paths[0]) from failure
        raise


def _refusal(output_dir: pathlib.Path, message: str, help: str = "choose another --output_dir") -> InputError:
    return InputError.of(message, help, at=output_dir)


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
        built = read_manifest(destination).files
    except InputError as cause:
        raise _refusal(shown, f"the folder will not be replaced: {cause.diagnostics[0].message}") from cause
    names = [name for name in file_names(destination) if name != layout.MANIFEST]
    if added := [name for name in names if name not in built]:
        raise _refusal(
            shown,
            f"replacing the bundle would lose {_first_of(added)}, which no build wrote",
            "move it out of the bundle, or choose another --output_dir",
        )
    if changed := [name for name in names if not _is_as_built(destination / name, built[name])]:
        raise _refusal(
            shown,
            f"replacing the bundle would lose the changes to {_first_of(changed)}, made since it was built",
            "move what has changed out of the bundle or delete it, or choose another --output_dir",
        )


def _is_as_built(path: pathlib.Path, record: FileHash) -> bool:
    return path.is_file() and FileHash.of(path) == record


def _first_of(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
