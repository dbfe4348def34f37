import importlib.util
import itertools
import pathlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.privacy.mechanisms import tree


def nodes_of(lengths):
    """A row for each complete node, with ones at the rounds under it."""
    rows = []
    for start, length in zip(itertools.accumulate(lengths, initial=0), lengths, strict=False):
        for size in (2**height for height in range(length.bit_length())):
            for first in range(start, start + length - size + 1, size):
                rows.append([first <= t < first + size for t in range(sum(lengths))])
    return np.array(rows, int)


def patterns(first, rounds, gap, most):
    yield []
    for joined in range(first, rounds if most else 0):
        for rest in patterns(joined + gap, rounds, gap, most - 1):
            yield [joined, *rest]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(lengths=st.lists(st.integers(1, 18), min_size=1, max_size=3), data=st.data())
def test_sensitivity_equals_brute_force(lengths, data):
    rounds = sum(lengths)
    gap = data.draw(st.integers(1 + rounds // 7 if rounds > 11 else 1, rounds + 1))
    most = data.draw(st.integers(1, 4 if rounds > 24 else 11))
    nodes = nodes_of(lengths)
    worst = max((nodes[:, joined].sum(axis=1) ** 2).sum() for joined in patterns(0, rounds, gap, most))
    assert tree.sensitivity_squared(tuple(lengths), gap, most) == worst


def test_sensitivity_equals_tensorflow_privacy():
    # Loading the one file avoids importing TensorFlow.
    package = pathlib.Path(importlib.util.find_spec("tensorflow_privacy").origin).parent
    spec = importlib.util.spec_from_file_location(
        "tree_oracle", package / "privacy" / "analysis" / "tree_aggregation_accountant.py"
    )
    oracle = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(oracle)
    for rounds, gap, most in itertools.product((23, 64, 77), (3, 7, 12), (2, 6)):
        most = min(most, -(-rounds // gap))
        expected = oracle._max_tree_sensitivity_square_sum(most, gap - 1, rounds)
        assert tree.sensitivity_squared((rounds,), gap, most) == expected


@pytest.mark.parametrize(
    ("lengths", "gap", "most", "expected"),
    [
        ((2000,), 314, 6, 79),
        ((2000,), 314, 7, 87),
        ((2000,), 255, 8, 120),
        ((2000,), 256, 8, 99),
        ((10000,), 1000, 10, 261),
        ((1000,), 10, 100, 7361),
        ((1000,), 1, 1000, 697496),
        ((1000,), 100, 10, 143),
        ((128, 872), 100, 10, 142),
    ],
)
def test_known_sensitivities(lengths, gap, most, expected):
    assert tree.sensitivity_squared(lengths, gap, most) == expected


@settings(derandomize=True, deadline=None, max_examples=60)
@given(rounds=st.integers(1, 2000), gap=st.integers(1, 400), most=st.integers(1, 40), restarts=st.booleans())
def test_the_bound_is_never_below_the_exact_sensitivity(rounds, gap, most, restarts):
    lengths = tree.RestartingTree().trees(rounds) if restarts else (rounds,)
    assert tree.bound_by_levels(lengths, gap, most) >= tree.sensitivity_squared(lengths, gap, most)


def test_a_device_in_every_one_of_a_million_rounds():
    expected = sum((10**6 >> height) * 4**height for height in range(20))
    assert tree.sensitivity_squared((10**6,), 1, 10**6) == expected


@pytest.mark.parametrize(
    ("rounds", "lengths"),
    [(128, (128,)), (129, (128, 1)), (1152, (128, 1024)), (2200, (128, 1024, 1024, 24))],
)
def test_restarts(rounds, lengths):
    assert tree.RestartingTree().trees(rounds) == lengths


@pytest.mark.parametrize("lengths", [(1,), (37,), (8, 16, 5)])
def test_variances_are_those_of_least_squares_on_the_nodes_so_far(lengths):
    nodes = nodes_of(lengths)
    prefixes = np.zeros((sum(lengths), len(nodes)))
    for done in range(1, sum(lengths) + 1):
        complete = ~nodes[:, done:].any(axis=1)
        prefixes[done - 1, complete] = np.linalg.pinv(nodes[complete, :done]).sum(axis=0)
    rounds = np.diff(prefixes, axis=0, prepend=0)
    np.testing.assert_allclose(tree.prefix_variances(lengths), (prefixes**2).sum(axis=1))
    np.testing.assert_allclose(tree.round_variances(lengths), (rounds**2).sum(axis=1))
