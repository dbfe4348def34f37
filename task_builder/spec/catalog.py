"""The optimizers and losses that a spec can name. These tables drive validation, composition and the tests."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class OptimizerKind:
    builder: str  # The function in tff.learning.optimizers.
    defaults: Mapping[str, float]  # Its arguments beyond the learning rate; the spec uses the same names.


_MOMENTS = {"beta_1": 0.9, "beta_2": 0.999}

OPTIMIZERS: Mapping[str, OptimizerKind] = {
    "SGD": OptimizerKind("build_sgdm", {"momentum": 0.0}),
    "ADAM": OptimizerKind("build_adam", {**_MOMENTS, "epsilon": 1e-7}),
    "ADAMW": OptimizerKind("build_adamw", {**_MOMENTS, "epsilon": 1e-7, "weight_decay": 0.004}),
    "YOGI": OptimizerKind("build_yogi", {**_MOMENTS, "epsilon": 1e-3, "initial_preconditioner_value": 1e-6}),
    "ADAGRAD": OptimizerKind("build_adagrad", {"epsilon": 1e-7, "initial_preconditioner_value": 0.1}),
    "RMSPROP": OptimizerKind("build_rmsprop", {"decay": 0.9, "epsilon": 1e-7}),
}


LOSS_NAMES = (
    "binary_crossentropy",
    "binary_focal_crossentropy",
    "categorical_crossentropy",
    "categorical_focal_crossentropy",
    "categorical_generalized_cross_entropy",
    "categorical_hinge",
    "circle",
    "cosine_similarity",
    "ctc",
    "dice",
    "hinge",
    "huber",
    "kl_divergence",
    "log_cosh",
    "mean_absolute_error",
    "mean_absolute_percentage_error",
    "mean_squared_error",
    "mean_squared_logarithmic_error",
    "poisson",
    "sparse_categorical_crossentropy",
    "sparse_categorical_focal_crossentropy",
    "squared_hinge",
    "tversky",
)
LABEL_DTYPES = ("float32", "int32", "int64")
