"""The metrics that a spec can name. Imports neither TensorFlow nor NumPy."""

import dataclasses
import difflib
import re

from task_builder.metrics.choice import PARAMETER_NAMES, MetricChoice
from task_builder.metrics.parameters import (
    DEFAULT_NUM_THRESHOLDS,
    DEFAULT_THRESHOLD,
    MetricParameterError,
    parse_parameters,
)

__all__ = ["METRICS", "Entry", "MetricParameterError", "UnknownMetricError", "choose_metric"]


class UnknownMetricError(ValueError):
    """Its str() is the reason that the metric is rejected."""


@dataclasses.dataclass(frozen=True)
class Entry:
    formula: str  # The function in formulas.py that defines it.
    parameters: tuple[str, ...] = ()
    abbreviation: str = ""  # Only suggested, never accepted: the spec keeps one name for each metric.


_AUC = ("num_thresholds", "class_id", "multi_label")
_CONFUSION = ("threshold", "class_id", "top_k")

METRICS = {
    "auc-roc": Entry("auc_roc", _AUC, "auc"),
    "auc-pr": Entry("auc_pr", _AUC, "pr_auc"),
    "accuracy": Entry("accuracy", abbreviation="acc"),
    "binary_accuracy": Entry("binary_accuracy", ("threshold",)),
    "categorical_accuracy": Entry("categorical_accuracy", ("top_k",)),
    "sparse_categorical_accuracy": Entry("sparse_categorical_accuracy", ("top_k",)),
    "precision": Entry("precision", _CONFUSION),
    "recall": Entry("recall", _CONFUSION),
    "mean": Entry("mean", ("class_id",)),
    "mean_absolute_error": Entry("mean_absolute_error", abbreviation="mae"),
    "mean_absolute_percentage_error": Entry("mean_absolute_percentage_error", abbreviation="mape"),
    "mean_squared_error": Entry("mean_squared_error", abbreviation="mse"),
    "mean_squared_logarithmic_error": Entry("mean_squared_logarithmic_error", abbreviation="msle"),
    "root_mean_squared_error": Entry("root_mean_squared_error", abbreviation="rmse"),
    "binary_crossentropy": Entry("binary_crossentropy", abbreviation="bce"),
    "binary_crossentropy_from_logits": Entry("binary_crossentropy"),
    "categorical_crossentropy": Entry("categorical_crossentropy"),
    "categorical_crossentropy_from_logits": Entry("categorical_crossentropy"),
    "sparse_categorical_crossentropy": Entry("sparse_categorical_crossentropy"),
    "sparse_categorical_crossentropy_from_logits": Entry("sparse_categorical_crossentropy"),
}


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


_NAMES = {_letters(name): name for name in METRICS}
_SUGGESTIONS = {
    **_NAMES,
    **{_letters(entry.abbreviation): name for name, entry in METRICS.items() if entry.abbreviation},
    "rocauc": "auc-roc",
}


def choose_metric(name: str, parameter: str = "", field: str = "") -> MetricChoice:
    """Reads one Metric message. Raises UnknownMetricError or MetricParameterError."""
    known = _NAMES.get(_letters(name))
    if known is None:
        raise UnknownMetricError(_why_unknown(name))
    entry = METRICS[known]
    values = parse_parameters(known, parameter, entry.parameters)
    if values.get("multi_label") and "class_id" in values:
        raise MetricParameterError(
            f"{known} takes class_id (one class) or multi_label (the mean over all of them), not both"
        )
    defaults = {
        # As in Keras, top_k alone applies no threshold.
        "threshold": None if "top_k" in values else DEFAULT_THRESHOLD,
        "top_k": None if "threshold" in entry.parameters else 1,
        "num_thresholds": DEFAULT_NUM_THRESHOLDS,
        "multi_label": False,
    }
    kept = {key: values[key] for key in PARAMETER_NAMES if key in values and values[key] != defaults.get(key)}
    suffixes = [key if value is True else f"{key}_{value}" for key, value in kept.items()]
    return MetricChoice(known, "_".join([known, *suffixes]), field, **kept)


def _why_unknown(name: str) -> str:
    letters = _letters(name)
    if letters == "loss":
        return "the loss is always reported, so it needs no entry"
    if not letters:
        return "the metric has no name"
    close = difflib.get_close_matches(letters[:100], _SUGGESTIONS, n=1, cutoff=0.7)
    if close:
        return f"no metric has this name; did you mean {_SUGGESTIONS[close[0]]}?"
    return f"no metric has this name; the names are {', '.join(METRICS)}"
