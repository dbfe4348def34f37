import concurrent.futures
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.runtime.data import DataError, Split, open_clients
from task_builder.runtime.data.split import deal
from task_builder.runtime.schema import ExampleSchema, Feature
from tests.runtime.data.samples import SCHEMA, contents


@pytest.fixture
def pooled(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.arange(400).reshape(200, 2), y=np.arange(200) // 50)
    return tmp_path / "d.npz"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(0, 5), min_size=8), st.integers(1, 8), st.none() | st.floats(1e-6, 1e6))
def test_each_example_is_dealt_once_in_equal_shares(classes, clients, skew):
    hands = list(deal(Split(clients, skew), np.array(classes)))
    assert sorted(np.concatenate(hands)) == list(range(len(classes)))
    assert len(hands) == clients
    assert np.ptp([len(hand) for hand in hands]) <= 1


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_skew_is_that_of_a_dirichlet(alpha):
    classes = np.arange(100_000) % 10
    mixes = np.array(
        [np.bincount(classes[hand], minlength=10) / 100 for hand in deal(Split(1000, alpha), classes)]
    )
    same_class = (alpha + 1) / (10 * alpha + 1)  # The chance that two of a client's examples share a class.
    assert (mixes**2).sum(axis=1).mean() == pytest.approx(same_class + (1 - same_class) / 100, rel=0.05)


def test_a_split_follows_its_seed_and_skew(pooled):
    first, again, other = (open_clients(pooled, SCHEMA, split=Split(20, None, seed)) for seed in (1, 1, 2))
    assert contents(first) == contents(again) != contents(other)
    assert first.fingerprint == again.fingerprint != other.fingerprint
    assert min(len(set(client["y"])) for client in contents(first).values()) > 1
    skewed = contents(open_clients(pooled, SCHEMA, split=Split(20, 1e-4)))
    assert {len(set(client["y"])) for client in skewed.values()} == {1}


def test_the_fingerprint_follows_the_content(pooled):
    before = open_clients(pooled, SCHEMA, split=Split(2)).fingerprint
    np.savez(pooled, x=np.arange(400).reshape(200, 2), y=np.arange(200) // 51)
    assert open_clients(pooled, SCHEMA, split=Split(2)).fingerprint != before


def test_threads_read_the_same(pooled):
    clients = open_clients(pooled, SCHEMA, split=Split(20))
    indices = list(range(20)) * 20
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(clients.examples, indices)) == [clients.examples(i) for i in indices]


def test_impossible_splits(pooled):
    for arguments in [(0,), (2, 0.0), (2, float("nan")), (2, None, -1)]:
        with pytest.raises(DataError):
            Split(*arguments)
    with pytest.raises(DataError, match="200 examples, too few for 201"):
        open_clients(pooled, SCHEMA, split=Split(201))
    np.savez(pooled, x=np.zeros((2, 2)), y=[0.5, 1.5])
    with pytest.raises(DataError, match="needs classes"):
        open_clients(pooled, ExampleSchema(SCHEMA.inputs, Feature("y", "float32", ())), split=Split(2, 1.0))


def test_memory_does_not_follow_the_data(tmp_path):
    schema = ExampleSchema((Feature("x", "float32", (784,)),), SCHEMA.label)
    peaks = []
    for clients in (1000, 10_000):
        ids = np.arange(clients)
        np.savez(tmp_path / "d.npz", x=np.zeros((clients, 784), np.uint8), y=ids, client=ids)
        tracemalloc.start()
        assert len(open_clients(tmp_path / "d.npz", schema).ids) == clients
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 1e6  # The 9,000 more examples take 28 MB.
