"""L-BFGS with backtracking. SciPy's wakes BLAS threads at each step, which is slow on a busy machine."""

import collections
import math
from collections.abc import Callable, Sequence

import numpy as np

MOST_STEPS = 500
_MEMORY = 20
_FLAT_SLOPE = 1e-5
_ENOUGH_DESCENT = 1e-4  # Of what the slope promises.
_MOST_TRIES, _SHORTER = 12, 0.3  # For one step.
_LEAST_GAIN, _MOST_STALLS = 1e-7, 5  # A float32 graph can tell no smaller share of the value.

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]  # The value and the gradient.


def minimize(objective: Objective, start: np.ndarray) -> tuple[np.ndarray, bool]:
    """The lowest point found, and whether more steps would not have helped."""
    point, (value, slope), stalls = start, objective(start), 0
    history: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(maxlen=_MEMORY)
    if not (math.isfinite(value) and np.isfinite(slope).all()):
        return point, False
    for _ in range(MOST_STEPS):
        if np.abs(slope).max(initial=0) < _FLAT_SLOPE or stalls == _MOST_STALLS:
            return point, True
        step = _step(slope, history)
        for _ in range(_MOST_TRIES):
            new_value, new_slope = objective(point + step)
            if new_value <= value + _ENOUGH_DESCENT * (slope @ step) and np.isfinite(new_slope).all():
                break
            step = step * _SHORTER
        else:
            return point, True
        if step @ (change := new_slope - slope) > 0:
            history.append((step, change))
        stalls = stalls + 1 if value - new_value < _LEAST_GAIN * abs(value) else 0
        point, value, slope = point + step, new_value, new_slope
    return point, False


def _step(slope: np.ndarray, history: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Newton's, by the curvature that the last steps and their changes of slope imply."""
    if not history:
        return -slope / max(np.linalg.norm(slope), 1)
    step, shares = -slope, []
    for moved, change in reversed(history):
        shares.append(moved @ step / (moved @ change))
        step = step - shares[-1] * change
    moved, change = history[-1]
    step = step * (moved @ change / (change @ change))
    for moved, change in history:
        step = step + (shares.pop() - change @ step / (moved @ change)) * moved
    return step
