"""Keras's losses, and how a model's compile settings name them."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.models.losses import formulas
from task_builder.support.diagnostics import InputError, quoted


class Label(enum.Enum):
    """What a loss takes as its label."""

    VALUES = enum.auto()  # One for each value of the output, which are scored one by one.
    VECTOR = enum.auto()  # As many, but they are scored together.
    ONE_HOT = enum.auto()
    INDEX = enum.auto()  # A class for each position.
    GROUP = enum.auto()  # A whole number for each example, of any size.
    SYMBOLS = enum.auto()  # A sequence of classes, of a length that the output does not tell.


@dataclasses.dataclass(frozen=True)
class Kind:
    keras_class: str
    label: Label = Label.VALUES
    aliases: tuple[str, ...] = ()
    formula: Callable[..., tf.Tensor] | None = None  # If Keras 2 lacks the class.
    takes_probabilities: bool = False  # Unless from_logits is set.


def _entropy(keras_class: str, label: Label = Label.VALUES, **more: Any) -> Kind:
    return Kind(keras_class, label, takes_probabilities=True, **more)


SPARSE = "sparse_categorical_crossentropy"
# One for each of catalog.LOSS_NAMES.
LOSSES: Mapping[str, Kind] = {
    "binary_crossentropy": _entropy("BinaryCrossentropy", aliases=("bce", "BCE")),
    "binary_focal_crossentropy": _entropy("BinaryFocalCrossentropy"),
    "categorical_crossentropy": _entropy("CategoricalCrossentropy", Label.ONE_HOT),
    "categorical_focal_crossentropy": _entropy("CategoricalFocalCrossentropy", Label.ONE_HOT),
    "categorical_generalized_cross_entropy": Kind(
        "CategoricalGeneralizedCrossEntropy",
        Label.INDEX,
        formula=formulas.categorical_generalized_cross_entropy,
    ),
    "categorical_hinge": Kind("CategoricalHinge", Label.ONE_HOT),
    "circle": Kind("Circle", Label.GROUP, formula=formulas.circle),
    "cosine_similarity": Kind("CosineSimilarity", Label.VECTOR),
    "ctc": Kind("CTC", Label.SYMBOLS, formula=formulas.ctc),
    "dice": Kind("Dice", Label.VECTOR, formula=formulas.dice),
    "hinge": Kind("Hinge"),
    "huber": Kind("Huber", aliases=("huber_loss",)),
    "kl_divergence": Kind("KLDivergence", Label.VECTOR, ("kld", "KLD", "kullback_leibler_divergence")),
    "log_cosh": Kind("LogCosh", aliases=("logcosh",)),
    "mean_absolute_error": Kind("MeanAbsoluteError", aliases=("mae", "MAE")),
    "mean_absolute_percentage_error": Kind("MeanAbsolutePercentageError", aliases=("mape", "MAPE")),
    "mean_squared_error": Kind("MeanSquaredError", aliases=("mse", "MSE")),
    "mean_squared_logarithmic_error": Kind("MeanSquaredLogarithmicError", aliases=("msle", "MSLE")),
    "poisson": Kind("Poisson"),
    SPARSE: _entropy("SparseCategoricalCrossentropy", Label.INDEX),
    "sparse_categorical_focal_crossentropy": _entropy(
        "SparseCategoricalFocalCrossentropy",
        Label.INDEX,
        formula=formulas.sparse_categorical_focal_crossentropy,
    ),
    "squared_hinge": Kind("SquaredHinge"),
    "tversky": Kind("Tversky", Label.VECTOR, formula=formulas.tversky),
}
_NAMES = {alias: name for name, kind in LOSSES.items() for alias in (name, kind.keras_class, *kind.aliases)}
PROBABILITY_OPS = ("Softmax", "Sigmoid")
LOGIT_OPS = ("BiasAdd", "LogSoftmax", "MatMul")


@dataclasses.dataclass(frozen=True)
class Loss:
    name: str  # A key of LOSSES; otherwise the name of a loss that is the user's own code.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Of its Keras class.
    function: Any = None  # The user's own code, when the model came from memory.

    @property
    def is_standard(self) -> bool:
        return self.name in LOSSES and self.function is None

    @property
    def label(self) -> Label | None:
        return LOSSES[self.name].label if self.is_standard else None

    @property
    def from_logits(self) -> bool | None:
        """None for a loss that has no such option."""
        has_option = self.is_standard and LOSSES[self.name].takes_probabilities
        return bool(self.options.get("from_logits")) if has_option else None

    @property
    def is_summed(self) -> bool:
        """Whether Keras follows the gradient of a sum. It does so too for a loss that is not reduced at all."""
        if self.function is not None:  # With "sum", the user's own loss gives that sum itself.
            return getattr(self.function, "reduction", "") == "none"
        return self.options.get("reduction", "") in ("sum", "none", None)

    def to_keras(self) -> Any:
        return getattr(tf.keras.losses, LOSSES[self.name].keras_class)(**self.options)

    def formula(self) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
        """A standard loss as a function of the label and the output, before any mean over positions."""
        formula = LOSSES[self.name].formula
        if self.name == SPARSE and "label_smoothing" in self.options:
            formula = formulas.smoothed_sparse_crossentropy
        return functools.partial(formula, **self.options) if formula else self.to_keras().call


@dataclasses.dataclass(frozen=True)
class CompiledLoss:
    """The `loss` and `loss_weights` of compile(). Each is one for all outputs, a list, or a dict by name."""

    losses: Any = None
    weights: Any = None

    def by_output(self, outputs: Sequence[Sequence[str]]) -> list[tuple[Loss | None, float | None]]:
        """Takes each output's names: its own, and then any other that Keras knows it by."""
        return list(zip(_dealt(self.losses, outputs), _dealt(self.weights, outputs), strict=True))

    def stored(self) -> dict[str, Any] | None:
        """As JSON holds it. None unless Keras 2 can make every loss again."""
        given = [loss for loss in tf.nest.flatten(self.losses) if loss]
        if not given or not all(loss.is_standard and not LOSSES[loss.name].formula for loss in given):
            return None
        named = tf.nest.map_structure(lambda loss: loss and _serialized(loss), self.losses)
        return {"loss": named, "loss_weights": self.weights}


def _serialized(loss: Loss) -> dict[str, Any]:
    return {"class_name": LOSSES[loss.name].keras_class, "config": loss.options}


def _dealt(setting: Any, outputs: Sequence[Sequence[str]]) -> list[Any]:
    if not isinstance(setting, list | dict):
        return [setting] * len(outputs)
    if len(outputs) == 1:
        return tf.nest.flatten(setting)[:1]
    if isinstance(setting, list) and len(setting) in (1, len(outputs)):
        dealt = setting * (len(outputs) // len(setting))
    elif isinstance(setting, dict) and set(setting) <= {name for names in outputs for name in names}:
        dealt = [next((setting[name] for name in names if name in setting), None) for names in outputs]
    else:
        dealt = []
    if not dealt or any(isinstance(each, list | dict) for each in dealt):
        names = ", ".join(quoted(names[0]) for names in outputs)
        raise InputError.of(
            f"the model was compiled with losses or loss weights that do not match its outputs, {names}",
            "compile it with one for each output, in a list or in a dict by name",
        )
    return dealt


def compiled_loss(setting: Any, weights: Any = None) -> CompiledLoss:
    """Takes them as objects, or as either Keras version writes them."""
    return CompiledLoss(_each(setting, _loss), _each(weights, float))


def _each(setting: Any, read: Callable[[Any], Any]) -> Any:
    if isinstance(setting, Mapping) and setting.get("class_name") == "__tuple__":
        setting = setting["config"]["value"]
    if isinstance(setting, list | tuple):
        return [_each(item, read) for item in setting] or None
    if isinstance(setting, Mapping) and "class_name" not in setting:
        return {name: _each(item, read) for name, item in setting.items()} or None
    return None if setting is None else read(setting)


def _loss(setting: Any) -> Loss:
    if callable(setting):
        name = getattr(setting, "__name__", type(setting).__name__)
        if name not in _NAMES or not setting.__module__.startswith("keras."):
            return Loss(name, function=setting)
        setting = (
            {"class_name": name, "config": setting.get_config()} if hasattr(setting, "get_config") else name
        )
    options = {}
    if isinstance(setting, Mapping):
        module, config = str(setting.get("module") or "keras"), setting["config"]
        is_function = setting["class_name"] == "function"
        if not is_function:
            options = {
                key: _plain(value) for key, value in config.items() if key not in ("name", "fn", "dtype")
            }
        setting = config if is_function else setting["class_name"]
        if module.partition(".")[0] not in ("builtins", "keras", "tf_keras"):
            setting = f"{module}.{setting}"
    name = _NAMES.get(setting, str(setting))
    # Only Keras 3 has these options for a label that is an index.
    idle = {"axis": -1, "label_smoothing": 0.0} if name.startswith("sparse_") else {}
    return Loss(name, {key: value for key, value in options.items() if key not in idle or idle[key] != value})


def _plain(value: Any) -> Any:
    """Keras wraps an option that is a tuple or an array."""
    is_wrapped = isinstance(value, Mapping) and value.get("class_name") in (
        "__tuple__",
        "__numpy__",
        "__tensor__",
    )
    return value["config"]["value"] if is_wrapped else value
