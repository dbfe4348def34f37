"""Makes a bundle appear whole or not at all, and never in place of anything but an earlier bundle."""

import contextlib
import os
import pathlib
from collections.abc import Iterator

from task_builder.bundle import layout
from task_builder.bundle.manifest import file_names, read_manifest
from task_builder.diagnostics import InputError, Location, error
from task_builder.runtime.files import staged


@contextlib.contextmanager
def staged_bundle(output_dir: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields an empty folder, which becomes `output_dir` if the block ends well."""
    try:
        destination = pathlib.Path(os.path.realpath(output_dir))
        _check_replaceable(destination, output_dir)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with staged(destination, sweep=True) as folder:
            folder.mkdir()
            yield folder
            _check_replaceable(destination, output_dir)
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
