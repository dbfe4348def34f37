"""The resolved task: every default filled in and the noise calibrated.

Every back end and the report read this one value, so they cannot disagree. Enum members are named as in the spec.
"""

import dataclasses
import enum
import pathlib
from collections.abc import Mapping
from typing import ClassVar

from task_builder.privacy.plan import MetricsNoise, PrivacyPlan, Unit
from task_builder.privacy.server_steps import Schedule, ServerSteps
from task_builder.runtime.data_settings import DataSettings
from task_builder.runtime.round.graphs import EVALUATION, TRAINING
from task_builder.runtime.schema import ExampleSchema, Feature
from task_builder.spec.metrics import MetricChoice
from task_builder.spec.tally import Tally
from task_builder.support.diagnostics import quoted


class Mode(enum.Enum):
    TRAINING_ONLY = enum.auto()
    TRAINING_AND_EVAL = enum.auto()
    EVAL_ONLY = enum.auto()
    STATISTICS = enum.auto()


class Algorithm(enum.Enum):
    FED_AVG = enum.auto()
    FED_SGD = enum.auto()
    FED_PROX = enum.auto()


@dataclasses.dataclass(frozen=True)
class Optimizer:
    name: str  # A key of catalog.OPTIMIZERS.
    learning_rate: float
    parameters: Mapping[str, float]  # Has every key of that entry's defaults.


@dataclasses.dataclass(frozen=True)
class Cohort:
    """The devices of one round."""

    report_goal: int
    max_aggregation_size: int
    example_selector_uri: str


@dataclasses.dataclass(frozen=True)
class Training:
    name: ClassVar[str] = TRAINING
    algorithm: Algorithm
    client_optimizer: Optimizer  # Unused by FED_SGD.
    server_optimizer: Optimizer
    schedule: Schedule
    client_epochs: int
    proximal_strength: float  # 0 except for FED_PROX.
    cohort: Cohort
    privacy: PrivacyPlan | None  # None when built without a DP aggregator.
    release_only_noised_values: bool

    @property
    def server_steps(self) -> ServerSteps:
        """An adaptive optimizer is taken for SGD with its first moment's momentum."""
        parameters = self.server_optimizer.parameters
        return ServerSteps(parameters.get("momentum", parameters.get("beta_1", 0.0)), self.schedule)

    @property
    def metrics_noise(self) -> MetricsNoise | None:
        return self.privacy.metrics if self.privacy else None

    @property
    def sends_exact_values(self) -> bool:
        return not (self.release_only_noised_values or self.metrics_noise)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    name: ClassVar[str] = EVALUATION
    cohort: Cohort
    every_rounds: int | None  # Exactly one of these two is set.
    every_hours: int | None
    traffic_weight: int
    source_population: str
    source_task_id: int  # 0 when the spec leaves it to the upload.
    max_participations: int | None  # The most evaluations that one device joins.
    # Of a task that only evaluates, unless its metrics are exact. Beside training, that plan covers the evaluation.
    privacy: PrivacyPlan | None = None


@dataclasses.dataclass(frozen=True)
class LabelSettings:
    ignore_class: int | None = None
    class_weights: tuple[float, ...] = ()
    dtype: str = ""
    shape: tuple[int, ...] = ()

    @property
    def stated(self) -> list[str]:
        """The spec's names of those that it sets."""
        values = (self.ignore_class is not None, self.class_weights, self.dtype, self.shape)
        names = ("ignore_class", "class_weights", "label_dtype", "label_shape")
        return [name for name, value in zip(names, values, strict=True) if value]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputSettings:
    name: str = ""  # Empty for a model's only output.
    path: str = "model"  # Of its block in the spec.
    loss: str | None = None
    from_logits: bool | None = None
    loss_weight: float | None = None
    label: LabelSettings = LabelSettings()

    def field(self, name: str) -> str:
        return f"{self.path}.{name}"

    def line(self, setting: str) -> str:
        """How a spec gives this output a setting."""
        inner = f"outputs {{ name: {quoted(self.name)} {setting} }}" if self.name else setting
        return f"model {{ {inner} }}"


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    # A str is a gs:// URL. A relative path is already joined to the spec's folder.
    path: pathlib.Path | str | None
    loss: str | None
    from_logits: bool | None
    label_name: str  # Empty when the spec has none.
    label: LabelSettings = LabelSettings()
    outputs: tuple[OutputSettings, ...] = ()
    weight_name: str = ""  # The feature that holds each example's weight.
    initialize_adapters: bool = False
    adapted_to_public_data: bool = False
    outcome_share: float | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    population_name: str
    mode: Mode
    rounds: int
    use_daf: bool
    model: ModelSettings
    batch_size: int
    max_batches: int | None
    minimum_separation: int
    separation_index: int  # The spec's min_separation_policy.current_index.
    min_example_count: int
    metrics: tuple[MetricChoice, ...]  # Known names, each once. Whether they fit the model is decided later.
    unknown_metrics: Mapping[str, str]  # Name as written -> the reason it is rejected.
    # With EVAL_ONLY this is the training that the spec describes, if it describes one in full. It is not built
    # and nothing is claimed for it; it only fixes the type of the state that the evaluation process accepts.
    training: Training | None
    evaluation: Evaluation | None
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    tally: Tally | None = None  # With STATISTICS, whose `training` adds this up and takes no step.

    @property
    def bands(self) -> int:
        """Of banded noise, and otherwise 0."""
        return self.training.privacy.strategy.bands if self.training and self.training.privacy else 0

    @property
    def phases(self) -> tuple[Training | Evaluation, ...]:
        """What is built, in order. Each is compiled to a round of its own, in a folder with its name."""
        return tuple(phase for phase in (self.built_training, self.evaluation) if phase)

    @property
    def built_training(self) -> Training | None:
        return None if self.mode is Mode.EVAL_ONLY else self.training

    @property
    def privacy(self) -> PrivacyPlan | None:
        """The guarantee of what is built."""
        return self.phases[0].privacy if self.phases else None

    def schema_for(self, model: ExampleSchema) -> ExampleSchema:
        """What the task's examples hold: the model's features, and whose each is."""
        person = Feature(self.data.person_column, "string", ()) if self.unit is Unit.PERSON else None
        return dataclasses.replace(model, person=person)

    @property
    def unit(self) -> Unit:
        return self.privacy.request.unit if self.privacy else Unit.PARTICIPANT

    @property
    def plan_with_noised_metrics(self) -> PrivacyPlan | None:
        return self.privacy if self.privacy and self.privacy.metrics else None
