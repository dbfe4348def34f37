"""A bundle's model with no round around it: its inference graph, a loss, and that loss's gradient."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.compiler.graph.nodes import node_name
from task_builder.compiler.lowering.examples import parse_stored
from task_builder.models import saving
from task_builder.models.losses.known import LOGIT_OPS, LOSSES, PROBABILITY_OPS, Loss
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.runtime.schema import ExampleSchema, Feature
from task_builder.support.diagnostics import InputError, quoted

_BINARY, _CATEGORICAL, _SQUARED = "binary_crossentropy", "categorical_crossentropy", "mean_squared_error"
_VALUES_AT_ONCE = 2**18  # Of inputs and outputs, in one call. It bounds the memory.
_LEAST_AT_ONCE = 32
_TINY = 1e-7


@dataclasses.dataclass(frozen=True)
class Rows:
    features: Sequence[np.ndarray]  # The inputs, the labels, and the examples' weights.
    owners: np.ndarray  # Whose each row is, as a number.

    def __len__(self) -> int:
        return len(self.owners)

    def where(self, chosen: np.ndarray) -> "Rows":
        return Rows([each[chosen] for each in self.features], self.owners[chosen])


def features_of(examples: Sequence[bytes], schema: ExampleSchema) -> list[np.ndarray]:
    """As `Rows` holds them."""
    parsed = parse_stored(schema, tf.constant(examples, tf.string))
    found = [tf.cast(parsed[each.name], each.dtype).numpy() for each in (*schema.inputs, *schema.labels)]
    weights = parsed[schema.weight.name].numpy() if schema.weight else np.ones(len(examples))
    return [*found, weights.astype(np.float32).ravel()]


@dataclasses.dataclass(frozen=True)
class Head:
    """An output with a label. Any cross-entropy is taken plainly: focus and class weights would bias its risks."""

    result: int  # Of the graph.
    loss: str
    shape: tuple[int, ...]  # For one example.
    is_probability: bool
    mask: int | None  # The result that marks its padding.
    ignore_class: int | None
    loss_weight: float

    @property
    def classes(self) -> int:
        """0 if it is no classifier's."""
        return {_BINARY: 2, _CATEGORICAL: self.shape[-1]}.get(self.loss, 0)

    def measure(self, results: Sequence[tf.Tensor], label: tf.Tensor, weights: tf.Tensor) -> dict:
        """Each value has the shape [examples, positions]."""
        output, size, weights = results[self.result], math.prod(self.shape), weights[:, None]
        is_index = label.shape[1:].num_elements() != size
        if not self.classes:
            label = label if is_index else tf.reshape(tf.cast(label, tf.float32), [-1, *self.shape])
            losses = Loss(self.loss).formula()(label, tf.reshape(output, [-1, *self.shape]))
            losses = tf.reshape(losses, [tf.shape(output)[0], -1])
            return {"loss": losses, "weight": weights * self._real(results, losses)}

        if output.op.type in PROBABILITY_OPS:
            output = output.op.inputs[0]
        elif self.is_probability:
            against = tf.math.log(1 - output + _TINY) if self.loss == _BINARY else 0
            output = tf.math.log(output + _TINY) - against
        positions = size if self.loss == _BINARY else size // self.classes
        logits = tf.reshape(output, [-1, positions, size // positions])
        label = tf.reshape(tf.cast(label, tf.float32), [-1, positions, 1 if is_index else size // positions])
        if self.ignore_class is not None:
            kept = tf.cast(label != self.ignore_class, tf.float32)
            label, weights = label * kept, weights * kept[..., 0]
        if self.loss == _BINARY:
            logits, label = tf.concat([tf.zeros_like(logits), logits], 2), tf.concat([1 - label, label], 2)
        if is_index:
            classes = tf.cast(label[..., 0], tf.int64)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(classes, logits)
        else:
            classes, losses = tf.argmax(label, 2), -tf.reduce_sum(label * tf.nn.log_softmax(logits), 2)
        return {
            "loss": losses,
            "weight": weights * self._real(results, losses),
            "label": classes,
            "guess": tf.argmax(logits, 2),
            "logit": logits[..., 1] - logits[..., 0],
        }

    def _real(self, results: Sequence[tf.Tensor], losses: tf.Tensor) -> tf.Tensor:
        if self.mask is None:
            return tf.ones_like(losses)
        mask = tf.reshape(results[self.mask], [tf.shape(losses)[0], -1])
        return tf.repeat(mask, tf.shape(losses)[1] // tf.shape(mask)[1], axis=1)


class PlainModel:
    """Its trainable weights are one vector. It is trained on every output, and judged by the first."""

    def __init__(self, bundle: Bundle, config: TaskConfig, schema: ExampleSchema, sample: Rows) -> None:
        folder = bundle.path / layout.MODEL
        self._graph, self._inputs = saving.read_graph(folder / saving.INFERENCE_FILE), len(schema.inputs)
        self._trainable, self._frozen = saving.read_weights(folder / saving.WEIGHTS_FILE)
        self.start = flat(self._trainable)
        inputs = [each[:_LEAST_AT_ONCE] for each in sample.features[: self._inputs]]
        results = [each.numpy() for each in self._graph([*self._trainable, *self._frozen, *inputs])]
        names = saving.read_output_names(folder)
        self.unknown_losses: list[str] = []  # What stands in for each loss that the bundle does not name.
        self.heads = [
            self._head(label, values, names, results, config, "" if names else bundle.report.model.loss)
            for label, values in zip(schema.labels, sample.features[self._inputs :], strict=False)
        ]
        row_size = sum(each[0].size for each in (*inputs, *results) if each.ndim)
        self._at_once = max(_VALUES_AT_ONCE // row_size, _LEAST_AT_ONCE)
        specs = [tf.TensorSpec([None, *each.shape[1:]], tf.as_dtype(each.dtype)) for each in sample.features]
        signature = [tf.TensorSpec(self.start.shape, tf.float32), *specs]
        self._slope, self._outcomes = (
            tf.function(each, autograph=False).get_concrete_function(*signature)
            for each in (self._loss_and_gradient, lambda *given: self._measure(*given)[0])
        )

    def _head(
        self,
        label: Feature,
        values: np.ndarray,
        names: Sequence[str],
        results: Sequence[np.ndarray],
        config: TaskConfig,
        built_loss: str,
    ) -> Head:
        index = names.index(label.name) if names else 0
        output, last_op = results[index], self._graph.op_of(index)
        block = next((each for each in config.model.outputs if each.name == label.name), None)
        own = block or config.model
        shape, loss = output.shape[1:] or (1,), built_loss or own.loss or config.model.loss
        if loss not in LOSSES:
            loss = _usual_loss(label, values, shape, last_op)
            self.unknown_losses.append(loss)
        if LOSSES[loss].takes_probabilities:
            loss = _BINARY if loss.startswith("binary_") else _CATEGORICAL
        # The bundle does not keep what a compiled loss said of this.
        gives_logits = own.from_logits or config.model.from_logits or last_op in LOGIT_OPS
        masks = (
            place
            for place, mask in enumerate(results)
            if place > (len(names) or 1) and mask.ndim > 1 and mask.shape == output.shape[:-1][: mask.ndim]
        )
        return Head(
            result=index,
            loss=loss,
            shape=shape,
            is_probability=not gives_logits and output.min() >= 0 and 0 < output.max() <= 1,
            mask=next(masks, None),
            ignore_class=own.ignore_class if own.HasField("ignore_class") else None,
            loss_weight=block.loss_weight if block and block.HasField("loss_weight") else 1.0,
        )

    def _measure(self, weights: tf.Tensor, *features: tf.Tensor) -> list[dict]:
        parts = tf.split(weights, [each.size for each in self._trainable])
        trainable = [tf.reshape(part, like.shape) for part, like in zip(parts, self._trainable, strict=True)]
        results = self._graph([*trainable, *self._frozen, *features[: self._inputs]])
        return [
            head.measure(results, label, features[-1])
            for head, label in zip(self.heads, features[self._inputs : -1], strict=True)
        ]

    def _loss_and_gradient(self, weights: tf.Tensor, *features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = tf.add_n(
                [
                    head.loss_weight * tf.reduce_sum(tf.cast(found["loss"] * found["weight"], tf.float64))
                    for head, found in zip(self.heads, self._measure(weights, *features), strict=True)
                ]
            )
        return loss, tape.gradient(loss, weights, unconnected_gradients=tf.UnconnectedGradients.ZERO)

    def _calls(self, weights: np.ndarray, rows: Rows) -> Iterator[list[tf.Tensor]]:
        vector = tf.constant(weights.astype(np.float32))
        for start in range(0, len(rows), self._at_once):
            yield [vector, *(tf.constant(each[start : start + self._at_once]) for each in rows.features)]

    def loss_and_gradient(self, weights: np.ndarray, rows: Rows) -> tuple[float, np.ndarray]:
        """Summed over the rows."""
        total, slope = 0.0, np.zeros_like(weights)
        for arguments in self._calls(weights, rows):
            loss, gradient = self._slope(*arguments)
            total, slope = total + float(loss.numpy()), slope + gradient.numpy()
        return total, slope

    def outcomes(self, weights: np.ndarray, rows: Rows) -> dict[str, np.ndarray]:
        """What `Head.measure` gives, and the owner, for each position of at least one row that is not padding."""
        parts = [self._outcomes(*arguments) for arguments in self._calls(weights, rows)]
        found = {name: np.concatenate([part[name].numpy() for part in parts]) for name in parts[0]}
        found["owner"] = np.broadcast_to(rows.owners[:, None], found["loss"].shape)
        return {name: values[found["weight"] > 0] for name, values in found.items()}

    @property
    def is_bias(self) -> np.ndarray:
        return flat([np.full(each.shape, each.ndim < 2) for each in self._trainable]) > 0

    @property
    def is_last_layer(self) -> np.ndarray:
        """The trainable matrix nearest to the judged output, and the weights that are nearer still."""
        nodes = self._graph.graph_def.node
        inputs = {node.name: [node_name(each) for each in node.input] for node in nodes}
        places = {node.name: place for place, node in enumerate(nodes[: len(self._trainable)])}
        queue = collections.deque([inputs[nodes[-1].name][self.heads[0].result]])
        seen, last = set(queue), set()
        while queue:
            name = queue.popleft()
            if name in places:
                last.add(places[name])
                if self._trainable[places[name]].ndim > 1:
                    break
            queue.extend(each for each in inputs[name] if each not in seen)
            seen.update(inputs[name])
        return flat([np.full(each.shape, place in last) for place, each in enumerate(self._trainable)]) > 0


def flat(weights: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(each) for each in weights], dtype=float)


def _usual_loss(label: Feature, values: np.ndarray, shape: tuple[int, ...], last_op: str) -> str:
    size, is_whole = math.prod(label.shape), "float" not in label.dtype
    if size == math.prod(shape):
        is_yes_or_no = np.isin(values, (0, 1)).all()
        is_one_hot = is_yes_or_no and shape[-1] > 1 and (values.reshape(-1, shape[-1]).sum(1) == 1).all()
        if last_op == "Softmax" or (is_one_hot and last_op != "Sigmoid"):
            return _CATEGORICAL
        return _BINARY if is_yes_or_no and (is_whole or last_op == "Sigmoid") else _SQUARED
    if size == math.prod(shape[:-1]):
        return _CATEGORICAL
    raise InputError.of(
        f"--baselines cannot tell how to score the label {quoted(label.name)}: its loss is the model's own code, "
        "and it is neither a class nor of the output's shape",
        "name a loss in the spec and build again, or leave the flag out",
    )
