"""Chooses a Keras model's loss, from the spec or from its compile settings, and the label that fits it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from task_builder.diagnostics import Diagnostic, InputError, error, warning
from task_builder.frontend.task import ModelSettings

# Each of loss_names.LOSS_NAMES, with its class in tf.keras.losses and its other names in Keras.
LOSSES: Mapping[str, tuple[str, ...]] = {
    "binary_crossentropy": ("BinaryCrossentropy", "bce", "BCE"),
    "binary_focal_crossentropy": ("BinaryFocalCrossentropy",),
    "categorical_crossentropy": ("CategoricalCrossentropy",),
    "categorical_hinge": ("CategoricalHinge",),
    "cosine_similarity": ("CosineSimilarity",),
    "hinge": ("Hinge",),
    "huber": ("Huber", "huber_loss"),
    "kl_divergence": ("KLDivergence", "kld", "KLD", "kullback_leibler_divergence"),
    "log_cosh": ("LogCosh", "logcosh"),
    "mean_absolute_error": ("MeanAbsoluteError", "mae", "MAE"),
    "mean_absolute_percentage_error": ("MeanAbsolutePercentageError", "mape", "MAPE"),
    "mean_squared_error": ("MeanSquaredError", "mse", "MSE"),
    "mean_squared_logarithmic_error": ("MeanSquaredLogarithmicError", "msle", "MSLE"),
    "poisson": ("Poisson",),
    "sparse_categorical_crossentropy": ("SparseCategoricalCrossentropy",),
    "squared_hinge": ("SquaredHinge",),
}
_NAMES = {alias: name for name, aliases in LOSSES.items() for alias in (name, *aliases)}
_SPARSE = "sparse_categorical_crossentropy"
PROBABILITY_OPS = ("Softmax", "Sigmoid")


@dataclasses.dataclass(frozen=True)
class Loss:
    name: str  # A key of LOSSES; otherwise the name of a loss that is the user's own code.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Of its Keras class.
    function: Any = None  # The user's own code, when the model came from memory.
    weight: float = 1.0

    @property
    def is_standard(self) -> bool:
        return self.name in LOSSES and self.function is None

    @property
    def from_logits(self) -> bool | None:
        """None for a loss that takes neither logits nor probabilities."""
        if not self.is_standard or "crossentropy" not in self.name:
            return None
        return bool(self.options.get("from_logits"))

    def to_keras(self) -> Any:
        return self.function or getattr(tf.keras.losses, LOSSES[self.name][0])(**self.options)

    def __call__(self, output: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        function = self.to_keras()
        with tf.name_scope("loss"):
            if self.name != _SPARSE:
                label = tf.cast(label, output.dtype)
                if label.shape.rank == 2 and output.shape.rank == 1:
                    label = tf.squeeze(label, 1)
            if self.is_standard and self.options.get("ignore_class") is None:
                function = function.call  # The same values, without the ops that apply sample weights.
            mean = tf.reduce_mean(tf.cast(function(label, output), tf.float32))
            return mean if self.weight == 1 else self.weight * mean


def compiled_loss(setting: Any, weights: Any = None) -> Loss | None:
    """Reads the `loss` and `loss_weights` of compile(), as objects or as either Keras version writes them."""
    setting, weights = _only_item(setting), _only_item(weights)
    if setting is None:
        return None
    weight = 1.0 if weights is None else float(weights)
    if callable(setting):
        name = getattr(setting, "__name__", type(setting).__name__)
        if name not in _NAMES or not setting.__module__.startswith("keras."):
            return Loss(name, function=setting, weight=weight)
        setting = (
            {"class_name": name, "config": setting.get_config()} if hasattr(setting, "get_config") else name
        )
    options = {}
    if isinstance(setting, Mapping):
        module, config = str(setting.get("module") or "keras"), setting["config"]
        is_function = setting["class_name"] == "function"
        if not is_function:
            options = {key: value for key, value in config.items() if key not in ("name", "fn", "dtype")}
        setting = config if is_function else setting["class_name"]
        if module.partition(".")[0] not in ("builtins", "keras", "tf_keras"):
            setting = f"{module}.{setting}"
    name = _NAMES.get(setting, str(setting))
    return Loss(name, _without_idle_options(name, options), weight=weight)


def _only_item(setting: Any) -> Any:
    """With one output, compile() also takes a list or dict of one."""
    if isinstance(setting, Mapping) and "class_name" in setting:
        return _only_item(setting["config"]["value"]) if setting["class_name"] == "__tuple__" else setting
    if isinstance(setting, Mapping):
        setting = list(setting.values())
    if isinstance(setting, list | tuple):
        return _only_item(setting[0]) if setting else None
    return setting


def _without_idle_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Drops options that only Keras 3 has, where they change nothing."""
    idle = {"axis": -1, "label_smoothing": 0.0} if name == _SPARSE else {}
    return {key: value for key, value in options.items() if key not in idle or idle[key] != value}


def choose_loss(
    compiled: Loss | None, settings: ModelSettings, last_op: str
) -> tuple[Loss, list[Diagnostic]]:
    """Returns the loss, and warnings. last_op is the op that gives the model's output."""
    loss, warnings = _named_loss(compiled, settings)
    options = dict(loss.options)
    if options.pop("reduction", "auto") == "sum":
        warnings.append(
            warning(
                "the model was compiled to sum the loss over a batch, and a task averages it",
                "choose the client learning rate for the average, and name the loss in model.loss",
            )
        )
    if loss.from_logits is None:
        if settings.from_logits:
            warnings.append(
                warning(
                    f"model.from_logits is ignored by the loss {loss.name}",
                    "remove it",
                    field="model.from_logits",
                )
            )
    else:
        stated = options.get("from_logits") if settings.from_logits is None else settings.from_logits
        options["from_logits"] = _takes_logits(stated, settings, last_op, warnings)
    loss = dataclasses.replace(loss, options=options)
    try:
        loss.to_keras()
    except TypeError as cause:
        raise InputError(
            error(
                f"the model's loss {loss.name} has options that are not supported: {options}",
                "compile the model with the loss's defaults",
            )
        ) from cause
    return loss, warnings


def _named_loss(compiled: Loss | None, settings: ModelSettings) -> tuple[Loss, list[Diagnostic]]:
    way_out = f'add model {{ loss: "..." }} to the spec, with one of: {", ".join(LOSSES)}'
    if settings.loss is None:
        if compiled is None:
            raise InputError(
                error(
                    "the model was not compiled with a loss, and the spec names none",
                    way_out,
                    field="model.loss",
                )
            )
        if compiled.function is None and not compiled.is_standard:
            raise InputError(
                error(
                    f"the model was compiled with the loss {compiled.name!r}, which cannot be loaded from a file",
                    f"pass the compiled model to the Python API, or {way_out}",
                    field="model.loss",
                )
            )
        return compiled, []
    if settings.loss not in LOSSES:
        raise InputError(
            error(f"model.loss is {settings.loss!r}, which is not a known loss", way_out, field="model.loss")
        )
    if compiled is not None and compiled.is_standard and compiled.name == settings.loss:
        return dataclasses.replace(compiled, options={**compiled.options, "reduction": "auto"}), []
    loss = Loss(settings.loss)
    if compiled is None or not (compiled.is_standard or compiled.function):
        return loss, []
    replaced = warning(
        f"model.loss is {settings.loss}, and replaces the {compiled.name} that the model was compiled with",
        "remove model.loss to use the model's own",
        field="model.loss",
    )
    if compiled.from_logits and loss.from_logits is not None:
        loss = Loss(settings.loss, {"from_logits": True})
    return loss, [replaced]


def _takes_logits(
    stated: bool | None, settings: ModelSettings, last_op: str, warnings: list[Diagnostic]
) -> bool:
    if stated and last_op in PROBABILITY_OPS:
        # Keras, too, then takes the logits from before the activation.
        source = (
            "model.from_logits is true"
            if settings.from_logits
            else "the model was compiled with from_logits=True"
        )
        warnings.append(
            warning(
                f"{source}, but the model ends in a {last_op.lower()}; its output is read as probabilities",
                "set model { from_logits: false }, or remove the last activation",
                field="model.from_logits",
            )
        )
        return False
    if not stated and last_op in ("BiasAdd", "MatMul"):
        warnings.append(
            warning(
                "the loss takes probabilities, but the model's last layer has no softmax or sigmoid",
                "set model { from_logits: true }",
                field="model.from_logits",
            )
        )
    return bool(stated)


def label_spec(loss: Loss, output: tf.TensorSpec) -> tf.TensorSpec:
    shape = output.shape[1:].as_list()
    if loss.name in (_SPARSE, "categorical_crossentropy", "categorical_hinge") and (
        not shape or shape[-1] < 2
    ):
        raise InputError(
            error(
                f"the label does not fit the output: {loss.name} needs a score for each of two or more classes, "
                f"but for labels of shape {tf.TensorShape([None, *(shape or [1])])} "
                f"the output has the shape {output.shape}",
                "use binary_crossentropy, or give the last layer one unit for each class",
                field="model.loss",
            )
        )
    if loss.name == _SPARSE:
        return tf.TensorSpec([None, *(shape[:-1] or [1])], tf.int64)
    is_class = loss.name.startswith("binary_") and math.prod(shape) == 1
    return tf.TensorSpec([None, *(shape or [1])], tf.int64 if is_class else tf.float32)
