"""Trains without privacy: L-BFGS on all the rows, with a ridge penalty that the training people alone choose."""

import dataclasses
import math

import numpy as np

from task_builder.local.simulate.baselines import lbfgs
from task_builder.local.simulate.baselines.plain_model import PlainModel, Rows

# Each is the factor of half the squared distance, beside the summed loss. The strongest is first.
PENALTIES = tuple(4.0**power for power in range(4, -5, -1))
_ON_BIASES = 1e-4  # Keeps them finite at a site that has only one class.
_FOLDS = 3
_PATIENCE = 2
_MANY_WEIGHTS = 10_000  # With more, one fold has to do.


@dataclasses.dataclass(frozen=True)
class Fit:
    weights: np.ndarray
    converged: bool = True


@dataclasses.dataclass(frozen=True)
class Fitter:
    model: PlainModel
    start: np.ndarray
    centre: np.ndarray  # What the penalty pulls towards.
    free: np.ndarray  # Which weights may move.

    @classmethod
    def afresh(cls, model: PlainModel) -> "Fitter":
        """Earlier layers are pulled towards their start, which may be pretrained, and the last towards zero."""
        centre = np.where(model.is_last_layer, 0, model.start)
        return cls(model, model.start, centre, np.ones(model.start.size, bool))

    @classmethod
    def of_last_layer(cls, model: PlainModel, shared: np.ndarray) -> "Fitter":
        return cls(model, shared, shared, model.is_last_layer)

    def fit(self, rows: Rows) -> Fit:
        return self.minimize(rows, self._penalty_for(rows)) if len(rows) else Fit(self.start)

    def _penalty_for(self, rows: Rows) -> float:
        people, owners = np.unique(rows.owners, return_inverse=True)
        if len(people) < _FOLDS:
            return 1.0
        folds = np.random.default_rng(0).permutation(len(people))[owners] % _FOLDS
        used = range(1 if self.free.sum() > _MANY_WEIGHTS else _FOLDS)
        parts = [(rows.where(folds != fold), rows.where(folds == fold)) for fold in used]
        losses: list[float] = []
        for penalty in PENALTIES:
            fitted = ((self.minimize(kept, penalty).weights, left) for kept, left in parts)
            loss = sum(self.model.loss_and_gradient(weights, left)[0] for weights, left in fitted)
            losses.append(loss if math.isfinite(loss) else math.inf)
            if len(losses) - 1 - np.argmin(losses) >= _PATIENCE:
                break
        return PENALTIES[np.argmin(losses)]

    def minimize(self, rows: Rows, penalty: float) -> Fit:
        pulls = np.where(self.model.is_bias, _ON_BIASES, penalty)[self.free]
        weights, centre = self.start.copy(), self.centre[self.free]

        def objective(moving: np.ndarray) -> tuple[float, np.ndarray]:
            weights[self.free] = moving
            loss, gradient = self.model.loss_and_gradient(weights, rows)
            away = moving - centre
            return (loss + pulls @ away**2 / 2) / len(rows), (gradient[self.free] + pulls * away) / len(rows)

        found, converged = lbfgs.minimize(objective, self.start[self.free])
        weights[self.free] = found
        return Fit(weights, converged)
