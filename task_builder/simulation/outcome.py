"""What a simulation gives back."""

import dataclasses
import pathlib
from collections.abc import Mapping, Sequence

from task_builder.diagnostics import Diagnostic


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
