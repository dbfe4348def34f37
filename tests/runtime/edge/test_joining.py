"""The Python client against the real gateways."""

import concurrent.futures
import threading
import time

import numpy as np
import pytest

import task_builder
from task_builder import DeviceError
from task_builder.runtime.device import connection
from task_builder.runtime.device.joining import EdgeDevice
from tests import builds, numpy_rounds
from tests.runtime.edge.tree import ANY_TASK, Tree, bundle, token, until

pytestmark = pytest.mark.slow
TRAINING = "mode: TRAINING_ONLY"
CLIENTS = builds.make_clients()
EXAMPLES = [{"x": x, "y": y} for x, y in CLIENTS]


@pytest.mark.parametrize("algorithm", ["FED_AVG", "FED_SGD"])
def test_devices_that_join_in_one_call_train_as_numpy_does(algorithm, tmp_path):
    results, stop = [], threading.Event()
    with (
        Tree(bundle(process=f"type: {algorithm}"), tmp_path) as tree,
        concurrent.futures.ThreadPoolExecutor(3) as pool,
    ):
        settings = {"limits": ANY_TASK, "stop": stop, "on_result": lambda *result: results.append(result)}
        calls = [
            pool.submit(
                task_builder.join_task, tree.urls[i % 2], "test", each, token=token(str(i)), **settings
            )
            for i, each in enumerate(EXAMPLES)
        ]
        done, _ = concurrent.futures.wait(calls, 200)
        stop.set()
        assert [call.result() for call in done] == [None] * 3
    history = numpy_rounds.train(numpy_rounds.Recipe(algorithm), CLIENTS)
    np.testing.assert_allclose(tree.weights(3), history[-1][0], atol=1e-5, rtol=0)
    expected = numpy_rounds.evaluate(history[-1][0], CLIENTS)["loss"]
    assert tree.records()[-1]["metrics"]["eval/loss"] == pytest.approx(expected, abs=1e-5)
    assert sorted(results) == [
        (phase, n, True) for phase in ("evaluation", "training") for n in (1, 2, 3) for _ in range(3)
    ]


def poll_until(devices, condition):
    until(lambda: [device.poll() for device in devices] and condition())


def test_it_backs_off_while_the_server_is_away_and_goes_on_with_the_next_job(tmp_path):
    with Tree(bundle(more=TRAINING), tmp_path) as tree:
        devices = [
            EdgeDevice(tree.urls[0], "test", each, limits=ANY_TASK, token=token(str(i)))
            for i, each in enumerate(EXAMPLES)
        ]
        poll_until(devices, tree.rounds_done)
    waits = [devices[0].poll() for _ in range(8)]
    assert waits[0] <= 2 < 30 <= waits[-1] <= 60 and len(set(waits)) == 8
    with Tree(
        bundle(more=TRAINING), tmp_path, ports=[int(url.rpartition(":")[2]) for url in tree.urls]
    ) as tree:
        poll_until(devices, tree.is_done)
        until(lambda: devices[0].poll() is None)
    expected = numpy_rounds.train(numpy_rounds.Recipe(), CLIENTS)[-1][0]
    np.testing.assert_allclose(tree.weights(3), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("it_arrives", [False, True])
def test_a_result_is_sent_again_only_while_it_is_wanted_and_counts_once(it_arrives, tmp_path, monkeypatch):
    request, lost = connection._request, set()

    def lossy(sent):
        if not sent.full_url.endswith("/result"):
            return request(sent)
        if sent.data in lost:
            assert not it_arrives, "a leaf does not read an unwanted result, so a slow one would never end"
            return request(sent)
        lost.add(sent.data)
        if it_arrives:
            request(sent)
        return connection._Reply(502, b"<html>Bad gateway</html>")

    monkeypatch.setattr(connection, "_request", lossy)
    with Tree(bundle(more=TRAINING), tmp_path) as tree:
        devices = [
            EdgeDevice(tree.urls[0], "test", each, limits=ANY_TASK, token=token(str(i)))
            for i, each in enumerate(EXAMPLES)
        ]
        poll_until(devices, tree.is_done)
    assert len(lost) == 9
    np.testing.assert_allclose(
        tree.weights(3), numpy_rounds.train(numpy_rounds.Recipe(), CLIENTS)[-1][0], atol=1e-5
    )


def test_it_backs_off_from_uploads_that_keep_failing(tmp_path, monkeypatch):
    request, failed = connection._request, []

    def without_results(sent):
        if not sent.full_url.endswith("/result"):
            return request(sent)
        failed.append(sent)
        return connection._Reply(502, b"<html>Bad gateway</html>")

    monkeypatch.setattr(connection, "_request", without_results)
    with Tree(bundle(more=TRAINING), tmp_path) as tree:
        device = EdgeDevice(tree.urls[0], "test", EXAMPLES[0], limits=ANY_TASK, token=token("a"))
        poll_until([device], lambda: failed)
        assert [device.poll() for _ in range(6)][-1] >= 30


def test_a_token_that_cannot_be_fetched_is_waited_for_and_a_wrong_phase_is_not():
    def offline():
        raise ConnectionError

    assert 1 <= EdgeDevice("http://127.0.0.1:1", "test", EXAMPLES[0], token=offline).poll() <= 2
    for phases in (["train"], [], "train"):
        with pytest.raises(DeviceError, match="'training', 'evaluation' or both"):
            task_builder.join_task("http://127.0.0.1:1", "test", EXAMPLES[0], token=offline, phases=phases)


def test_what_waiting_cannot_mend_is_an_error(tmp_path):
    with Tree(bundle(more=TRAINING), tmp_path) as tree:
        url, expired = tree.urls[0], token("a", exp=int(time.time()) - 60)
        with pytest.raises(DeviceError, match="has expired"):
            task_builder.join_task(url, "test", EXAMPLES[0], token=expired)
        tokens = iter([expired, *[token("a")] * 3])
        renewing = EdgeDevice(url, "test", EXAMPLES[0], limits=ANY_TASK, token=lambda: next(tokens))
        assert renewing.poll() and renewing.poll() and list(tokens) == []
    with pytest.raises(DeviceError, match="must start with https"):
        EdgeDevice("http://tasks.example.com", "test", EXAMPLES[0], token="secret")
