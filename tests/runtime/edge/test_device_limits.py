"""What a server that asks for too much gets from the Python client, and what the client makes of a bad connection."""

import base64
import concurrent.futures
import hashlib
import json
import threading

import dp_accounting
import numpy as np
import pytest

import task_builder
from task_builder import DeviceError, DeviceLimits
from task_builder.runtime.device import connection, joining
from task_builder.runtime.device.joining import EdgeDevice
from task_builder.runtime.device.limits import total_epsilon
from tests import builds
from tests.runtime.edge.tree import bundle, token

pytestmark = pytest.mark.slow
_, (X, Y), _ = builds.make_clients()
EXAMPLES = {"x": X, "y": Y}
NOISED = "noise_multiplier: 0 metrics_share: 0.1 max_participations: 3"
LIMITS = """policies {
    min_separation_policy { minimum_separation: 3 } model_release_policy { dp_target_epsilon: 5 } }
    federated_learning { evaluation { checkpoint_selector: "every_10_round" } }"""


class Server:
    """Invites whoever polls to the round that the test has set."""

    def __init__(self, task):
        folder = task.path / "edge/app/task/litert"
        self.blobs, self.uploads, self.polls, self.phase, self.round = {}, [], [], "training", 1
        self.files = {
            phase: {
                "manifest": self.blob((folder / phase / "program.json").read_bytes()),
                "program": self.blob((folder / phase / "program.tflite").read_bytes()),
            }
            for phase in ("training", "evaluation")
        }
        self.terms = json.loads((folder / "terms.json").read_bytes())
        self.broadcasts = {
            phase: np.fromfile(task.path / "litert" / phase / "first_broadcast.bin", "<f4")
            for phase in self.files
        }

    def blob(self, data):
        self.blobs[address := f"blobs/{hashlib.sha256(data).hexdigest()}"] = data
        return address

    def __call__(self, request):
        route = request.full_url.split("/", 3)[3]
        if route in self.blobs:
            return connection._Reply(200, self.blobs[route])
        fields, answer = json.loads(request.data), {}
        if route == "job":
            terms = {"terms": self.blob(json.dumps(self.terms).encode())} if self.terms else {}
            answer = {"job_id": "j", "job_data": {phase: each | terms for phase, each in self.files.items()}}
        elif route == "task":
            self.polls.append(fields["phases"])
            data = {"round": self.round, "broadcast": self.blob(self.broadcasts[self.phase].tobytes())}
            answer = {"task_id": "t", "task_name": self.phase, "task_data": data, "cookie": {}}
        else:
            self.uploads.append((self.phase, self.round, base64.b64decode(fields["result"]["upload"])))
        return connection._Reply(200, json.dumps({"status": "OK", **answer}).encode())


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(connection, "_request", server := Server(bundle(20, LIMITS, privacy=NOISED)))
    return server


def device(examples=EXAMPLES, **options):
    """A new one each time, as after a restart of the app."""
    return EdgeDevice("http://localhost", "test", examples, **{"token": token("a")} | options)


def test_invited_to_every_round_it_keeps_the_separation_and_both_caps(server):
    for server.round in range(25):
        for server.phase in ("training", "evaluation"):
            device().poll()
    joined = [(phase[0], number) for phase, number, _ in server.uploads]
    assert sorted(joined) == [("e", 1), ("e", 2), ("t", 1), ("t", 4), ("t", 7)] and server.polls[-1] == []
    (task,) = (spent := task_builder.device_spending(token=token("a"))).tasks
    assert (task.rounds_joined, task.evaluations_joined, task.epsilon) == (3, 2, server.terms["epsilon"])
    assert 4.5 < spent.epsilon < 5  # At a larger δ than the task's.


def test_a_repeated_round_gets_the_same_bytes_or_nothing_from_three_processes_at_once(server):
    def poll(number):
        return device({"x": X + number, "y": Y}).poll()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(poll, range(6)))
    assert len(server.uploads) == 6 and len(set(server.uploads)) == 1
    server.broadcasts["training"][0] += 1
    problems = []
    device(on_problem=lambda *told: problems.append(told)).poll()
    assert len(server.uploads) == 6 and "declines round 1" in problems[0][1]


@pytest.mark.parametrize("change", ["task_id", "rounds"])
def test_a_renamed_task_counts_towards_the_total(server, change):
    with pytest.raises(DeviceError, match="over its total of 10"):
        for number in range(10):
            server.terms[change] = str(number) if change == "task_id" else 20 + number
            device().poll()
    accountant = dp_accounting.pld.PLDAccountant()
    accountant.compose(dp_accounting.GaussianDpEvent(1 / server.terms["mu"]), len(server.uploads))
    assert task_builder.device_spending(token=token("a")).epsilon == pytest.approx(
        accountant.get_epsilon(1e-6), rel=1e-3
    )
    accountant.compose(dp_accounting.GaussianDpEvent(1 / server.terms["mu"]))
    assert len(server.uploads) == 3 and accountant.get_epsilon(1e-6) > 10


def test_an_upload_is_forgotten_once_another_task_has_its_place(server, tmp_path):
    device(state_dir=tmp_path).poll()
    server.terms["phases"]["training"]["bounds"][0]["norm"] *= 2
    server.round = 99
    sent = base64.b64encode(server.uploads[0][2])
    assert sent in (tmp_path / "privacy.sqlite").read_bytes()
    device(state_dir=tmp_path).poll()
    assert sent not in (tmp_path / "privacy.sqlite").read_bytes()


def test_a_sampled_task_counts_from_the_first_poll_by_its_plain_figures(server):
    server.terms |= {"mu": None, "epsilon": 6.0}
    server.round = 99
    device().poll()
    assert not server.uploads and task_builder.device_spending(token=token("a")).epsilon == 6
    server.terms["task_id"] = "other"
    with pytest.raises(DeviceError, match="ε = 12"):
        device().poll()
    assert total_epsilon([(1, 6e-7, None)] * 2, 1e-6) == np.inf


@pytest.mark.parametrize("gives", [1e6, np.nan])
def test_a_program_that_does_not_clip_is_clipped(server, monkeypatch, gives):
    monkeypatch.setattr(
        joining, "play_columns", lambda manifest, *_: np.full(manifest.upload.size, gives, "f")
    )
    del server.terms["phases"]["training"]["bounds"][0]  # The statistics, which no bound then covers.
    device().poll()
    upload = np.frombuffer(server.uploads[0][2], "<f4").astype(float)
    assert not upload[:2].any() and np.linalg.norm(upload) <= builds.CLIP
    assert np.linalg.norm(upload) == pytest.approx(builds.CLIP * np.isfinite(gives), rel=1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda terms: terms.clear(), "states no privacy guarantee"),
        (lambda terms: terms.update(mu=float("nan")), "is damaged"),
        (lambda terms: terms["phases"]["training"].update(separation=0), "is damaged"),
        (lambda terms: terms["phases"]["training"].update(manifest_sha256="0" * 64), "terms do not name"),
        (lambda terms: terms["phases"].pop("training"), "not in the protocol"),
        (lambda terms: terms.update(format_version=2), "upgrade it"),
    ],
)
def test_a_task_without_sound_terms_is_refused(server, change, words):
    change(server.terms)
    with pytest.raises(DeviceError, match=words):
        device().poll()
    assert not server.polls


def test_a_record_that_cannot_be_kept_means_that_nothing_is_sent(server, tmp_path):
    (tmp_path / "privacy.sqlite").write_text("not a database, though long enough to be taken for one")
    with pytest.raises(DeviceError, match="sends nothing"):
        device(state_dir=tmp_path).poll()
    with pytest.raises(DeviceError, match="must be above 0"):
        DeviceLimits(total_epsilon=float("nan"))


def test_a_bad_row_is_left_out_the_examples_are_read_anew_and_a_listener_may_fail(server, tmp_path):
    held, problems = {"x": X[:0], "y": Y[:0]}, []

    def listener(*told):
        problems.append(told)
        raise RuntimeError

    growing = device(lambda: held, on_problem=listener, on_result=listener, state_dir=tmp_path / "a")
    growing.poll()
    held, server.round = {"x": [[np.nan] * 5, *X, X[0][:2]], "y": [0, *Y, 0]}, 4
    growing.poll()
    device(state_dir=tmp_path / "b").poll()
    (*_, zeros), (*_, cleaned), (*_, whole) = server.uploads
    assert (
        not any(zeros) and cleaned == whole and "leaves out 2 of its examples: example 0" in problems[-2][1]
    )


def test_examples_beyond_max_batches_get_their_turn(monkeypatch, tmp_path):
    few = "policies { dataset_policy { max_training_batches_per_client: 1 } } " + LIMITS
    monkeypatch.setattr(connection, "_request", server := Server(bundle(20, few, privacy=NOISED)))
    for number in range(5):
        device(state_dir=tmp_path / str(number)).poll()
    assert len(set(server.uploads)) > 1


def test_what_stands_in_front_of_the_server(server, monkeypatch):
    monkeypatch.setattr(connection, "_request", lambda _: connection._Reply(503, b"<html>", "200"))
    assert 200 <= device().poll() <= 240
    busy = connection._Reply(503, b"", "7")
    monkeypatch.setattr(connection, "_request", lambda each: server(each) if each.data else busy)
    assert 7 <= device().poll() <= 8.4
    monkeypatch.setattr(connection, "_request", lambda _: connection._Reply(403, b"<html>"))
    refused = device()
    with pytest.raises(DeviceError, match="HTTP 403"):
        for _ in range(5):
            refused.poll()


def test_a_token_function_may_give_a_page_or_hang(server):
    assert device(token=lambda: "<html>502 Bad Gateway</html>").poll() and not server.polls
    with pytest.raises(DeviceError, match="over the limit"):
        device(token=token("a", padding="x" * 20_000)).poll()
    stop, never = threading.Event(), threading.Event()
    task_builder.join_task(
        "http://localhost", "test", {}, token=lambda: stop.set() or never.wait(), stop=stop
    )
    never.set()
