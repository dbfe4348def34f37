"""What a caller can choose about a search."""

import dataclasses
import numbers
from collections.abc import Iterator, Sequence

from task_builder.diagnostics import Diagnostic, InputError, error
from task_builder.simulation.options import SimulationOptions
from task_builder.user_files import PathLike

DEFAULT_COHORT = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneOptions:
    """Each has the meaning of the command's flag of the same name. A bad value raises InputError."""

    trials: int = 40
    minutes: float | None = None
    metric: str = "loss"
    rounds: int | None = None
    cohort: int | None = None
    seed: int = 0
    eval_data: PathLike | None = None
    client_column: str = "client"
    encoding: str | None = None
    split: int | None = None
    label_skew: float | None = None
    targets: Sequence[str] | None = None
    storage: str | None = dataclasses.field(default=None, repr=False)  # It may hold a password.
    run_dir: PathLike | None = None
    output: PathLike | None = None

    def __post_init__(self) -> None:
        problems = list(self._problems())
        try:
            self.simulation()
        except InputError as failure:
            problems += failure.diagnostics
        if problems:
            raise InputError(*problems)

    def simulation(self) -> SimulationOptions:
        shared = (field.name for field in dataclasses.fields(SimulationOptions))
        return SimulationOptions(**{name: getattr(self, name) for name in shared if hasattr(self, name)})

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
