"""What a caller can choose about a build, beyond the spec."""

import dataclasses
from collections.abc import Sequence

from task_builder.targets import DEFAULT_TARGETS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Each has the meaning of the command's flag of the same name."""

    targets: Sequence[str] = DEFAULT_TARGETS
    population_name: str | None = None
    skip_dp_check: bool = False
    skip_dp_aggregator: bool = False
    skip_flex_ops_check: bool = False
    build_artifact_only: bool = False
    strict: bool = False
