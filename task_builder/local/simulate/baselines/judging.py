"""Figures on held-out people, with intervals from a bootstrap that draws each person with all their rows."""

import math
from collections.abc import Mapping

import numpy as np
import scipy.special

from task_builder.report.sections.baselines import (
    ACCURACY,
    AUC,
    FEWEST,
    PRIVATE,
    Estimate,
    Group,
    Result,
)

Outcomes = Mapping[str, np.ndarray]  # As PlainModel.outcomes gives them.

_RESAMPLES = 1000
_CELLS_AT_ONCE = 2**21


def auc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row of `weights`. A tie counts half, and it is NaN without both classes."""
    order = np.argsort(scores)
    starts = np.unique(scores[order], return_index=True)[1]
    cases, others = (np.add.reduceat((weights * (labels == each))[:, order], starts, 1) for each in (1, 0))
    beaten = np.cumsum(others, 1) - others / 2
    with np.errstate(invalid="ignore"):
        found = (cases * beaten).sum(1) / (cases.sum(1) * others.sum(1))
    return np.where(np.isnan(scores).any(), np.nan, found)


def _figures(metric: str, found: Outcomes, weights: np.ndarray) -> list[np.ndarray]:
    """The score and, beside AUC, the predicted and the true rate."""

    def mean(values: np.ndarray) -> np.ndarray:
        return (weights * values).sum(1) / weights.sum(1)

    if metric == AUC:
        risks = scipy.special.expit(found["logit"])
        return [auc(found["logit"], found["label"], weights), mean(risks), mean(found["label"])]
    return [mean(found["label"] == found["guess"] if metric == ACCURACY else found["loss"])]


def judge(site: str | None, metric: str, models: Mapping[str, Outcomes]) -> Group:
    """All models are judged on the same resamples, so that their differences are paired."""
    first = models[PRIVATE]
    people, owners = np.unique(first["owner"], return_inverse=True)
    if not len(people):
        return Group(site, 0, None, None, {})
    sides = [len(set(owners[first["label"] == each])) for each in (1, 0)] if metric == AUC else []
    # A bootstrap of two or three cases knows nothing of the rest, and would give a narrow interval.
    resamples = _RESAMPLES if min([len(people), *sides]) >= FEWEST else 0
    random, at_once = np.random.default_rng(0), max(_CELLS_AT_ONCE // len(owners), 1)
    parts = {name: [_figures(metric, each, first["weight"][None])] for name, each in models.items()}
    for done in range(0, resamples, at_once):
        counts = random.multinomial(
            len(people), np.full(len(people), 1 / len(people)), min(at_once, resamples - done)
        )
        weights = counts[:, owners] * first["weight"]
        for name, each in models.items():
            parts[name].append(_figures(metric, each, weights))
    figures = {name: np.concatenate(each, axis=1) for name, each in parts.items()}
    results = {
        name: Result(
            score=_estimate(each[0]),
            minus_private=None if name == PRIVATE else _estimate(each[0] - figures[PRIVATE][0]),
            predicted_rate=_estimate(each[1]) if sides else None,
        )
        for name, each in figures.items()
    }
    if not sides:
        return Group(site, len(people), None, None, results)
    return Group(site, len(people), sides[0], _estimate(figures[PRIVATE][2]), results)


def _estimate(values: np.ndarray) -> Estimate | None:
    """The first is on the people as they are, and the rest on resamples."""
    if not math.isfinite(values[0]):
        return None
    resampled = values[1:][np.isfinite(values[1:])]
    ends = np.quantile(resampled, [0.025, 0.975]).tolist() if len(resampled) else ()
    return Estimate(float(values[0]), *ends)
