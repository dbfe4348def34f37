"""The processes that protect a record or a person: each site runs DP-SGD, and the server averages what comes.

A site's data is a sequence with one Poisson-sampled batch for each step. In evaluation it is one batch of all records.
A batch holds the model's features and then, if the unit is a person, whose each record is.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.graph.nodes import Mark
from task_builder.compiler.processes import packing
from task_builder.compiler.processes.composing import compose_round
from task_builder.compiler.processes.local import ModelWeights
from task_builder.compiler.processes.measuring import Meter
from task_builder.compiler.processes.noised_metrics import NoisedMeter
from task_builder.compiler.processes.noisy_sum import NoisySum
from task_builder.compiler.processes.optimizers import build_optimizer
from task_builder.compiler.processes.record_gradients import (
    GRADIENT,
    STATISTICS,
    Factors,
    Part,
    Piece,
    by_record,
    clipped_sum,
    gradient_piece,
)
from task_builder.models.model import Model, Score
from task_builder.privacy.plan import PrivacyPlan, Unit
from task_builder.runtime.round.graphs import CLIP_SHARE, PERSON
from task_builder.spec.task import Training

templates = tff.learning.templates
UPLOADED_STATISTICS = "noised_statistics"


def batch_type(model: Model, plan: PrivacyPlan) -> tff.Type:
    person = [tf.TensorSpec([None], tf.string)] * (plan.request.unit is Unit.PERSON)
    return tff.types.tensorflow_to_type((*tf.nest.flatten(model.batch_spec), *person))


def features_and_people(model: Model, batch: Any) -> tuple[Sequence[tf.Tensor], dict[str, tf.Tensor]]:
    tensors, count = list(batch), len(model.schema.features)
    return tensors[:count], dict(zip([PERSON], tensors[count:], strict=False))


def _score(model: Model, weights: ModelWeights, record: Sequence[tf.Tensor], *, training: bool) -> Score:
    batch = tf.nest.pack_sequence_as(model.batch_spec, record)
    return model.score(weights.trainable, weights.non_trainable, batch, training=training)


def _statistics(meter: NoisedMeter, score: Score) -> Piece:
    """The vector of a participant whose only example is this record."""
    return Piece(tf.nest.flatten(meter.to_upload(meter.add_batch(meter.zeros(), score))))


def _weight_share(model: Model, score: Score) -> Piece:
    shares = [output.weight_share(each) for output, each in zip(model.outputs, score.outputs, strict=True)]
    return Piece([tf.add_n(shares) / len(shares)])


def _no_statistics(meter: NoisedMeter) -> tf.Tensor:
    return tf.zeros(tf.nest.flatten(meter.to_upload(meter.zeros()))[0].shape)


def noisy_sum(
    parts: Sequence[Part],
    bound: float,
    noise_multiplier: float,
    name: str,
    beside: Mapping[str, tf.Tensor],
) -> tf.Tensor:
    total = clipped_sum(parts, bound, name, beside)
    query = NoisySum(bound, noise_multiplier, tf.TensorSpec(total.shape))
    return Mark.NOISED_RECORD_SUM.on(query.get_noised_result(total, query.initial_global_state())[0], name)


def _estimates(meter: NoisedMeter, statistics: tff.Value, draws: int) -> tff.Value:
    """`draws` is how often the sum over sites has had noise added."""
    pooled = dataclasses.replace(meter, noise_multiplier=meter.noise_multiplier * math.sqrt(draws))
    estimate = tff.tensorflow.computation(
        lambda sums: pooled.estimates(sums[UPLOADED_STATISTICS], tf.constant(meter.bound))
    )
    named = tff.federated_zip(collections.OrderedDict({UPLOADED_STATISTICS: statistics}))
    return tff.federated_map(estimate, tff.federated_sum(named))


def _private_step(model: Model, meter: Meter, training: Training) -> Callable[[Any, Any], Any]:
    plan = training.privacy
    assert plan is not None and plan.request.records is not None
    clip_norm, batch_size = plan.request.clip_norm, plan.request.records.batch_size
    optimizer = build_optimizer(training.client_optimizer)
    shapes = [weight.shape for weight in model.trainable]
    has_class_weights = any(output.class_weights for output in model.outputs)

    def step(kept: Any, batch: Any) -> Any:
        trainable, received = list(kept["trainable"]), kept["received"]

        def pieces_of(record: list[tf.Tensor]) -> list[Piece]:
            with tf.GradientTape() as tape:
                tape.watch(trainable)
                score = _score(model, ModelWeights(trainable, received.non_trainable), record, training=True)
            gradients = tape.gradient(
                score.loss, trainable, unconnected_gradients=tf.UnconnectedGradients.ZERO
            )
            measured = [_statistics(meter, score)] if isinstance(meter, NoisedMeter) else []
            # Clipped to one norm, a rare class's record would count no more than any other.
            shares = [_weight_share(model, score)] if has_class_weights else []
            return [*map(gradient_piece, gradients, shapes), *measured, *shares]

        features, people = features_and_people(model, batch)
        parts, after = by_record(pieces_of, features), collections.OrderedDict(kept)
        beside = dict(people)
        if has_class_weights:
            (beside[CLIP_SHARE],) = cast(Factors, parts.pop())
        if isinstance(meter, NoisedMeter):
            after["statistics"] += noisy_sum(
                [parts.pop()], meter.bound, meter.noise_multiplier, STATISTICS, people
            )
        # By the batch's public size: how many were drawn is secret.
        mean = noisy_sum(parts, clip_norm, plan.noise_multiplier, GRADIENT, beside) / batch_size
        if "share" in kept:
            mean /= kept["share"]
        gradients = packing.unpack(collections.OrderedDict({packing.UPDATE: [mean]}), shapes)
        if strength := training.proximal_strength:
            gradients = [
                g + strength * (w - w0)
                for g, w, w0 in zip(gradients, trainable, received.trainable, strict=True)
            ]
        after["optimizer"], after["trainable"] = optimizer.next(
            kept["optimizer"], tuple(trainable), tuple(gradients)
        )
        return after

    return step


def _client_work(model: Model, meter: Meter, training: Training, weights_type: tff.Type) -> Any:
    plan = training.privacy
    assert plan is not None and plan.request.records is not None
    batches, lists_sites = batch_type(model, plan), bool(plan.request.records.sizes)

    @tff.tensorflow.computation(weights_type)
    def begin(weights: ModelWeights) -> Any:
        specs = tuple(tf.TensorSpec(weight.shape) for weight in weights.trainable)
        optimizer = build_optimizer(training.client_optimizer).initialize(specs)
        kept = collections.OrderedDict(
            received=weights, trainable=tuple(weights.trainable), optimizer=optimizer
        )
        if isinstance(meter, NoisedMeter):
            kept["statistics"] = _no_statistics(meter)
        if lists_sites:
            kept["share"] = tf.constant(1.0)  # It is graphs.SITE_SHARE.
        return kept

    kept_type = begin.type_signature.result
    step = tff.tensorflow.computation(_private_step(model, meter, training), kept_type, batches)

    @tff.tensorflow.computation(kept_type)
    def finish(kept: Any) -> Any:
        pairs = zip(kept["received"].trainable, kept["trainable"], strict=True)
        update = packing.pack([old - new for old, new in pairs])
        return templates.ClientResult(packing.marked(update), update_weight=1.0)

    @tff.federated_computation
    def initialize() -> tff.Value:
        return tff.federated_value((), tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result,
        tff.FederatedType(weights_type, tff.CLIENTS),
        tff.FederatedType(tff.SequenceType(batches), tff.CLIENTS),
    )
    def work(state: tff.Value, weights: tff.Value, client_data: tff.Value) -> Any:
        kept = tff.sequence_reduce(client_data, tff.federated_map(begin, weights), step)
        metrics = tff.federated_value((), tff.SERVER)
        if isinstance(meter, NoisedMeter):
            draws = plan.request.steps_in_a_round * training.cohort.report_goal
            metrics = tff.federated_zip(
                collections.OrderedDict(train=_estimates(meter, kept.statistics, draws))
            )
        return tff.templates.MeasuredProcessOutput(state, tff.federated_map(finish, kept), metrics)

    return templates.ClientWorkProcess(initialize, work)


def compose_training(
    model: Model, meter: Meter, training: Training
) -> tff.learning.templates.LearningProcess:
    plain_mean = dataclasses.replace(training, privacy=None, release_only_noised_values=True)
    return compose_round(model, plain_mean, functools.partial(_client_work, model, meter, training))


def compose_evaluation(
    model: Model, meter: Meter, plan: PrivacyPlan, report_goal: int, initialize: tff.Computation
) -> tff.templates.IterativeProcess:
    """The process takes the state that `initialize` makes, and gives it back unchanged."""
    assert isinstance(meter, NoisedMeter)
    state_type = initialize.type_signature.result

    @tff.tensorflow.computation(state_type.member.global_model_weights)
    def begin(weights: ModelWeights) -> Any:
        return collections.OrderedDict(received=weights, statistics=_no_statistics(meter))

    @tff.tensorflow.computation(begin.type_signature.result, batch_type(model, plan))
    def step(kept: Any, batch: Any) -> Any:
        weights, (features, people) = kept["received"], features_and_people(model, batch)
        parts = by_record(
            lambda one: [_statistics(meter, _score(model, weights, one, training=False))], features
        )
        noised = noisy_sum(parts, meter.bound, meter.noise_multiplier, STATISTICS, people)
        return collections.OrderedDict(kept, statistics=kept["statistics"] + noised)

    @tff.federated_computation(
        state_type, tff.FederatedType(tff.SequenceType(batch_type(model, plan)), tff.CLIENTS)
    )
    def evaluate(state: tff.Value, client_data: tff.Value) -> Any:
        start = tff.federated_map(begin, tff.federated_broadcast(state.global_model_weights))
        measured = _estimates(meter, tff.sequence_reduce(client_data, start, step).statistics, report_goal)
        return templates.LearningProcessOutput(
            state, tff.federated_zip(collections.OrderedDict(eval=measured))
        )

    return tff.templates.IterativeProcess(initialize, evaluate)
