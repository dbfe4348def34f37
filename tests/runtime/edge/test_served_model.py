"""The model that a gateway serves, from the real root through a relay and the leaves."""

import contextlib
import socket

import numpy as np
import pytest

from task_builder import Predictor
from task_builder.runtime.edge.gateway import open_gateway
from tests import builds
from tests.runtime.edge import tree as edge

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).normal(size=(4, builds.FEATURES))


def assert_serves(predictor, tree, number):
    edge.until(lambda: tree.pump() or predictor.round == number)
    kernel, bias = np.split(tree.weights(number), [-builds.CLASSES])
    expected = X @ kernel.reshape(-1, builds.CLASSES) + bias
    np.testing.assert_allclose(predictor.predict({"x": X}).values, expected, atol=1e-5, rtol=0)


def following(url, folder):
    return Predictor(url, "test", token=edge.token("reader"), state_dir=folder, refresh_seconds=0.05)


def test_the_model_follows_the_rounds_and_outlasts_the_task_and_the_gateway(tmp_path):
    bundle = edge.bundle(rounds=3, more="mode: TRAINING_ONLY")
    with edge.Tree(bundle, tmp_path, pumped=False) as tree, contextlib.ExitStack() as stack:
        tree.at_round(1)
        predictors = [stack.enter_context(following(url, tmp_path / "device")) for url in tree.urls]
        for number in range(4):
            for predictor in predictors:
                assert_serves(predictor, tree, number)
            if number < 3:
                tree.at_round(number + 1)
                for device, ticket in tree.invite(*(f"{name}{number}" for name in "abc")).items():
                    assert tree.accept(device, ticket, tree.upload(0.01 * (number + 1)))
        edge.until(lambda: tree.pump() or all(leaf.notice.is_done for leaf in tree.leaves))
    assert not np.array_equal(tree.weights(2), tree.weights(3))

    listening = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listening.getsockname()[1]}"
    with open_gateway(tree.gateways[1].settings, listening), following(url, tmp_path / "new") as predictor:
        assert_serves(predictor, tree, 3)
