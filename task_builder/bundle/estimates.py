"""Turns the noised sums of a STATISTICS task into statistics, with the standard errors that the noise gives them.

Counts are unbiased, so one may be negative. A quotient's error is by the delta method, and a quantile's by Woodruff's.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from task_builder.runtime.raw_columns import NUMBER, canonical
from task_builder.spec.statistics import Bin, ColumnStatistics, Count, Estimate, Quantile, Statistics
from task_builder.spec.tally import Part, Tally

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
_Z = 1.96
_READABLE = 3  # Standard errors. Dividing by a smaller count says nothing.


def estimate(
    tally: Tally, weights: Sequence[np.ndarray], population_name: str, privacy_record: Mapping[str, Any]
) -> Statistics:
    """`weights` are as models/tally.py lists them."""
    total, (rounds, variance), *words = (np.asarray(each, np.float64) for each in weights)
    per_round = (tally.most_rows or 1) / max(rounds, 1)
    sums, stddev = total[: tally.summed_size] * per_round, math.sqrt(variance) * per_round
    columns = {part.column.name: ColumnStatistics(name=part.column.name) for part in tally.parts}
    start = 1
    for part in tally.summed:
        columns[part.column.name] = _summed(part, sums[start : (start := start + part.size)], sums[0], stddev)
    for part, table in zip(tally.trees, words, strict=True):
        column = part.column
        found = tuple(
            Count(count, error, "".join(column.alphabet[int(letter) - 1] for letter in letters if letter > 0))
            for count, error, *letters in table.tolist()
            if count > 0
        )
        # The noise can end a word where no value could, as after a space.
        found = tuple(each for each in found if canonical(each.name) == each.name not in column.tokens)
        fields: dict[str, Any] = {
            "words" if column.splits else "unlisted_categories": found[: part.most_words]
        }
        columns[column.name] = dataclasses.replace(columns[column.name], alphabet=column.alphabet, **fields)
    return Statistics(
        population_name=population_name,
        rounds=int(rounds),
        max_examples_per_participant=tally.most_rows,
        rows=Estimate(sums[0], stddev) if tally.summed else None,
        columns=tuple(columns.values()),
        privacy_record=privacy_record,
    )


def _summed(part: Part, sums: np.ndarray, rows: float, stddev: float) -> ColumnStatistics:
    """Each of the sums, and `rows`, has independent noise of this deviation."""
    column, missing = part.column, sums[-1]
    share = Estimate(0.5, 0.5)
    if rows > _READABLE * stddev:
        share = Estimate(missing / rows, stddev * math.hypot(1, missing / rows) / rows)
    count = Estimate(rows - missing, stddev * math.sqrt(2))
    common = ColumnStatistics(name=column.name, count=count, missing_share=share)
    if column.kind != NUMBER:
        listed = tuple(
            Count(each, stddev, name) for each, name in zip(sums[:-2], part.categories, strict=True)
        )
        return dataclasses.replace(common, categories=listed, other=Estimate(sums[-2], stddev))
    edges, histogram = np.linspace(column.minimum, column.maximum, part.bins + 1), sums[2:-1]
    mean, deviation = _moments(sums[0], sums[1], count.value, stddev)
    return dataclasses.replace(
        common,
        min=column.minimum,
        max=column.maximum,
        mean=Estimate(column.center + column.scale * mean.value, column.scale * mean.standard_error),
        deviation=Estimate(column.scale * deviation.value, column.scale * deviation.standard_error),
        quantiles=tuple(_quantile(level, histogram, edges, stddev) for level in LEVELS),
        histogram=tuple(Bin(each, stddev, *edges[i : i + 2]) for i, each in enumerate(histogram)),
    )


def _moments(first: float, second: float, count: float, stddev: float) -> tuple[Estimate, Estimate]:
    """The mean and the deviation of u, from Σu and Σ(2u² − 1). The count's noise has twice their variance."""
    if count <= _READABLE * math.sqrt(2) * stddev:
        return Estimate(0.0, 1.0), Estimate(0.5, 0.5)
    mean, square, noise = first / count, second / count, stddev / count
    deviation = math.sqrt(min(max((square + 1) / 2 - mean**2, 0), 1))
    variance_error = noise * math.hypot(0.5, 2 * mean, math.sqrt(2) * (2 * mean**2 - square / 2))
    # Near zero, the root's slope says too much.
    error = min(variance_error / (2 * deviation) if deviation else math.inf, math.sqrt(variance_error))
    return Estimate(min(max(mean, -1), 1), noise * math.sqrt(1 + 2 * mean**2)), Estimate(deviation, error)


def _quantile(level: float, histogram: np.ndarray, edges: np.ndarray, stddev: float) -> Quantile:
    """Values are taken to be spread evenly within a bin."""
    if (total := histogram.sum()) <= _READABLE * math.sqrt(len(histogram)) * stddev:
        return Quantile((edges[0] + edges[-1]) / 2, (edges[-1] - edges[0]) / 2, level, edges[0], edges[-1])
    shares = np.maximum.accumulate(np.cumsum([0, *histogram])) / total
    value = np.interp(level, shares, edges)
    below = np.clip((value - edges[:-1]) / np.diff(edges), 0, 1)
    spread = _Z * stddev * np.linalg.norm(below - level) / total
    low, high = np.interp([level - spread, level + spread], shares, edges)
    return Quantile(
        float(value), (high - low) / (2 * _Z), level, edges[edges <= low][-1], edges[edges >= high][0]
    )
