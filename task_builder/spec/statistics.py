"""statistics.json: what a STATISTICS task found. bundle/README.md describes each field."""

import dataclasses
import json
import pathlib
from collections.abc import Mapping
from typing import Any

from task_builder.runtime.stored import NewerFormatError, from_plain, versioned
from task_builder.support.diagnostics import InputError

FORMAT_VERSION = 1
FILE, PAGE = "statistics.json", "statistics.html"
_MOST_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Estimate:
    value: float
    standard_error: float  # From the noise alone.


@dataclasses.dataclass(frozen=True)
class Count(Estimate):
    name: str


@dataclasses.dataclass(frozen=True)
class Quantile(Estimate):
    """Of the histogram. That of the values themselves lies between two edges, at least 95 times in 100."""

    level: float
    min: float
    max: float


@dataclasses.dataclass(frozen=True)
class Bin(Estimate):
    min: float
    max: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnStatistics:
    name: str
    count: Estimate | None = None  # Of the values that are not missing.
    missing_share: Estimate | None = None
    # Of a number.
    min: float | None = None
    max: float | None = None
    mean: Estimate | None = None
    deviation: Estimate | None = None
    quantiles: tuple[Quantile, ...] | None = None
    histogram: tuple[Bin, ...] | None = None
    # Of a category.
    categories: tuple[Count, ...] | None = None
    other: Estimate | None = None
    unlisted_categories: tuple[Count, ...] | None = None
    # Of text.
    words: tuple[Count, ...] | None = None
    alphabet: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Statistics:
    population_name: str
    rounds: int  # That were done.
    max_examples_per_participant: int | None = None
    rows: Estimate | None = None  # Like every count, in an average round.
    columns: tuple[ColumnStatistics, ...]
    privacy_record: Mapping[str, Any]  # As a model carries it.
    caveats: tuple[str, ...] = ()  # How the run differs from the real task.

    @property
    def task_id(self) -> str:
        return str(self.privacy_record["tasks"][-1]["id"])

    def to_json(self) -> str:
        fields = dataclasses.asdict(
            self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None}
        )
        return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2, ensure_ascii=False) + "\n"


def read_statistics(path: pathlib.Path) -> Statistics:
    help = f"give the {FILE} that simulate, rehearse or export wrote for a STATISTICS task"
    try:
        if not path.is_file():
            raise InputError.of("it is a folder" if path.is_dir() else "there is no such file", help)
        with path.open("rb") as file:
            fields = versioned(file.read(_MOST_BYTES).removeprefix(b"\xef\xbb\xbf"), FORMAT_VERSION)
        _require_types(found := from_plain(Statistics, fields))
        return found
    except NewerFormatError as failure:
        raise InputError.of(f"it {failure}", "upgrade task_builder") from None
    except OSError as failure:
        raise InputError.of(failure.strerror or "it cannot be read", help) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError.of("it is damaged, or is not a task's statistics", help) from None


def _require_types(found: Statistics) -> None:
    """Of all that goes into a spec, since people edit this file. Raises ValueError, TypeError or AttributeError."""
    for column in found.columns:
        counts = (*(column.categories or ()), *(column.unlisted_categories or ()), *(column.words or ()))
        "".join([column.name, column.alphabet or "", *(each.name for each in counts)]).encode()
        if column.mean and column.deviation:
            numbers = (column.min, column.max, *vars(column.mean).values(), *vars(column.deviation).values())
            if not all(isinstance(each, int | float) and abs(each) <= 1e30 for each in numbers):
                raise ValueError("a number is out of range")
