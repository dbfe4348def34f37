"""The tf.train.Example that a device must hold."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    dtype: str  # What the model takes: "float32", "float64", "int32", "int64", "bool", "string" and the like.
    shape: tuple[int, ...]  # Of one example.
    minimum: float | None = None  # If it is above the type's own.

    @property
    def stored_as(self) -> str:
        """The list that holds it in a tf.train.Feature."""
        if self.dtype == "string":
            return "bytes_list"
        return "float_list" if "float" in self.dtype else "int64_list"


@dataclasses.dataclass(frozen=True)
class ExampleSchema:
    inputs: tuple[Feature, ...]
    label: Feature | None  # A task that finds statistics has none.
    more_labels: tuple[Feature, ...] = ()  # For a model with several outputs.
    weight: Feature | None = None  # The example's, in the loss.
    person: Feature | None = (
        None  # Whose the example is, where that is the unit of privacy. No model takes it.
    )

    @property
    def labels(self) -> tuple[Feature, ...]:
        return (self.label, *self.more_labels) if self.label else ()

    @property
    def features(self) -> tuple[Feature, ...]:
        return (*self.inputs, *self.labels, *filter(None, [self.weight, self.person]))
