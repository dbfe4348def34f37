"""What the caller may change about a spec without editing it."""

import dataclasses
import os

from task_builder.privacy.history import History


@dataclasses.dataclass(frozen=True)
class ResolveOptions:
    population_name: str | None = None  # Replaces the spec's.
    saved_model: str | os.PathLike[str] | None = None  # Replaces model.path. Relative to the working folder.
    skip_dp_check: bool = False  # Noise that overspends the budget is a warning, not an error.
    skip_dp_aggregator: bool = False  # No clipping, no noise and no guarantee.
    build_artifact_only: bool = False  # The artifact_building URLs are required.
    servers_sample: bool = False  # There is a serving target, and each can sample.
    # What the files of earlier_tasks, and the model's, say.
    history: History = dataclasses.field(default_factory=History)
