"""What a caller can choose about a simulation."""

import dataclasses
import numbers
import os
from collections.abc import Iterator

from task_builder.diagnostics import Diagnostic, InputError, error
from task_builder.frontend.resolve.serving import why_no_dropouts
from task_builder.runtime.text_encoding import why_no_encoding
from task_builder.user_files import PathLike

DEVICE_RUNTIMES = ("tensorflow", "tflite", "litert")
_LEAST = {"rounds": 1, "seed": 0, "split": 1, "cohort": 1}
_MOST = 2**63 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimulationOptions:
    """Each has the meaning of the command's flag of the same name. A bad value raises InputError."""

    rounds: int | None = None
    seed: int | None = dataclasses.field(default=None, repr=False)
    cohort: int | None = None
    dropouts: float | None = None
    eval_data: PathLike | None = None
    client_column: str = "client"
    encoding: str | None = None
    split: int | None = None
    label_skew: float | None = None
    device_runtime: str = "tensorflow"
    run_dir: PathLike | None = None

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
        if self.device_runtime not in DEVICE_RUNTIMES:
            yield error(f"--device_runtime is {self.device_runtime!r}", f"use {' or '.join(DEVICE_RUNTIMES)}")
        if self.encoding and (problem := why_no_encoding(self.encoding)):
            yield error(f"--encoding: {problem}")
        for name in ("eval_data", "client_column", "encoding", "run_dir"):
            if getattr(self, name) == "":
                yield error(f"--{name} is empty", "give it a value, or leave the flag out")
