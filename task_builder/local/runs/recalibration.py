"""Moves a model's risks to a site's own rate. Clipping and class weights bias them, and sites differ."""

import dataclasses

import numpy as np
import numpy.typing as npt
import scipy.optimize
import scipy.special

from task_builder.support.diagnostics import InputError

_EDGE = 1e-12  # A risk of exactly 0 or 1 has no logit.


@dataclasses.dataclass(frozen=True)
class Recalibration:
    """One number to add to the logit of a yes-or-no model. It leaves the order of risks, and so AUC, as it is.

    No ε covers a shift that was fitted on private rows: it gives away their rate, and must stay at the site.
    """

    shift: float

    @classmethod
    def fit(
        cls, risks: npt.ArrayLike, outcomes: npt.ArrayLike, weights: npt.ArrayLike | None = None
    ) -> "Recalibration":
        """Makes the mean risk the rate of the outcomes, with half a case and half a non-case added to keep it finite.

        Raises:
          InputError: The risks are not probabilities, the outcomes not 0 or 1, or their numbers differ.
        """
        logits, cases = _logits(risks).ravel(), np.ravel(outcomes)
        counts = np.ones(len(cases)) if weights is None else np.ravel(weights).astype(float)
        if not 0 < len(logits) == len(cases) == len(counts):
            found = f"there are {len(logits):,} risks and {len(cases):,} outcomes"
            raise InputError.of(
                found, "give one risk, one outcome and any weight for each of one or more rows"
            )
        if not np.isin(cases, (0, 1)).all():
            raise InputError.of("an outcome is neither 0 nor 1", "give 1 for a case, and 0 for any other row")
        if not (np.isfinite(counts).all() and counts.min() >= 0 and counts.any()):
            raise InputError.of("the weights must be finite, none below 0, and not all 0")
        counts = counts / counts.mean()
        rate = (counts @ cases.astype(float) + 0.5) / (len(cases) + 1)

        def excess(shift: float) -> float:
            return np.average(scipy.special.expit(logits + shift), weights=counts) - rate

        return cls(scipy.optimize.brentq(excess, -100, 100))

    def apply(self, risks: npt.ArrayLike) -> np.ndarray:
        return scipy.special.expit(_logits(risks) + self.shift)


def _logits(risks: npt.ArrayLike) -> np.ndarray:
    values = np.asarray(risks, float)
    if not ((values >= 0) & (values <= 1)).all():
        raise InputError.of(
            "a risk is not from 0 to 1", "if the model gives logits, take their sigmoid first"
        )
    return scipy.special.logit(values.clip(_EDGE, 1 - _EDGE))
