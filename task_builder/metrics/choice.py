"""A metric as the spec asks for it."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class MetricChoice:
    """A parameter that is None was left out or given its default, so choices that mean the same are equal."""

    name: str  # The catalog's spelling.
    # What it is reported as: the name, with any parameters. Only [a-z0-9_.-], so it can name a tensor.
    key: str
    field: str = dataclasses.field(default="", compare=False)  # Where the spec asks for it.
    threshold: float | None = None
    class_id: int | None = None
    top_k: int | None = None
    num_thresholds: int | None = None
    multi_label: bool | None = None

    @property
    def parameter(self) -> str:
        """The text of a Metric.parameter that gives this choice back."""
        values = {name: getattr(self, name) for name in PARAMETER_NAMES}
        return ", ".join(
            f"{name}={str(value).lower()}" for name, value in values.items() if value is not None
        )


PARAMETER_NAMES = ("threshold", "class_id", "top_k", "num_thresholds", "multi_label")
