"""What a caller can choose about a rehearsal."""

import dataclasses
import numbers

from task_builder.diagnostics import InputError, error
from task_builder.simulation.options import SimulationOptions
from task_builder.user_files import PathLike

EDGE = "edge"
_AS_IN_SIMULATE = ("rounds", "eval_data", "client_column", "encoding", "split", "label_skew", "run_dir")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RehearsalOptions:
    """Each has the meaning of the command's flag of the same name. A bad value raises InputError."""

    rounds: int | None = None
    eval_data: PathLike | None = None
    client_column: str = SimulationOptions.client_column
    encoding: str | None = None
    split: int | None = None
    label_skew: float | None = None
    run_dir: PathLike | None = None
    target: str | None = None
    browsers: int = 0

    def __post_init__(self) -> None:
        self.for_simulation()
        if not (isinstance(self.browsers, numbers.Integral) and self.browsers >= 0):
            raise InputError(error(f"--browsers is {self.browsers!r}", "give a whole number, 0 or more"))
        if self.browsers and self.target not in (None, EDGE):
            raise InputError(error("browsers can join only an edge job", f"use --target={EDGE}"))

    def for_simulation(self) -> SimulationOptions:
        return SimulationOptions(**{name: getattr(self, name) for name in _AS_IN_SIMULATE})
