"""The middle of the compiler: compose each process, lower it and audit it."""

import contextlib
from collections.abc import Iterator, Sequence

from tensorflow.python.framework import config

from task_builder.audit.auditor import audit
from task_builder.bundle import layout
from task_builder.lowering.canonical import serialize
from task_builder.lowering.examples import batching_graph
from task_builder.lowering.rounds import lower
from task_builder.metrics.fitting import Metric
from task_builder.models.model import Model
from task_builder.processes import composing
from task_builder.targets.compiled import Phase
from task_builder.task import Task


@contextlib.contextmanager
def _unseeded_ops_allowed() -> Iterator[None]:
    """After the caller's enable_op_determinism, TensorFlow refuses to trace the noise, which must have no seed."""
    was_deterministic = config.is_op_determinism_enabled()
    config.disable_op_determinism()
    try:
        yield
    finally:
        if was_deterministic:
            config.enable_op_determinism()


@_unseeded_ops_allowed()
def compile_phases(task: Task, model: Model, metrics: Sequence[Metric]) -> dict[str, Phase]:
    """Returns the phases that the task's mode asks for."""
    phases = {}
    batching = batching_graph(model, task.batch_size)
    process = task.training and composing.compose_training(model, metrics, task.training, task.max_batches)
    initialize = process.initialize if process else composing.weights_only_state(model)
    initialize_proto = serialize(initialize)

    if process and (training := task.built_training):
        next_ = serialize(process.next)
        lowered = lower(initialize_proto, next_, model.schema, batching)
        traffic = audit(lowered, training.privacy, only_noised_values=training.release_only_noised_values)
        computations = {
            "initialize": initialize_proto,
            "next": next_,
            "get_model_weights": serialize(process.get_model_weights),
        }
        phases[layout.TRAINING] = Phase(computations, lowered.round, traffic)

    if task.evaluation:
        next_ = serialize(composing.compose_evaluation(model, metrics, task.max_batches, initialize).next)
        lowered = lower(None, next_, model.schema, batching)
        computations = {"initialize": initialize_proto, "next": next_}
        phases[layout.EVALUATION] = Phase(computations, lowered.round, audit(lowered))
    return phases
