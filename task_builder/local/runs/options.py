"""What a caller can choose about a simulation, a rehearsal or a search."""

import dataclasses
import numbers
import os
from collections.abc import Iterator, Sequence

from task_builder.runtime.text_encoding import why_no_encoding
from task_builder.spec.resolve.serving import why_no_dropouts
from task_builder.support.diagnostics import Diagnostic, InputError, error
from task_builder.support.user_files import PathLike

DEVICE_RUNTIMES = ("tensorflow", "tflite", "litert")
_LEAST = {"rounds": 1, "seed": 0, "split": 1, "cohort": 1}
_MOST = 2**63 - 1
EDGE = "edge"
DEFAULT_COHORT = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RunOptions:
    rounds: int | None = None
    eval_data: PathLike | None = None
    client_column: str = "client"
    encoding: str | None = None
    split: int | None = None
    label_skew: float | None = None
    run_dir: PathLike | None = None

    def for_simulation(self) -> "SimulationOptions":
        shared = (field.name for field in dataclasses.fields(SimulationOptions))
        return SimulationOptions(**{name: getattr(self, name) for name in shared if hasattr(self, name)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimulationOptions(_RunOptions):
    """Each has the meaning of the command's flag of the same name. A bad value raises InputError."""

    seed: int | None = dataclasses.field(default=None, repr=False)
    cohort: int | None = None
    dropouts: float | None = None
    device_runtime: str = "tensorflow"
    baselines: bool = False

    def __post_init__(self) -> None:
        if problems := list(self._problems()):
            raise InputError(*problems)
        # NumPy's numbers are welcome, but cannot be written as JSON.
        for name, kind in (*((name, int) for name in _LEAST), ("label_skew", float), ("dropouts", float)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, kind(value))
        if self.run_dir:
            object.__setattr__(self, "run_dir", os.path.expanduser(self.run_dir))

    def _problems(self) -> Iterator[Diagnostic]:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, numbers.Integral) and least <= int(value) <= _MOST
            ):
                yield error(f"--{name} is {value!r}", f"give a whole number from {least} to 2^63 - 1")
        if self.label_skew is not None:
            if not (isinstance(self.label_skew, numbers.Real) and 1e-6 <= self.label_skew <= 1e6):
                yield error(
                    f"--label_skew is {self.label_skew!r}, but must be from 1e-6 to 1e6",
                    "0.1 gives each client few classes, and 100 nearly the pooled mix",
                )
            if self.split is None:
                yield error("--label_skew needs --split", "add --split with the number of clients to make")
        if self.dropouts is not None and (refusal := why_no_dropouts(self.dropouts)):
            yield refusal
        if self.baselines not in (True, False):
            yield error(f"--baselines is {self.baselines!r}", "give True or False")
        if self.device_runtime not in DEVICE_RUNTIMES:
            yield error(f"--device_runtime is {self.device_runtime!r}", f"use {' or '.join(DEVICE_RUNTIMES)}")
        if self.encoding and (problem := why_no_encoding(self.encoding)):
            yield error(f"--encoding: {problem}")
        for name in ("eval_data", "client_column", "encoding", "run_dir"):
            if getattr(self, name) == "":
                yield error(f"--{name} is empty", "give it a value, or leave the flag out")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RehearsalOptions(_RunOptions):
    """Each has the meaning of the command's flag of the same name. A bad value raises InputError."""

    target: str | None = None
    browsers: int = 0
    app: PathLike | None = None

    def __post_init__(self) -> None:
        self.for_simulation()
        if not (isinstance(self.browsers, numbers.Integral) and self.browsers >= 0):
            raise InputError.of(f"--browsers is {self.browsers!r}", "give a whole number, 0 or more")
        if self.app == "":
            raise InputError.of("--app is empty", "give it a value, or leave the flag out")
        if self.app and self.browsers:
            raise InputError.of("--app and --browsers each serve a page", "leave one of them out")
        if (self.browsers or self.app) and self.target not in (None, EDGE):
            raise InputError.of("browsers can join only an edge job", f"use --target={EDGE}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneOptions(_RunOptions):
    """Each has the meaning of the command's flag of the same name. A bad value raises InputError."""

    trials: int = 40
    minutes: float | None = None
    metric: str = "auto"
    cohort: int | None = None
    seed: int = 0
    targets: Sequence[str] | None = None
    storage: str | None = dataclasses.field(default=None, repr=False)  # It may hold a password.
    output: PathLike | None = None

    def __post_init__(self) -> None:
        problems = list(self._problems())
        try:
            self.for_simulation()
        except InputError as failure:
            problems += failure.diagnostics
        if problems:
            raise InputError(*problems)

    def _problems(self) -> Iterator[Diagnostic]:
        if not (isinstance(self.trials, numbers.Integral) and self.trials >= 1):
            yield error(f"--trials is {self.trials!r}", "give a whole number from 1")
        if self.minutes is not None and not (isinstance(self.minutes, numbers.Real) and self.minutes > 0):
            yield error(f"--minutes is {self.minutes!r}", "give a number above 0")
        if self.seed is None:
            yield error("--seed is None", "give a whole number: trials are compared on the same draws")
        for name in ("storage", "output"):
            if getattr(self, name) == "":
                yield error(f"--{name} is empty", "give it a value, or leave the flag out")
