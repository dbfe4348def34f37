"""What a simulation adds to its copy of the report page."""

import dataclasses
from collections.abc import Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class SimulationRecord:
    """One simulated run.

    Attributes:
        caveats: How the run differs from the real task, in sentences.
        settings: What was run, as label and value, in the order to show.
        curves: (round, value) pairs under "train/<metric>", "eval/<metric>" or "clipped_share".
            A curve may be empty, and a value that is not finite leaves a gap.
        seeded: Whether the noise came from a chosen seed. Such a run is not private.
    """

    caveats: tuple[str, ...]
    settings: Mapping[str, str]
    curves: Mapping[str, Sequence[tuple[int, float]]]
    seeded: bool
