"""Each metric's definition: a function from the choice and the model's outputs to a Metric, or MisfitError.

Statistics run on devices, so they keep to ops that TFLite has built in.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from task_builder.models.metrics.bounded import Average, Bounded, Curve, Ratio, bounded_loss
from task_builder.models.metrics.outputs import MisfitError, Outputs
from task_builder.models.scoring import Output, Scored, batch_size
from task_builder.spec.metrics import DEFAULT_NUM_THRESHOLDS, DEFAULT_THRESHOLD, MetricChoice

_divide = tf.math.divide_no_nan


def counts_above(
    probabilities: tf.Tensor, positive: tf.Tensor, negative: tf.Tensor, thresholds: int
) -> tf.Tensor:
    """From [rows, labels] tables, the true and the false positives, stacked. Padding is in neither class.

    Each has shape [thresholds, labels]. The first threshold is below every score, so the first row has the totals.
    """
    cuts = np.arange(thresholds, dtype=np.float32).reshape(-1, 1, 1)
    cuts[0] = -1
    scaled = tf.clip_by_value(probabilities, 0.0, 1.0) * (thresholds - 1.0)
    above = tf.cast(scaled > cuts, tf.float32)
    return tf.stack([tf.reduce_sum(above * each, axis=1) for each in (positive, negative)])


def roc_area(true_positives: tf.Tensor, false_positives: tf.Tensor) -> tf.Tensor:
    """Each label's area, by trapezoids."""
    height = _divide(true_positives, true_positives[0])
    position = _divide(false_positives, false_positives[0])
    return tf.reduce_sum((position[:-1] - position[1:]) * (height[:-1] + height[1:]) / 2, axis=0)


def precision_recall_area(true_positives: tf.Tensor, false_positives: tf.Tensor) -> tf.Tensor:
    """Each label's area, taking the counts (not the precision) as linear between thresholds.

    On a segment where hits = slope * flagged + offset, the integral of (hits / flagged) d(hits) is
    slope * (gain in hits + offset * log(ratio of flagged)).
    """
    flagged = true_positives + false_positives
    more, fewer = flagged[:-1], flagged[1:]
    gain = true_positives[:-1] - true_positives[1:]
    slope = _divide(gain, more - fewer)
    offset = true_positives[1:] - slope * fewer
    log_ratio = tf.math.log1p(_divide(more - fewer, fewer))  # Where nothing is flagged the offset is 0 too.
    return _divide(tf.reduce_sum(slope * (gain + offset * log_ratio), axis=0), true_positives[0])


@dataclasses.dataclass(frozen=True)
class Metric:
    """Its functions are pure: they hold no variables and need no AutoGraph."""

    choice: MetricChoice
    size: int
    # One batch -> a float32 vector of static shape [size], to be summed over batches and
    # devices. It converts to TFLite built-in ops alone.
    statistics: Callable[[Scored], tf.Tensor]
    # The summed vector -> a float32 scalar, which is 0 when there was no data.
    finalize: Callable[[tf.Tensor], tf.Tensor]
    bounded: Bounded  # Its form when it is noised.
    output: int = 0  # The place of the model's output that it measures.

    @property
    def key(self) -> str:
        return self.choice.key


MAX_STATISTICS = 1_000_000  # Every device uploads them in every round.
_EPSILON = 1e-7  # Keras's guard for logarithms and quotients.

_SHARE, _UNBOUNDED = Average(0.0, 1.0), Average(0.0, None)

_Binary = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def auc_roc(choice: MetricChoice, outputs: Outputs) -> Metric:
    return _area(choice, outputs, roc_area, needs_order=False)


def auc_pr(choice: MetricChoice, outputs: Outputs) -> Metric:
    return _area(choice, outputs, precision_recall_area, needs_order=True)


def accuracy(choice: MetricChoice, outputs: Outputs) -> Metric:
    if outputs.one_class_per_row:
        return _class_accuracy(choice, outputs)
    return binary_accuracy(choice, outputs)


def binary_accuracy(choice: MetricChoice, outputs: Outputs) -> Metric:
    _require_elementwise(outputs, "use sparse_categorical_accuracy")

    def correct(output: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        return _ones_where(tf.equal(_above_threshold(choice, outputs, output), outputs.targets(label)))

    return _average(choice, outputs, correct)


def categorical_accuracy(choice: MetricChoice, outputs: Outputs) -> Metric:
    _require_one_hot(choice, outputs)
    return _class_accuracy(choice, outputs)


def sparse_categorical_accuracy(choice: MetricChoice, outputs: Outputs) -> Metric:
    _require_indexed(choice, outputs)
    return _class_accuracy(choice, outputs)


def precision(choice: MetricChoice, outputs: Outputs) -> Metric:
    return _hit_rate(choice, outputs, lambda flagged, positive: flagged)


def recall(choice: MetricChoice, outputs: Outputs) -> Metric:
    return _hit_rate(choice, outputs, lambda flagged, positive: positive)


def mean(choice: MetricChoice, outputs: Outputs) -> Metric:
    if choice.class_id is None and outputs.logits is not None and outputs.one_class_per_row:
        raise MisfitError(
            f"the mean of {outputs.width} class probabilities is always 1/{outputs.width}; "
            'choose a class with parameter: "class_id=0"'
        )
    bounded = Average(None, None) if outputs.logits is None else _SHARE
    return _average(
        choice, outputs, lambda output, label: _chosen_column(choice, outputs.probabilities(output)), bounded
    )


def mean_absolute_error(choice: MetricChoice, outputs: Outputs) -> Metric:
    return _error(choice, outputs, lambda value, target: tf.abs(value - target))


def mean_absolute_percentage_error(choice: MetricChoice, outputs: Outputs) -> Metric:
    return _error(
        choice,
        outputs,
        lambda value, target: 100 * tf.abs(value - target) / tf.maximum(tf.abs(target), _EPSILON),
        Average(0.0, 100.0),
    )


def mean_squared_error(choice: MetricChoice, outputs: Outputs) -> Metric:
    return _error(choice, outputs, lambda value, target: tf.square(value - target))


def mean_squared_logarithmic_error(choice: MetricChoice, outputs: Outputs) -> Metric:
    def log(values: tf.Tensor) -> tf.Tensor:
        return tf.math.log(tf.maximum(values, _EPSILON) + 1)

    return _error(choice, outputs, lambda value, target: tf.square(log(value) - log(target)))


def root_mean_squared_error(choice: MetricChoice, outputs: Outputs) -> Metric:
    squared = mean_squared_error(choice, outputs)
    return Metric(
        choice,
        squared.size,
        squared.statistics,
        lambda sums: tf.sqrt(squared.finalize(sums)),
        Average(0.0, None, root=True),
    )


def binary_crossentropy(choice: MetricChoice, outputs: Outputs) -> Metric:
    _require_elementwise(outputs, f"use {choice.name.replace('binary', 'sparse_categorical')}")
    from_logits = _takes_logits(choice, outputs)

    def entropy(output: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        scores, targets = outputs.scores(output), outputs.targets(label)
        if from_logits:
            return tf.maximum(scores, 0.0) - scores * targets + tf.math.log(1 + tf.exp(-tf.abs(scores)))
        yes = _clipped(scores)
        return -targets * tf.math.log(yes + _EPSILON) - (1 - targets) * tf.math.log(1 - yes + _EPSILON)

    return _average(choice, outputs, entropy, _UNBOUNDED)


def categorical_crossentropy(choice: MetricChoice, outputs: Outputs) -> Metric:
    _require_one_hot(choice, outputs)
    return _class_entropy(choice, outputs, lambda scores: _clipped(_normalized(scores)))


def sparse_categorical_crossentropy(choice: MetricChoice, outputs: Outputs) -> Metric:
    _require_indexed(choice, outputs)
    return _class_entropy(choice, outputs, lambda scores: _normalized(_clipped(scores)))  # Keras's order.


def perplexity(choice: MetricChoice, outputs: Outputs) -> Metric:
    if not outputs.one_class_per_row or outputs.logits is None:
        raise outputs.misfit("logits or probabilities of rival classes, and a class for each position")
    name = "crossentropy_from_logits" if outputs.logits else "crossentropy"
    entropy = _class_entropy(
        dataclasses.replace(choice, name=name), outputs, lambda p: _clipped(_normalized(p))
    )
    return Metric(
        choice,
        entropy.size,
        entropy.statistics,
        lambda sums: tf.where(sums[1] > 0, tf.exp(entropy.finalize(sums)), 0.0),
        Average(0.0, None, exponential=True),
    )


def loss(choice: MetricChoice, output: Output) -> Metric:
    return Metric(
        choice,
        2,
        lambda scored: tf.stack([scored.loss * scored.count, scored.count]),
        _quotient,
        bounded_loss([output]),
    )


def _quotient(sums: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(sums[0], sums[1])


def _average(choice: MetricChoice, outputs: Outputs, values_of: _Binary, bounded: Average = _SHARE) -> Metric:
    def statistics(scored: Scored) -> tf.Tensor:
        values = values_of(scored.values, scored.label)
        rows = batch_size(values) if scored.real is None else tf.reduce_sum(scored.real)
        return tf.stack(
            [tf.reduce_sum(outputs.real_only(values, scored)), rows * values.shape[1:].num_elements()]
        )

    return Metric(choice, 2, statistics, _quotient, bounded)


def _error(
    choice: MetricChoice, outputs: Outputs, error_of: _Binary, bounded: Average = _UNBOUNDED
) -> Metric:
    _require_elementwise(outputs, "it is meant for regression")
    if outputs.logits:
        raise MisfitError("it compares the output with the label, but the model's output is logits")
    return _average(
        choice,
        outputs,
        lambda output, label: error_of(outputs.scores(output), outputs.targets(label)),
        bounded,
    )


def _class_accuracy(choice: MetricChoice, outputs: Outputs) -> Metric:
    def correct(output: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        scores, truth = outputs.scores(output), outputs.targets(label)
        if not outputs.indexed:
            truth = _largest(truth)
        if choice.top_k is None:
            return tf.reduce_sum(_largest(scores) * truth, axis=1)
        true_score = tf.reduce_sum(scores * truth, axis=1, keepdims=True)
        better = tf.reduce_sum(_ones_where(scores > true_score), axis=1)
        # The last factor is 0 for a class index that is out of range.
        return _ones_where(better < choice.top_k) * tf.reduce_sum(truth, axis=1)

    return _average(choice, outputs, correct)


def _class_entropy(choice: MetricChoice, outputs: Outputs, tidy: Callable[[tf.Tensor], tf.Tensor]) -> Metric:
    from_logits = _takes_logits(choice, outputs)

    def entropy(output: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        scores = outputs.scores(output)
        logs = tf.nn.log_softmax(scores) if from_logits else tf.math.log(tidy(scores))
        return -tf.reduce_sum(outputs.targets(label) * logs, axis=1)

    return _average(choice, outputs, entropy, _UNBOUNDED)


def _hit_rate(choice: MetricChoice, outputs: Outputs, out_of: _Binary) -> Metric:
    if not outputs.indexed or (choice.class_id is None and choice.top_k is None):
        _require_elementwise(outputs, 'choose one class with parameter: "class_id=0"')

    def statistics(scored: Scored) -> tf.Tensor:
        output = scored.values
        if choice.top_k is None:
            flagged = _above_threshold(choice, outputs, output)
        else:
            best = tf.math.top_k(outputs.scores(output), choice.top_k).indices
            flagged = tf.reduce_sum(tf.one_hot(best, outputs.width), axis=1)
            if choice.threshold is not None:
                flagged *= _above_threshold(choice, outputs, output)
        flagged = outputs.real_only(_chosen_column(choice, flagged), scored)
        positive = outputs.real_only(_positives(choice, outputs, scored.label), scored)
        return tf.stack([tf.reduce_sum(flagged * positive), tf.reduce_sum(out_of(flagged, positive))])

    return Metric(choice, 2, statistics, _quotient, Ratio())


def _area(choice: MetricChoice, outputs: Outputs, area_of: _Binary, *, needs_order: bool) -> Metric:
    if not outputs.indexed or (choice.class_id is None and not choice.multi_label):
        _require_elementwise(
            outputs, 'set parameter to "class_id=0" for one class or "multi_label=true" for all'
        )
    thresholds = choice.num_thresholds or DEFAULT_NUM_THRESHOLDS
    labels = outputs.width if choice.multi_label else 1
    size = 2 * thresholds * labels
    if size > MAX_STATISTICS:
        raise MisfitError(
            f"devices would send {size:,} counts, over {MAX_STATISTICS:,}; lower num_thresholds"
        )

    def statistics(scored: Scored) -> tf.Tensor:
        positive = _positives(choice, outputs, scored.label)
        tables = (
            _chosen_column(choice, outputs.probabilities(scored.values)),
            outputs.real_only(positive, scored),
            outputs.real_only(1 - positive, scored),
        )
        probabilities, positive, negative = (tf.reshape(table, [-1, labels]) for table in tables)
        return tf.reshape(counts_above(probabilities, positive, negative, thresholds), [size])

    def finalize(sums: tf.Tensor) -> tf.Tensor:
        counts = tf.reshape(sums, [2, thresholds, labels])
        return tf.reduce_mean(area_of(counts[0], counts[1]))

    return Metric(choice, size, statistics, finalize, Curve(area_of, thresholds, labels, needs_order))


def _ones_where(condition: tf.Tensor) -> tf.Tensor:
    return tf.cast(condition, tf.float32)


def _largest(table: tf.Tensor) -> tf.Tensor:
    return tf.one_hot(tf.argmax(table, axis=1, output_type=tf.int32), table.shape[1])


def _clipped(probabilities: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(probabilities, _EPSILON, 1 - _EPSILON)


def _normalized(table: tf.Tensor) -> tf.Tensor:
    return table / tf.reduce_sum(table, axis=1, keepdims=True)


def _chosen_column(choice: MetricChoice, table: tf.Tensor) -> tf.Tensor:
    return table if choice.class_id is None else table[:, choice.class_id : choice.class_id + 1]


def _positives(choice: MetricChoice, outputs: Outputs, label: tf.Tensor) -> tf.Tensor:
    return _ones_where(tf.not_equal(_chosen_column(choice, outputs.targets(label)), 0.0))


def _above_threshold(choice: MetricChoice, outputs: Outputs, output: tf.Tensor) -> tf.Tensor:
    threshold = DEFAULT_THRESHOLD if choice.threshold is None else choice.threshold
    return _ones_where(outputs.probabilities(output) > threshold)


def _takes_logits(choice: MetricChoice, outputs: Outputs) -> bool:
    plain = choice.name.removesuffix("_from_logits")
    from_logits = plain != choice.name
    if outputs.logits and not from_logits:
        raise MisfitError(
            f"it needs probabilities, but the model's output is logits; use {plain}_from_logits"
        )
    if outputs.logits is False and from_logits:
        raise MisfitError(f"it needs logits, but the model's output is probabilities; use {plain}")
    return from_logits


def _require_elementwise(outputs: Outputs, way_out_for_indices: str) -> None:
    if not outputs.elementwise:
        raise outputs.misfit(
            "a numeric label for each output", way_out_for_indices if outputs.indexed else ""
        )


def _require_one_hot(choice: MetricChoice, outputs: Outputs) -> None:
    if not outputs.elementwise or outputs.width == 1:
        raise outputs.misfit("two or more classes and a one-hot label", _use_sibling(choice, outputs))


def _require_indexed(choice: MetricChoice, outputs: Outputs) -> None:
    if not outputs.indexed:
        raise outputs.misfit("two or more classes and a class index as label", _use_sibling(choice, outputs))


def _use_sibling(choice: MetricChoice, outputs: Outputs) -> str:
    """Names the metric of the same family that fits."""
    family = choice.name.partition("categorical_")[2]
    if outputs.indexed:
        return f"use sparse_categorical_{family}"
    if outputs.elementwise:
        return f"use {'categorical' if outputs.one_class_per_row else 'binary'}_{family}"
    return ""
