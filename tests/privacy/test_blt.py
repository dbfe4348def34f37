import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg

from task_builder.privacy.mechanisms import blt
from task_builder.privacy.mechanisms.blt import Blt

any_buffers = st.builds(
    Blt, blt_decays=st.tuples(*[st.floats(0, 1)] * 4), blt_scales=st.tuples(*[st.floats(0, 0.25)] * 4)
)


def strategy_matrix(buffers, rounds):
    column = [1, *(np.dot(buffers.blt_scales, np.power(buffers.blt_decays, t)) for t in range(rounds - 1))]
    return np.tril(linalg.toeplitz(column))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(buffers=any_buffers, rounds=st.integers(1, 12), gap=st.integers(1, 13), most=st.integers(1, 4))
def test_sensitivity_equals_brute_force(buffers, rounds, gap, most):
    matrix = strategy_matrix(buffers, rounds)
    worst = max(
        (matrix[:, joined].sum(axis=1) ** 2).sum()
        for count in range(1, most + 1)
        for joined in itertools.combinations(range(rounds), count)
        if all(later - earlier >= gap for earlier, later in itertools.pairwise(joined))
    )
    assert buffers.sensitivity_squared(rounds, gap, most) == pytest.approx(worst, rel=1e-12)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(buffers=any_buffers, rounds=st.integers(1, 200))
def test_variances_equal_those_of_the_inverse_matrix(buffers, rounds):
    inverse = np.linalg.inv(strategy_matrix(buffers, rounds))
    np.testing.assert_allclose(buffers.round_variances(rounds), (inverse**2).sum(axis=1))
    np.testing.assert_allclose(buffers.prefix_variances(rounds), (inverse.cumsum(axis=0) ** 2).sum(axis=1))


def test_published_rho():
    """From the accounting tests of google-parfait/federated-compute."""
    buffers = Blt(
        (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778),
        (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734),
    )
    assert buffers.sensitivity_squared(100, 50, 2) / 2 == pytest.approx(3.17226586, abs=1e-6)


# The losses that jax-privacy 2.0.0's optimiser reaches with four buffers.
@pytest.mark.parametrize(
    ("rounds", "gap", "most", "loss"),
    [
        (2000, 314, 6, 10.813709),
        (2052, 342, 6, 10.734087),
        (1000, 1000, 1, 3.265380),
        (100, 10, 10, 12.553970),
        (1000, 10, 100, 108.251157),
    ],
)
def test_the_optimiser_matches_jax_privacy(rounds, gap, most, loss):
    buffers = blt.best_buffers(rounds, gap, most)
    found = buffers.sensitivity_squared(rounds, gap, most) * buffers.prefix_variances(rounds).max()
    assert math.sqrt(found) == pytest.approx(loss, rel=1e-3)


def test_buffers_are_repeatable_and_exact_in_float32():
    buffers = blt.best_buffers(100, 10, 10)
    assert blt.best_buffers.__wrapped__(100, 10, 10) == buffers
    assert all(float(np.float32(value)) == value for value in buffers.blt_decays + buffers.blt_scales)


@pytest.mark.parametrize(
    ("decay", "scale"), [(1.01, 0.5), (-0.5, 0.5), (0.5, -0.1), (0.5, 1.1), (math.nan, 0.5)]
)
def test_coefficients_without_a_known_worst_pattern_are_refused(decay, scale):
    with pytest.raises(ValueError, match="non-increasing"):
        Blt((decay,), (scale,)).sensitivity_squared(10, 2, 5)
