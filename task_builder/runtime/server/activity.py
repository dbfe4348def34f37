"""What a running job is doing. None of it depends on a secret draw, or on what a participant holds."""

import dataclasses
from collections.abc import Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class Activity:
    waits_for: str  # A phrase. Empty once the task is over.
    # For an edge job: the leaves that are in touch with the root and with their gateways, and those that once were.
    serving: Sequence[str] | None = None
    silent: Sequence[str] = ()
    told: Sequence[str] | None = None  # The leaves that have heard that the task is over.
    certificates: Mapping[str, float] = dataclasses.field(default_factory=dict)  # When each machine's ends.
