"""Reads the text of a Metric.parameter."""

import dataclasses
import difflib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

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
