"""Where a run is kept, and whether a folder holds this very run."""

import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.local.runs.options import SimulationOptions
from task_builder.report.sections.baselines import Baselines
from task_builder.runtime.files import locked
from task_builder.runtime.stored import NewerFormatError, versioned
from task_builder.support import user_files
from task_builder.support.diagnostics import Diagnostic, InputError, printable

FORMAT_VERSION = 1
DESCRIPTION, METRICS, BASELINES = "run.json", "metrics.csv", "baselines.json"
COMMAND = "command"  # In the identity of a run that `simulate` did not make.

Identity = Mapping[str, Any]  # All that decides a run's course, by the name that the user knows it by.

HASHED = ("bundle", "spec", "model", "noise", "data", "--seed", "--data", "--eval_data")
_MOST_BYTES = 1 << 26  # A spec may list many class names.
_ELSEWHERE = "choose another --run_dir"


def identity_of(bundle: Bundle, options: SimulationOptions) -> Identity:
    """Lacks the data, which takes TensorFlow to read."""
    flags = ("cohort", "client_column", "split", "label_skew", "device_runtime")
    return {
        "bundle": bundle_key(bundle),
        "--seed": None if options.seed is None else digest(options.seed),
        **{f"--{flag}": getattr(options, flag) for flag in flags},
        # Without it, a run keeps the default folder that earlier releases gave it.
        **({} if options.dropouts is None else {"--dropouts": options.dropouts}),
        **({"--baselines": True} if options.baselines else {}),
    }


def bundle_key(bundle: Bundle) -> str:
    """The same for all the builds that may go on with one run."""
    # Two builds of one spec and model differ in their checkpoints' seeds, which a simulation does not use.
    used = {
        name: record.sha256
        for name, record in bundle.manifest.files.items()
        if name.startswith((f"{layout.ROUNDS}/", f"{layout.MODEL}/weights"))
    }
    # The resolved spec has absolute paths, which make no difference.
    spec = (bundle.path / layout.SPEC).read_text(encoding="utf-8").splitlines()
    return digest([used, [line for line in spec if not line.lstrip().startswith(("path:", "statistics:"))]])


def folder_for(bundle: Bundle, identity: Identity, run_dir: user_files.PathLike | None) -> pathlib.Path:
    """By default, the same command finds its run again, and any other starts a new one."""
    return pathlib.Path(run_dir or f"runs/{bundle.report.task.population_name}-{digest(identity)[:8]}")


def checked_folder(bundle: Bundle, identity: Identity, run_dir: user_files.PathLike | None) -> pathlib.Path:
    """Refuses what it can before the data is read."""
    check_place(folder := folder_for(bundle, identity, run_dir))
    if run_dir:
        check_contents(folder, identity)
    return folder


@dataclasses.dataclass(frozen=True)
class Listener:
    """A caller's callbacks."""

    notify: Callable[[str], None]
    on_round: Callable[[int, int, Mapping[str, float]], None]
    warn: Callable[[Diagnostic], None]

    @classmethod
    def of(cls, *callbacks: Callable[..., None] | None) -> "Listener":
        return cls(*(each or (lambda *_: None) for each in callbacks))


def describe(identity: Identity, **notes: Any) -> bytes:
    fields = {"format_version": FORMAT_VERSION, **notes, "identity": identity}
    return f"{json.dumps(fields, indent=2)}\n".encode()


def check_place(folder: pathlib.Path) -> None:
    user_files.check_outside_bundles(folder, folder, "--run_dir")


def check_contents(folder: pathlib.Path, identity: Identity, may_change: str = "--rounds") -> None:
    """Passes a folder that is missing, is empty, or holds a run with this identity."""
    with writing(folder):
        if not folder.exists():
            return
        if not folder.is_dir():
            raise refusal(folder, "this is a file, so the run cannot go here")
        if not (folder / DESCRIPTION).is_file():
            if any(not name.startswith(f".{DESCRIPTION}.") for name in os.listdir(folder)):
                raise refusal(folder, "the folder has other files in it, and is not a run folder")
            return
    with reading(folder) as fields:
        earlier = dict(fields["identity"])
    if earlier.get(COMMAND) != identity.get(COMMAND):
        maker = printable(str(earlier.get(COMMAND, "simulate")))
        raise refusal(folder, f"the run in this folder was made by `build_task {maker}`")
    if differences := [
        _difference(name, earlier.get(name), value)
        for name, value in {"--dropouts": None, "--baselines": None, **identity}.items()
        if earlier.get(name) != value
    ]:
        raise refusal(
            folder,
            f"the run in this folder was started with {' and '.join(differences)}",
            f"to resume it, change nothing but {may_change}; for a new run, {_ELSEWHERE} or delete this one",
        )


@contextlib.contextmanager
def claimed(folder: pathlib.Path, identity: Identity) -> Iterator[None]:
    """Makes the folder and locks it. The lock ends with the process, however that ends."""
    with contextlib.ExitStack() as stack:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(locked(folder))
            except BlockingIOError:
                help = f"wait for it to end, or {_ELSEWHERE}"
                raise refusal(folder, "another simulation is running in this folder", help) from None
        check_contents(folder, identity)
        yield


@contextlib.contextmanager
def writing(folder: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        message = f"cannot use the run folder: {failure.strerror or failure}"
        raise refusal(folder, message, f"put that right and run again, or {_ELSEWHERE}") from failure


def refusal(path: pathlib.Path, message: str, help: str = _ELSEWHERE) -> InputError:
    return InputError.of(message, help, at=path)


@contextlib.contextmanager
def reading(folder: pathlib.Path) -> Iterator[Mapping[str, Any]]:
    """Yields the contents of run.json. If the block finds them to have the wrong form, the file is damaged."""
    try:
        with (folder / DESCRIPTION).open("rb") as file:
            fields = versioned(file.read(_MOST_BYTES), FORMAT_VERSION)
        yield fields
    except NewerFormatError as failure:
        raise refusal(folder, f"the run {failure}", "upgrade task_builder") from None
    except OSError as failure:
        help = "run this as the folder's owner" if isinstance(failure, PermissionError) else ""
        raise refusal(folder, f"cannot read {DESCRIPTION}: {failure.strerror}", help) from None
    except (ValueError, KeyError, TypeError, RecursionError):
        help = "restore it, or delete the folder and run again"
        raise refusal(folder, f"{DESCRIPTION} is damaged, or is not a simulation's", help) from None


def _difference(name: str, earlier: Any, now: Any) -> str:
    if earlier is None:
        return f"no {name}"
    if name not in HASHED:
        return f"{name}={printable(str(earlier))}"
    if now is None:
        return name
    return f"other {name} (or it has changed since)" if name.endswith("data") else f"another {name}"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Simulation:
    """A finished run."""

    path: pathlib.Path  # The run folder.
    checkpoint: pathlib.Path  # The last round's.
    rounds: int
    # (round, value) pairs, by the column's name in metrics.csv.
    metrics: Mapping[str, Sequence[tuple[int, float]]] = dataclasses.field(repr=False)
    caveats: tuple[str, ...]  # How the run differs from the real task.
    warnings: tuple[Diagnostic, ...]
    statistics: pathlib.Path | None = None  # The statistics.json of a STATISTICS task.
    baselines: Baselines | None = dataclasses.field(default=None, repr=False)  # If they were asked for.
