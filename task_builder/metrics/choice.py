"""A metric as the spec asks for it."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class MetricChoice:
    name: str  # The catalog's spelling.
    key: str  # What it is reported as: the name, with any parameters. Only [a-z0-9_.-], so it can name a tensor.
    field: str = dataclasses.field(default="", compare=False)  # Where the spec asks for it.
