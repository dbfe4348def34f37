"""The metrics that a spec can name, and their parameters."""

import dataclasses
import difflib
import enum
import json
import re
from collections.abc import Callable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class MetricChoice:
    """A parameter that is None was left out or given its default, so choices that mean the same are equal."""

    name: str  # The catalog's spelling.
    # What it is reported as: the name, with any parameters. Only [a-z0-9_.-], so it can name a tensor.
    key: str
    field: str = dataclasses.field(default="", compare=False)  # Where the spec asks for it.
    threshold: float | None = None
    class_id: int | None = None
    top_k: int | None = None
    num_thresholds: int | None = None
    multi_label: bool | None = None
    output: str = ""  # Of a model with several. Empty for each one that the metric fits.

    @property
    def form(self) -> "Form":
        return Form.AVERAGE if self.name == LOSS else METRICS[self.name].form

    def of_output(self, name: str) -> "MetricChoice":
        """Its key starts with the output's name, as in Keras."""
        if not name:
            return self
        prefix = re.sub(r"[^a-z0-9_.-]", "_", name.lower()).lstrip("_.-") or "output"
        return dataclasses.replace(self, key=f"{prefix}_{self.key}", output=name)


LOSS = "loss"  # No spec names it: each of several outputs reports its own.
PARAMETER_NAMES = ("threshold", "class_id", "top_k", "num_thresholds", "multi_label")


DEFAULT_THRESHOLD = 0.5
DEFAULT_NUM_THRESHOLDS = 200
MAX_NUM_THRESHOLDS = 10_000
MAX_LENGTH = 500

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_PAIR = re.compile(r"([\w-]+)\s*[=:]\s*([^=:]*)")


class MetricParameterError(ValueError):
    """Its str() says what is wrong with a Metric.parameter and how to write it."""


def _fraction(text: str) -> float | None:
    return abs(float(text)) if _NUMBER.fullmatch(text) and 0 <= float(text) <= 1 else None


def _whole_number(low: int, high: int) -> Callable[[str], int | None]:
    def read(text: str) -> int | None:
        fits = _NUMBER.fullmatch(text) and low <= float(text) <= high and float(text).is_integer()
        return int(float(text)) if fits else None

    return read


@dataclasses.dataclass(frozen=True)
class _Parameter:
    read: Callable[[str], Any]  # Gives None for text that is no valid value.
    expected: str
    example: str


_PARAMETERS = {
    "threshold": _Parameter(_fraction, "one probability from 0 to 1", "0.3"),
    "class_id": _Parameter(_whole_number(0, 2**31), "a whole number from 0", "2"),
    "top_k": _Parameter(_whole_number(1, 2**31), "a whole number from 1", "3"),
    "num_thresholds": _Parameter(
        _whole_number(3, MAX_NUM_THRESHOLDS), f"a whole number from 3 to {MAX_NUM_THRESHOLDS}", "500"
    ),
    "multi_label": _Parameter({"true": True, "false": False}.get, "true or false", "true"),
}
_KERAS_SPELLINGS = {"thresholds": "threshold", "k": "top_k"}


def parse_parameters(metric: str, text: str, allowed: Sequence[str]) -> dict[str, Any]:
    """Returns the values that `text` gives, by name."""
    text = text.strip()
    if len(text) > MAX_LENGTH:
        raise MetricParameterError(f"the parameter of {metric} is longer than {MAX_LENGTH} characters")
    values: dict[str, Any] = {}
    for written_name, written_value in _pairs(metric, text, allowed):
        name = written_name.lower().replace("-", "_")
        name = _KERAS_SPELLINGS.get(name, name)
        if name not in allowed:
            close = difflib.get_close_matches(name, allowed, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]}?" if close else _usage(allowed)
            raise MetricParameterError(f"{metric} has no parameter {written_name!r}; {hint}")
        if name in values:
            raise MetricParameterError(f"{name} is given twice; list {metric} once for each value")
        values[name] = _PARAMETERS[name].read(written_value.lower())
        if values[name] is None:
            expected = _PARAMETERS[name].expected
            raise MetricParameterError(f"{name} of {metric} must be {expected}, not {written_value!r}")
    return values


def _pairs(metric: str, text: str, allowed: Sequence[str]) -> list[tuple[str, str]]:
    if text.startswith("{"):
        try:
            # Pairs rather than a dict, so that a repeated name is seen.
            return [
                (name, json.dumps(value).strip('"'))
                for name, value in json.loads(text, object_pairs_hook=list)
            ]
        except ValueError as problem:
            raise MetricParameterError(f"the parameter of {metric} is not valid JSON: {problem}") from None
    if _NUMBER.fullmatch(text):
        if len(allowed) == 1:
            return [(allowed[0], text)]
        if "threshold" in allowed and 0 < float(text) < 1:
            return [("threshold", text)]
    if re.search(r"[0-9],[0-9]", text):
        raise MetricParameterError(
            f"the parameter of {metric}, {text!r}, has a comma between digits; "
            "write decimals with a point, and list the metric once for each value"
        )
    matches = [_PAIR.fullmatch(part.strip()) for part in re.split("[,;]", text) if part.strip()]
    if not all(matches):
        raise MetricParameterError(f"cannot read {text!r} as the parameter of {metric}; {_usage(allowed)}")
    return [(match[1], match[2]) for match in matches if match]


def _usage(allowed: Sequence[str]) -> str:
    if not allowed:
        return "it takes none"
    return f'it takes {", ".join(allowed)}, written like "{allowed[0]}={_PARAMETERS[allowed[0]].example}"'


class UnknownMetricError(ValueError):
    """Its str() is the reason that the metric is rejected."""


class Form(enum.Enum):
    """What a metric is computed from."""

    AVERAGE = enum.auto()  # One sum.
    RATIO = enum.auto()  # Two.
    CURVE = enum.auto()  # A histogram of scores.


@dataclasses.dataclass(frozen=True)
class Entry:
    formula: str  # The function in formulas.py that defines it.
    parameters: tuple[str, ...] = ()
    abbreviation: str = ""  # Only suggested, never accepted: the spec keeps one name for each metric.
    form: Form = Form.AVERAGE


_AUC = ("num_thresholds", "class_id", "multi_label")
_CONFUSION = ("threshold", "class_id", "top_k")

METRICS = {
    "auc-roc": Entry("auc_roc", _AUC, "auc", Form.CURVE),
    "auc-pr": Entry("auc_pr", _AUC, "pr_auc", Form.CURVE),
    "accuracy": Entry("accuracy", abbreviation="acc"),
    "binary_accuracy": Entry("binary_accuracy", ("threshold",)),
    "categorical_accuracy": Entry("categorical_accuracy", ("top_k",)),
    "sparse_categorical_accuracy": Entry("sparse_categorical_accuracy", ("top_k",)),
    "precision": Entry("precision", _CONFUSION, form=Form.RATIO),
    "recall": Entry("recall", _CONFUSION, form=Form.RATIO),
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
    "perplexity": Entry("perplexity", abbreviation="ppl"),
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
    if letters == LOSS:
        return "the loss is always reported, so it needs no entry"
    if not letters:
        return "the metric has no name"
    close = difflib.get_close_matches(letters[:100], _SUGGESTIONS, n=1, cutoff=0.7)
    if close:
        return f"no metric has this name; did you mean {_SUGGESTIONS[close[0]]}?"
    return f"no metric has this name; the names are {', '.join(METRICS)}"
