"""The middle of the compiler: composes each process, lowers it and audits it, for the targets to emit."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from task_builder.compiler.graph.internals import unseeded_ops_allowed
from task_builder.compiler.lowering.examples import batching_graph, parsing_graph
from task_builder.compiler.lowering.rounds import Lowered, Sampled, lower, record_width
from task_builder.compiler.lowering.walker import serialize
from task_builder.compiler.processes import composing, record_steps
from task_builder.compiler.processes.measuring import Meter
from task_builder.compiler.processes.noised_metrics import NoisedMeter
from task_builder.compiler.processes.statistics import compose_statistics
from task_builder.compiler.verify.mixing import refuse_mixing
from task_builder.compiler.verify.site_steps import verify_steps
from task_builder.compiler.verify.traffic import Traffic
from task_builder.compiler.verify.verifier import evaluation_claims, step_claims, training_claims, verify
from task_builder.models.metrics.bounded import bounded_loss
from task_builder.models.metrics.fitting import Metric
from task_builder.models.model import Model
from task_builder.privacy.plan import PrivacyPlan
from task_builder.proto.report_pb2 import TaskReport
from task_builder.runtime.round import graphs
from task_builder.runtime.schema import ExampleSchema
from task_builder.spec.metrics_noise import vector_bound
from task_builder.spec.tally import Tally
from task_builder.spec.task import Evaluation, Task, Training
from task_builder.support.diagnostics import Diagnostic, InputError

_MOST_BAND_BYTES = 3 << 29  # Of all the bands together. A checkpoint's tensor must stay under 2 GiB.
_MOST_PERSON_VALUES = 1 << 28


@dataclasses.dataclass(frozen=True)
class Phase:
    """Training or evaluation."""

    computations: Mapping[str, Any]  # TFF's protos by name: initialize, next, and perhaps get_model_weights.
    round: graphs.Round
    traffic: Traffic


@dataclasses.dataclass(frozen=True)
class Compiled:
    task: Task
    model: Model
    phases: Mapping[str, Phase]  # By graphs.TRAINING and EVALUATION; only those that the mode asks for.
    skip_flex_ops_check: bool = False

    @property
    def weights(self) -> dict[str, np.ndarray]:
        return graphs.named_weights(self.model.trainable, self.model.non_trainable)


@dataclasses.dataclass(frozen=True)
class Emitted:
    warnings: tuple[Diagnostic, ...] = ()
    report: TaskReport = dataclasses.field(default_factory=TaskReport)  # Merged into the bundle's report.


@unseeded_ops_allowed()
def compile_phases(task: Task, model: Model, metrics: Sequence[Metric]) -> dict[str, Phase]:
    """By name, for each of the task's phases."""
    if task.tally and task.training:
        return {task.training.name: _statistics(task, task.tally, task.training, model)}
    _require_room_for_bands(task, model)
    compiler = (_SiteSteps if task.unit.within_a_site else _WholeUpdates)(task, model, metrics)
    return {phase.name: getattr(compiler, phase.name)(phase) for phase in task.phases}


class _WholeUpdates:
    """The server adds the noise. There is a method for each kind of phase, with its name."""

    def __init__(self, task: Task, model: Model, metrics: Sequence[Metric]) -> None:
        self._task, self._model, self._bound = task, model, _vector_bound(metrics)
        self._batching = batching_graph(model, task.batch_size)
        trainer, self._evaluator = _meters(task, model, metrics)
        self._process: Any = task.training and composing.compose_training(
            model, trainer, task.training, task.max_batches
        )
        self._initialize = (
            self._process.initialize if self._process else composing.untrained_state(model, self._evaluator)
        )
        self._first = serialize(self._initialize)

    def training(self, training: Training) -> Phase:
        claims = training_claims(training, self._bound)
        return self._phase(claims, next=self._process.next, get_model_weights=self._process.get_model_weights)

    def evaluation(self, _: Evaluation) -> Phase:
        process = composing.compose_evaluation(
            self._model, self._evaluator, self._task.max_batches, self._initialize
        )
        return self._phase(evaluation_claims(self._task, self._bound), next=process.next)

    def _phase(self, claims: Any, **computations: Any) -> Phase:
        protos = {"initialize": self._first} | {name: serialize(each) for name, each in computations.items()}
        lowered = lower(self._first, protos["next"], self._model.schema, self._batching)
        return Phase(protos, lowered.round, verify(lowered, claims))


class _SiteSteps:
    """Each site adds the noise, in private steps."""

    def __init__(self, task: Task, model: Model, metrics: Sequence[Metric]) -> None:
        assert task.privacy and task.training
        refuse_mixing(model)
        self._plan, self._model, self._bound = task.privacy, model, _vector_bound(metrics)
        trainer, self._evaluator = _meters(task, model, metrics)
        self._process = record_steps.compose_training(model, trainer, task.training)
        self._first, self._schema = serialize(self._process.initialize), _schema_at_sites(task, model)

    def training(self, training: Training) -> Phase:
        sampled = _sampled(self._plan, training.cohort.report_goal, takes_all=False)
        return self._phase(self._process.next, sampled, training=True)

    def evaluation(self, evaluation: Evaluation) -> Phase:
        goal = evaluation.cohort.report_goal
        process = record_steps.compose_evaluation(
            self._model, self._evaluator, self._plan, goal, self._process.initialize
        )
        # Everyone: with a limit on batches, adding one would push another out.
        return self._phase(process.next, _sampled(self._plan, goal, takes_all=True), training=False)

    def _phase(self, computation: Any, sampled: Sampled, *, training: bool) -> Phase:
        claims = step_claims(self._plan, self._bound, training=training)
        return _phase_at_sites(self._first, serialize(computation), self._schema, sampled, claims)


def _phase_at_sites(first: Any, next_: Any, schema: ExampleSchema, sampled: Sampled, claims: Any) -> Phase:
    lowered = lower(first, next_, schema, parsing_graph(schema), sampled)
    _require_room_for_a_person(lowered, sampled.most_rows)
    return Phase({"initialize": first, "next": next_}, lowered.round, verify_steps(lowered, claims))


def _schema_at_sites(task: Task, model: Model) -> ExampleSchema:
    schema = task.schema_for(model.schema)
    if schema.person and schema.person.name in [feature.name for feature in model.schema.features]:
        message = f"data.person_column is {schema.person.name!r}, which is also one of the model's features"
        raise InputError.of(message, "give that column another name", field="data.person_column")
    return schema


def _require_room_for_a_person(lowered: Lowered, most_rows: int) -> None:
    """A site that ran out of memory would show that a person with many rows was drawn."""
    width = record_width(lowered.record_sums)
    if most_rows > (fitting := max(_MOST_PERSON_VALUES // width, 1)):
        raise InputError.of(
            f"one person's {most_rows:,} rows would take {most_rows * width / 2**27:.1f} GiB",
            f"lower max_examples_per_person to {fitting:,}, or train or count less",
            field="differential_privacy.max_examples_per_person",
        )


def _sampled(plan: PrivacyPlan, report_goal: int, *, takes_all: bool) -> Sampled:
    records = plan.request.records
    assert records
    steps, odds = (
        (1, (1, 1)) if takes_all else (records.steps, (records.batch_size, records.records_per_site))
    )
    return Sampled(steps, odds, records.most_rows, dict(records.sizes), report_goal)


def _statistics(task: Task, tally: Tally, training: Training, model: Model) -> Phase:
    process = compose_statistics(tally, model, training)
    first, next_ = serialize(process.initialize), serialize(process.next)
    if training.privacy and task.unit.within_a_site:
        sampled = _sampled(training.privacy, training.cohort.report_goal, takes_all=True)
        claims = step_claims(training.privacy, tally.bound, training=True)
        return _phase_at_sites(first, next_, _schema_at_sites(task, model), sampled, claims)
    lowered = lower(first, next_, model.schema, batching_graph(model, task.batch_size))
    traffic = verify(lowered, training_claims(training, tally.bound))
    return Phase({"initialize": first, "next": next_}, lowered.round, traffic)


def band_bytes(task: Task, model: Model) -> int:
    """The server keeps the noise of each band but the first, in float64."""
    return 8 * max(task.bands - 1, 0) * sum(weight.size for weight in model.trainable)


def _require_room_for_bands(task: Task, model: Model) -> None:
    if (size := band_bytes(task, model)) > _MOST_BAND_BYTES:
        most = 1 + _MOST_BAND_BYTES // (8 * sum(weight.size for weight in model.trainable))
        message = (
            f"the server would keep {size / 2**30:.1f} GiB of noise for the bands, and a checkpoint holds 1.5"
        )
        raise InputError.of(
            message, f"set bands to {most} or fewer, or use BLT", field="differential_privacy.bands"
        )


def _vector_bound(metrics: Sequence[Metric]) -> float:
    return vector_bound([metric.choice for metric in metrics])


def _meters(task: Task, model: Model, metrics: Sequence[Metric]) -> tuple[Meter, Meter]:
    """For training and for evaluation."""
    plan, exact = task.plan_with_noised_metrics, Meter(model.outputs, metrics)
    if not (plan and plan.metrics and plan.request.metrics):
        return exact, exact
    loss, bound, cap = bounded_loss(model.outputs), _vector_bound(metrics), plan.request.metrics.cap
    # Both keep the same state. In a task with one phase, the other's meter only makes that.
    training, evaluation = plan.metrics.training, plan.metrics.evaluation
    trainer = NoisedMeter(model.outputs, metrics, loss, cap, bound, training or evaluation or 0)
    return trainer, dataclasses.replace(trainer, noise_multiplier=evaluation or training)
