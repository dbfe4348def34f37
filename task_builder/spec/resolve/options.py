"""What the caller may change about a spec without editing it."""

import dataclasses
import os

from task_builder.privacy.history import History
from task_builder.spec.statistics import Statistics


@dataclasses.dataclass(frozen=True)
class Serving:
    """What the targets' servers do."""

    samples: bool = False  # There is one, and each draws a secret sample when the spec states it.
    keeps_separation: bool = True  # None is known not to.
    over_selects: bool = True  # One invites more participants than the report goal.
    evaluates_once: bool = False  # There is one, and each runs a single round of a task that only evaluates.
    aggregates_securely: bool = True  # There is one, and each can.


@dataclasses.dataclass(frozen=True)
class ResolveOptions:
    population_name: str | None = None  # Replaces the spec's.
    saved_model: str | os.PathLike[str] | None = None  # Replaces model.path. Relative to the working folder.
    skip_dp_check: bool = False  # Noise that overspends the budget is a warning, not an error.
    skip_dp_aggregator: bool = False  # No clipping, no noise and no guarantee.
    build_artifact_only: bool = False  # The artifact_building URLs are required.
    serving: Serving = Serving()
    # What the files of earlier_tasks, and the model's, say.
    history: History = dataclasses.field(default_factory=History)
    statistics: Statistics | None = None  # What the file of data.statistics says.
