"""Runs an exported .tflite file against its model in TensorFlow, on made-up inputs that the model accepts."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph import internals
from task_builder.models.failures import summary_of
from task_builder.models.inference import Predictor
from task_builder.runtime.round.seeding import is_random
from task_builder.support.diagnostics import TaskBuilderError

Arrays = Mapping[str, np.ndarray]

# The number of examples, and the size of their values. The large ones find formulas that overflow.
_BATCHES = ((1, 1), (4, 1), (4, 30), (4, 1000))
_TOLERANCE = 1e-4  # Of the largest value in an example's output.
_FLOOR = 1e-5
# Large inputs can magnify rounding. So the model is also run with its numbers moved by about eight units in
# float32's last place, and the file may differ by a few times what that does.
_NUDGE, _NUDGED_RUNS, _NUDGE_MARGIN = 1e-6, 3, 8
_MOST_IDS = 2**16
_WAY_OUT = "export it in another form, or replace the part of the model that TFLite gets wrong"


@dataclasses.dataclass(frozen=True)
class Trial:
    inputs: Arrays
    expected: Arrays  # By the names of the file's outputs.
    allowed: Arrays  # How far each value may be from that. It is infinite where nothing can be expected.


def make_trials(predictor: Predictor) -> list[Trial]:
    generator = np.random.default_rng(0)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session, internals.quietly():
        model = _Reference(predictor, session)
        return [_trial(model, count, scale, generator) for count, scale in _BATCHES]


class _Reference:
    """The model in TensorFlow, without any rewrite."""

    def __init__(self, predictor: Predictor, session: Any) -> None:
        self.predictor, self._session = predictor, session
        self._weights = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in predictor.weights]
        self._inputs = {
            spec.name: tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in predictor.inputs
        }
        results = predictor.graph([*self._weights, *self._inputs.values()])
        self._outputs = dict(zip(predictor.output_names or ["output_0"], results, strict=False))
        self.is_random = is_random(predictor.graph.graph_def)

    def run(self, weights: Sequence[np.ndarray], inputs: Arrays) -> Arrays:
        feeds = dict(zip(self._weights, weights, strict=True))
        return self._session.run(self._outputs, feeds | {self._inputs[n]: x for n, x in inputs.items()})

    def inputs_behind(self, op: tf.Operation | None) -> list[str]:
        """All of them, if the op is not known."""
        seen, pending = set(), [op] if op else []
        while pending:
            if (each := pending.pop()) not in seen:
                seen.add(each)
                pending += (tensor.op for tensor in each.inputs)
        return [name for name, tensor in self._inputs.items() if tensor.op in seen] or list(self._inputs)


def _trial(model: _Reference, count: int, scale: int, generator: np.random.Generator) -> Trial:
    inputs, expected = _accepted_inputs(model, count, scale, generator)
    # With a layer that draws, as for Monte Carlo dropout, only the shapes can be compared.
    spread = {name: np.full(np.shape(y), np.inf if model.is_random else 0.0) for name, y in expected.items()}

    def nudged(x: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return x
        return (x * (1 + _NUDGE * generator.standard_normal(x.shape, np.float32))).astype(x.dtype)

    with np.errstate(all="ignore"):
        for _ in range(_NUDGED_RUNS):
            weights = [nudged(np.asarray(weight)) for weight in model.predictor.weights]
            # Whole numbers may be ids.
            given = {n: nudged(x) if x.dtype.kind == "f" and (x % 1).any() else x for n, x in inputs.items()}
            for name, y in model.run(weights, given).items():
                spread[name] = np.maximum(spread[name], np.abs(y.astype(float) - expected[name]))
        allowed = {name: _allowed(y.astype(float), spread[name]) for name, y in expected.items()}
    return Trial(inputs, expected, allowed)


def _allowed(expected: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """An example that overflows in TensorFlow too shows nothing."""
    axes = tuple(range(1, expected.ndim))
    size, spread = (np.max(each, axes, keepdims=True) for each in (np.abs(expected), spread))
    allowed = _FLOOR + _TOLERANCE * size + _NUDGE_MARGIN * spread
    return np.where(np.isfinite(allowed), allowed, np.inf)


def _accepted_inputs(
    model: _Reference, count: int, scale: int, generator: np.random.Generator
) -> tuple[Arrays, Arrays]:
    """Returns inputs and their outputs. When an op fails, the inputs that lead to it go on to their next candidates."""
    candidates = {
        spec.name: _candidates(model.predictor, spec, count, scale, generator)
        for spec in model.predictor.inputs
    }
    inputs = {name: next(each) for name, each in candidates.items()}
    while True:
        try:
            return inputs, model.run(model.predictor.weights, inputs)
        except tf.errors.OpError as failure:
            others = {name: next(candidates[name], None) for name in model.inputs_behind(failure.op)}
            if not (left := {name: x for name, x in others.items() if x is not None}):
                raise TaskBuilderError.of(
                    "the .tflite file cannot be checked, as the model takes none of the inputs that were made up "
                    f"for {', '.join(map(repr, others))}: {summary_of(failure)}",
                    "export it in another form",
                ) from failure
            inputs |= left


def _candidates(
    predictor: Predictor, spec: tf.TensorSpec, count: int, scale: int, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    """From the most varied to the most likely to be valid. Floats may be ids too, as Keras's default input is."""
    shape, dtype = (count, *spec.shape[1:]), spec.dtype.as_numpy_dtype
    if spec.dtype == tf.string:
        vocabularies = list(_constant_vectors(predictor, tf.string))
        unknown = np.array([b"", b"a", b"1", b"Two words."], object)
        for tokens in (np.concatenate([*vocabularies, unknown]), *vocabularies, np.array([b"1"], object)):
            yield generator.choice(tokens, shape)
        return
    if spec.dtype == tf.bool:
        yield generator.random(shape) < 0.5
        return
    if spec.dtype.is_floating:
        # A model that takes a root or a logarithm gives numbers only for the examples that are positive.
        values = scale * generator.standard_normal(shape)
        values[::2] = np.abs(values[::2])
        yield _padded(values.astype(dtype))
    most = int(min(_MOST_IDS, 8 * scale, spec.dtype.max))
    for bound in itertools.takewhile(bool, (most >> halvings for halvings in itertools.count())):
        yield _padded(generator.integers(0, bound, shape).astype(dtype))
    for tokens in (*_constant_vectors(predictor, tf.int64), np.ones(1)):
        yield generator.choice(tokens, shape).astype(dtype)


def _padded(values: np.ndarray) -> np.ndarray:
    """The second example ends in zeros, which a mask takes for padding."""
    if values.ndim > 1:
        values[1:2, (values.shape[1] + 1) // 2 :] = 0
    return values


def _constant_vectors(predictor: Predictor, dtype: tf.DType) -> Iterator[np.ndarray]:
    """Any vocabulary is among them."""
    for node in predictor.graph.graph_def.node:
        if node.op == "Const" and node.attr["dtype"].type == dtype.as_datatype_enum:
            values = tf.make_ndarray(node.attr["value"].tensor)
            if values.ndim == 1 and values.size:
                yield values


def check(flatbuffer: bytes, trials: Sequence[Trial], *, needs_tensorflow: bool) -> None:
    """Raises TaskBuilderError if the file cannot run, or gives other predictions."""
    try:
        with internals.quietly():
            interpreter = _interpreter_class(needs_tensorflow)(model_content=flatbuffer)
            run = interpreter.get_signature_runner()
            types = {name: details["dtype"] for name, details in run.get_input_details().items()}
            results = [
                run(**{name: x.astype(types[name]) for name, x in trial.inputs.items()}) for trial in trials
            ]
    except (RuntimeError, ValueError) as cause:
        message = f"the .tflite file was not written, as it cannot run: {summary_of(cause)}"
        raise TaskBuilderError.of(message, _WAY_OUT) from cause
    for trial, found in zip(trials, results, strict=True):
        for name in trial.expected:
            if difference := _difference(found[name], trial.expected[name], trial.allowed[name]):
                message = f"the .tflite file was not written: on made-up inputs, its {name!r} {difference}"
                raise TaskBuilderError.of(message, _WAY_OUT)


def _interpreter_class(needs_tensorflow: bool) -> Any:
    """LiteRT's, which apps run, if this platform has it and it has the ops."""
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError:
        return tf.lite.Interpreter
    return tf.lite.Interpreter if needs_tensorflow else Interpreter


def _difference(found: np.ndarray, expected: np.ndarray, allowed: np.ndarray) -> str | None:
    if found.shape != expected.shape:
        return f"has the shape {found.shape} where the model's has {expected.shape}"
    with np.errstate(all="ignore"):
        is_wrong = np.isfinite(allowed) & ~(np.abs(found.astype(float) - expected) <= allowed)
    if not is_wrong.any():
        return None
    return f"is {found[is_wrong][0]:.6g} where the model gives {expected[is_wrong][0]:.6g}"
