"""The middle of the compiler: composes each process, lowers it and audits it, for the targets to emit."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from task_builder.compiler.graph.internals import unseeded_ops_allowed
from task_builder.compiler.lowering.examples import batching_graph, parsing_graph
from task_builder.compiler.lowering.rounds import Sampled, lower
from task_builder.compiler.lowering.walker import serialize
from task_builder.compiler.processes import composing, record_steps
from task_builder.compiler.processes.measuring import Meter
from task_builder.compiler.processes.noised_metrics import NoisedMeter
from task_builder.compiler.verify.mixing import refuse_mixing
from task_builder.compiler.verify.site_steps import verify_steps
from task_builder.compiler.verify.traffic import Traffic
from task_builder.compiler.verify.verifier import evaluation_claims, step_claims, training_claims, verify
from task_builder.models.metrics.bounded import bounded_loss
from task_builder.models.metrics.fitting import Metric
from task_builder.models.model import Model
from task_builder.proto.report_pb2 import TaskReport
from task_builder.runtime.round import graphs
from task_builder.spec.metrics_noise import vector_bound
from task_builder.spec.task import Task
from task_builder.support.diagnostics import Diagnostic, InputError, error

_MOST_BAND_BYTES = 3 << 29  # Of all the bands together. A checkpoint's tensor must stay under 2 GiB.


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
    """Returns the phases that the task's mode asks for."""
    if task.plan_for_records:
        return _record_level_phases(task, model, metrics)
    _require_room_for_bands(task, model)
    phases = {}
    batching = batching_graph(model, task.batch_size)
    trainer, evaluator = _meters(task, model, metrics)
    process = task.training and composing.compose_training(model, trainer, task.training, task.max_batches)
    initialize = process.initialize if process else composing.untrained_state(model, evaluator)
    initialize_proto = serialize(initialize)
    bound = _vector_bound(metrics)

    if process and (training := task.built_training):
        next_ = serialize(process.next)
        lowered = lower(initialize_proto, next_, model.schema, batching)
        traffic = verify(lowered, training_claims(training, bound))
        computations = {
            "initialize": initialize_proto,
            "next": next_,
            "get_model_weights": serialize(process.get_model_weights),
        }
        phases[graphs.TRAINING] = Phase(computations, lowered.round, traffic)

    if task.evaluation:
        next_ = serialize(composing.compose_evaluation(model, evaluator, task.max_batches, initialize).next)
        lowered = lower(initialize_proto, next_, model.schema, batching)
        computations = {"initialize": initialize_proto, "next": next_}
        phases[graphs.EVALUATION] = Phase(
            computations, lowered.round, verify(lowered, evaluation_claims(task, bound))
        )
    return phases


def _record_level_phases(task: Task, model: Model, metrics: Sequence[Metric]) -> dict[str, Phase]:
    plan, training = task.plan_for_records, task.built_training
    assert plan and training and plan.request.records
    records = plan.request.records
    refuse_mixing(model)
    trainer, evaluator = _meters(task, model, metrics)
    process = record_steps.compose_training(model, trainer, training)
    initialize, parsing = serialize(process.initialize), parsing_graph(model.schema)

    def phase(computation: Any, sampled: Sampled, *, training: bool) -> Phase:
        next_ = serialize(computation)
        lowered = lower(initialize, next_, model.schema, parsing, sampled)
        traffic = verify_steps(lowered, step_claims(plan, _vector_bound(metrics), training=training))
        return Phase({"initialize": initialize, "next": next_}, lowered.round, traffic)

    sampled = Sampled(records.steps, (records.batch_size, records.records_per_site))
    phases = {graphs.TRAINING: phase(process.next, sampled, training=True)}
    if task.evaluation:
        goal = task.evaluation.cohort.report_goal
        evaluation = record_steps.compose_evaluation(model, evaluator, goal, process.initialize)
        # Every record: with a limit on batches, adding one would push another out.
        phases[graphs.EVALUATION] = phase(evaluation.next, Sampled(1, (1, 1)), training=False)
    return phases


def band_bytes(task: Task, model: Model) -> int:
    """The server keeps the noise of each band but the first, in float64."""
    return 8 * max(task.bands - 1, 0) * sum(weight.size for weight in model.trainable)


def _require_room_for_bands(task: Task, model: Model) -> None:
    if (size := band_bytes(task, model)) > _MOST_BAND_BYTES:
        most = 1 + _MOST_BAND_BYTES // (8 * sum(weight.size for weight in model.trainable))
        message = (
            f"the server would keep {size / 2**30:.1f} GiB of noise for the bands, and a checkpoint holds 1.5"
        )
        raise InputError(
            error(message, f"set bands to {most} or fewer, or use BLT", field="differential_privacy.bands")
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
