"""The process of a STATISTICS task: participants add up their rows, and the server grows a prefix tree for each text.

spec/tally.py gives the vector, and models/tally.py the weights. Nothing but the noised sum decides a tree, so the
domain of each round is public, and the rounds compose as plain Gaussian mechanisms.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.graph.nodes import Mark
from task_builder.compiler.processes import packing
from task_builder.compiler.processes.aggregator import build_aggregator
from task_builder.compiler.processes.composing import dataset_type, initial_weights_of
from task_builder.compiler.processes.local import ModelWeights, fold_batches
from task_builder.compiler.processes.record_gradients import GRADIENT
from task_builder.compiler.processes.record_steps import batch_type, features_and_people, noisy_sum
from task_builder.models.model import Model
from task_builder.privacy.plan import PrivacyPlan
from task_builder.runtime.raw_columns import LETTERS, NUMBER
from task_builder.spec.tally import RECOUNT_THRESHOLD, THRESHOLD, Part, Tally
from task_builder.spec.task import Training

templates = tff.learning.templates
Frontier = collections.OrderedDict[str, Any]  # The rounds done, and each tree's live prefixes of that length.

_DEAD = -1.0  # Fills the row of a prefix that does not live. No word has such a letter.


def _row_sums(tally: Tally, rows: tf.Tensor) -> list[tf.Tensor]:
    """What each row adds, without the trees: nothing, or one matrix."""
    found = [tf.ones_like(rows[:, :1])]
    for part, values in _by_part(tally, rows):
        if part.column.kind == NUMBER:
            column, value, missing = part.column, values[:, :1], values[:, 1:]
            # Rounded as the values are, so that one on an edge is in the bin above it.
            edges = column.scaled(np.linspace(column.minimum, column.maximum, part.bins + 1)[1:-1])
            above = tf.cast(value >= np.array([-2, *edges, 2], np.float32), tf.float32)
            present = tf.concat([value, 2 * value * value - 1, above[:, :-1] - above[:, 1:]], 1)
            found += [present * (1 - missing), missing]
        elif part.column.kind != LETTERS:
            found.append(values)
    return [tf.concat(found, 1)] if tally.summed else []


def _by_part(tally: Tally, rows: tf.Tensor) -> list[tuple[Part, tf.Tensor]]:
    ends = np.cumsum([part.column.width for part in tally.parts])
    return [
        (part, rows[:, end - part.column.width : end]) for part, end in zip(tally.parts, ends, strict=True)
    ]


def _children(tally: Tally, rows: tf.Tensor, frontier: Frontier, *, by_row: bool) -> list[tf.Tensor]:
    """For each tree: how many words go on from each live prefix with each letter."""
    found = []
    texts = [(part, values) for part, values in _by_part(tally, rows) if part.column.kind == LETTERS]
    for (part, values), prefixes in zip(texts, frontier["prefixes"], strict=True):
        column, depth = part.column, frontier["depth"]
        words = tf.reshape(values, [-1, column.length, column.longest] if by_row else [-1, column.longest])
        places = np.arange(column.longest, dtype=np.float32)
        heads = words * tf.cast(depth > places, tf.float32)
        following = tf.reduce_sum(words * tf.cast(tf.equal(depth, places), tf.float32), -1, keepdims=True)
        letters = tf.equal(following, np.arange(len(column.alphabet) + 1, dtype=np.float32))
        # |head − prefix|² is zero. Its terms are whole numbers that float32 holds exactly.
        closeness = tf.matmul(2 * heads, prefixes, transpose_b=True) - tf.reduce_sum(prefixes * prefixes, 1)
        matches = tf.cast(closeness > tf.reduce_sum(heads * heads, -1, keepdims=True) - 0.5, tf.float32)
        is_word = tf.minimum(words[..., :1], 1)
        counts = tf.matmul(matches, tf.cast(letters, tf.float32) * is_word, transpose_a=True)
        found.append(tf.reshape(counts, [-1, part.size] if by_row else [part.size]))
    return found


def _votes(counts: tf.Tensor) -> tf.Tensor:
    """The same for each child that has any word, with norm 1."""
    held = tf.minimum(counts, 1)
    return held / tf.sqrt(tf.maximum(tf.reduce_sum(held, -1, keepdims=True), 1))


def _grown(
    part: Part, prefixes: tf.Tensor, words: tf.Tensor, sums: tf.Tensor, depth: tf.Tensor, stddev: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The next prefixes, and the words so far.

    Weights of different rounds do not compare, since fewer words share a participant's norm in a late one. So the last
    round's prefixes are all the words that were found, and it counts them side by side.
    """
    letters, longest, most = len(part.column.alphabet), part.column.longest, part.most_prefixes
    is_last, counts = tf.equal(depth, longest), tf.reshape(sums, [most, letters + 1])
    least = tf.where(is_last, RECOUNT_THRESHOLD, THRESHOLD) * stddev
    counts = tf.where((counts > least) & (prefixes[:, :1] > _DEAD), counts, 0.0)

    ended = tf.where(depth > 0, counts[:, :1], 0.0)
    new_words = tf.concat([ended, stddev * tf.ones_like(ended), prefixes], 1)
    words = tf.concat([tf.where(is_last, 0.0, words), new_words], 0)
    words = tf.gather(words, tf.math.top_k(words[:, 0], most).indices)

    weights, places = tf.math.top_k(tf.reshape(counts[:, 1:], [-1]), most)
    letter = tf.cast(places % letters + 1, tf.float32)[:, tf.newaxis]
    is_next = tf.equal(tf.range(longest, dtype=tf.float32), depth)
    longer = tf.where(is_next, letter, tf.gather(prefixes, places // letters))
    recounted = tf.where(tf.equal(depth + 1, longest), words[:, 0], 0.0)
    weights, places = tf.math.top_k(tf.concat([weights, recounted], 0), most)
    following = tf.gather(tf.concat([longer, words[:, 2:]], 0), places)
    return tf.where(((weights > 0) & (depth < longest))[:, tf.newaxis], following, _DEAD), words


def _whole_participants(tally: Tally, model: Model, frontier_type: tff.Type) -> tuple[tff.Type, Any]:
    @tff.tensorflow.computation(frontier_type, dataset_type(model))
    def count(frontier: Frontier, batches: tf.data.Dataset) -> packing.Packed:
        def step(totals: Sequence[tf.Tensor], batch: Any) -> tuple[tf.Tensor, ...]:
            sums = [tf.reduce_sum(each, 0) for each in _row_sums(tally, batch[0])]
            added = [*sums, *_children(tally, batch[0], frontier, by_row=False)]
            return tuple(total + each for total, each in zip(totals, added, strict=True))

        sizes = filter(None, [tally.summed_size, *(part.size for part in tally.trees)])
        # A device program must have a broadcast, even if there is neither a tree nor a clip.
        zeros = tuple(tf.zeros([size]) * frontier["depth"] for size in sizes)
        totals = list(fold_batches(step, zeros, batches, 1, None))
        sums = [totals.pop(0)] if tally.summed else []
        if tally.most_rows:
            sums = [each / tf.maximum(each[0], tally.most_rows) for each in sums]
        return packing.marked(packing.pack([*sums, *map(_votes, totals)]))

    return dataset_type(model), lambda frontier, data: tff.federated_map(count, (frontier, data))


def _single_records(
    tally: Tally, model: Model, frontier_type: tff.Type, plan: PrivacyPlan
) -> tuple[tff.Type, Any]:
    """A site's data is one batch of all its records."""

    @tff.tensorflow.computation(frontier_type)
    def begin(frontier: Frontier) -> Any:
        return collections.OrderedDict(frontier=frontier, tally=tf.zeros([tally.size]))

    @tff.tensorflow.computation(begin.type_signature.result, batch_type(model, plan))
    def step(kept: Any, batch: Any) -> Any:
        votes = map(_votes, _children(tally, batch[0], kept["frontier"], by_row=True))
        parts = [[rows] for rows in (*_row_sums(tally, batch[0]), *votes)]
        noised = noisy_sum(
            parts, tally.bound, plan.noise_multiplier, GRADIENT, features_and_people(model, batch)[1]
        )
        return collections.OrderedDict(kept, tally=kept["tally"] + noised)

    finish = tff.tensorflow.computation(lambda kept: packing.marked(packing.pack([kept["tally"]])))

    def work(frontier: tff.Value, data: tff.Value) -> tff.Value:
        return tff.federated_map(finish, tff.sequence_reduce(data, tff.federated_map(begin, frontier), step))

    return tff.SequenceType(batch_type(model, plan)), work


def _noised_at_the_server(training: Training, specs: Any, variance: float) -> tuple[Any, Any]:
    """What makes its state, and what gives the next state, the sum, and the variance of its noise."""
    mean = build_aggregator(training, specs)

    @tff.tensorflow.computation
    def total(update: packing.Packed) -> tf.Tensor:
        return packing.marked(update, Mark.RELEASED)[packing.UPDATE][0] * training.cohort.report_goal

    def add_up(state: tff.Value, updates: tff.Value) -> tuple[Any, ...]:
        output = mean.next(state, updates, tff.federated_value(1.0, tff.CLIENTS))
        return (
            output.state,
            tff.federated_map(total, output.result),
            tff.federated_value(variance, tff.SERVER),
        )

    return mean.initialize, add_up


def _added_as_they_come(variance: float) -> tuple[Any, Any]:
    """The same, where each participant has added noise of this variance, which may be none."""

    @tff.tensorflow.computation
    def counted(update: packing.Packed) -> Any:
        return collections.OrderedDict(
            packing.zero_unless(packing.has_finite_norm(update), update), devices=1.0
        )

    total = tff.tensorflow.computation(lambda sums: (sums[packing.UPDATE][0], sums["devices"] * variance))

    def add_up(state: tff.Value, updates: tff.Value) -> tuple[Any, ...]:
        return state, *tff.federated_map(total, tff.federated_sum(tff.federated_map(counted, updates)))

    return lambda: tff.federated_value((), tff.SERVER), add_up


def compose_statistics(tally: Tally, model: Model, training: Training) -> tff.templates.IterativeProcess:
    plan = training.privacy
    variance = (plan.update_noise_multiplier * tally.bound) ** 2 if plan else 0.0

    @tff.tensorflow.computation
    def root() -> Frontier:
        empty = (
            tf.pad(
                tf.zeros([1, part.column.longest]),
                [[0, part.most_prefixes - 1], [0, 0]],
                constant_values=_DEAD,
            )
            for part in tally.trees
        )
        return collections.OrderedDict(depth=0.0, prefixes=tuple(empty))

    if plan and plan.request.records:
        data_type, work = _single_records(tally, model, root.type_signature.result, plan)
    else:
        data_type, work = _whole_participants(tally, model, root.type_signature.result)
    if plan and not plan.request.records:
        first_sum_state, add_up = _noised_at_the_server(
            training, packing.packed_specs([[tally.size]]), variance
        )
    else:
        first_sum_state, add_up = _added_as_they_come(variance)

    @tff.tensorflow.computation
    def advance(
        weights: ModelWeights, frontier: Frontier, total: tf.Tensor, added_variance: tf.Tensor
    ) -> Any:
        (sums,), (progress, *words) = weights.trainable, weights.non_trainable
        _, *counts = tf.split(total, [tally.summed_size, *(part.size for part in tally.trees)])
        trees = zip(tally.trees, frontier["prefixes"], words, counts, strict=True)
        grown = [_grown(*tree, frontier["depth"], tf.sqrt(added_variance)) for tree in trees]
        progress += tf.stack([1.0, added_variance])
        return (
            ModelWeights((sums + total,), (progress, *(each[1] for each in grown))),
            collections.OrderedDict(depth=frontier["depth"] + 1, prefixes=tuple(each[0] for each in grown)),
        )

    @tff.federated_computation
    def initialize() -> tff.Value:
        weights, frontier = (
            tff.federated_eval(each, tff.SERVER) for each in (initial_weights_of(model), root)
        )
        nothing = tff.federated_value((), tff.SERVER)
        return tff.federated_zip(
            templates.LearningAlgorithmState(weights, frontier, nothing, first_sum_state(), nothing)
        )

    @tff.federated_computation(initialize.type_signature.result, tff.FederatedType(data_type, tff.CLIENTS))
    def next_round(state: tff.Value, client_data: tff.Value) -> Any:
        sum_state, *summed = add_up(
            state.aggregator, work(tff.federated_broadcast(state.distributor), client_data)
        )
        weights, frontier = tff.federated_map(
            advance, (state.global_model_weights, state.distributor, *summed)
        )
        following = templates.LearningAlgorithmState(
            weights, frontier, state.client_work, sum_state, state.finalizer
        )
        return templates.LearningProcessOutput(
            tff.federated_zip(following), tff.federated_value((), tff.SERVER)
        )

    return tff.templates.IterativeProcess(initialize, next_round)
