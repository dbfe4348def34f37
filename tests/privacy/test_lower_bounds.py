import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from task_builder.local.canaries.evidence import epsilon_lower_bound, gaussian_epsilon_lower_bound


@pytest.mark.parametrize(
    ("counts", "general", "gaussian"),
    [((1000, 100, 90), 1.63035802, 2.76868280), ((200, 200, 200), 4.19308894, 10.47521909)],
)
def test_the_bounds_are_those_of_jax_privacy(counts, general, gaussian):
    assert epsilon_lower_bound(*counts, 1e-6) == pytest.approx(general, rel=1e-5)
    assert gaussian_epsilon_lower_bound(*counts, 1e-6) == pytest.approx(gaussian, rel=1e-5)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.floats(0, 1))
def test_without_delta_it_is_the_clopper_pearson_bound_on_the_odds(guesses, share):
    correct = round(share * guesses)
    least = stats.binomtest(correct, guesses, alternative="greater").proportion_ci(0.95).low
    expected = special.logit(max(least, 0.5))
    assert epsilon_lower_bound(5 * guesses, guesses, correct, 0) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("epsilon", [0.05, 1, 3])
def test_it_exceeds_the_epsilon_of_randomized_response_at_most_one_time_in_20(epsilon):
    """No mechanism of that ε lets more guesses be right."""
    guesses = 400
    right = stats.binom(guesses, special.expit(epsilon))
    most = int(right.ppf(0.95))
    assert epsilon_lower_bound(2000, guesses, most, 1e-7) <= epsilon
    assert epsilon_lower_bound(2000, guesses, most + 2, 1e-7) > epsilon


def test_a_larger_delta_or_fewer_right_guesses_show_less():
    bounds = [epsilon_lower_bound(1000, 200, 190, delta) for delta in (1e-9, 1e-4, 1e-3, 0.5)]
    assert np.all(np.diff(bounds) < 0) and bounds[-1] == 0
    for bound in (epsilon_lower_bound, gaussian_epsilon_lower_bound):
        found = [bound(1000, 200, correct, 1e-6) for correct in (0, 100, 150, 200)]
        assert found[0] == found[1] == 0 < found[2] < found[3] < math.inf
