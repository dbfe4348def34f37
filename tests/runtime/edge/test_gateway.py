"""What a device can and cannot do at a leaf's gateway."""

import dataclasses
import hashlib
import json
import logging
import pathlib
import re
import time
import types
import urllib.request

import jwt
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from task_builder.runtime.device.joining import EdgeDevice
from task_builder.runtime.edge import gateway, nodes, tokens
from task_builder.runtime.edge.gateway import GatewaySettings, listening_socket, open_gateway
from task_builder.runtime.edge.programs import Phase
from task_builder.runtime.server.errors import JobError
from task_builder.targets.nvflare.deployment.metrics import collect_gateway
from task_builder.targets.nvflare.job import settings as names
from task_builder.targets.nvflare.job.gateway_settings import gateway_settings
from tests import builds
from tests.runtime.edge.tree import ANY_TASK, KEY, ORIGIN, Tree, bundle, fetch, public_pem, token, until

TRAINING = "mode: TRAINING_ONLY"


@pytest.fixture
def tree(tmp_path):
    with Tree(bundle(more=TRAINING), tmp_path, pumped=False) as tree:
        tree.at_round(1)
        yield tree


def applied_with_two_idle_devices(tree, tickets):
    for device in "bc":
        assert tree.post("result", token(device), tree.result(tickets[device], tree.upload()))[1] == {
            "status": "OK"
        }
    tree.at_round(2)
    return np.linalg.norm(tree.total_applied(1))


def test_only_a_valid_token_gets_in(tree):
    tickets, other_key = tree.invite(*"abc"), ec.generate_private_key(ec.SECP256R1())
    claims = {"sub": "a", "aud": "test", "exp": time.time() + 60}
    bad = {
        "has no token": None,
        "has expired": token("a", exp=int(time.time()) - 60),
        "verification failed": token("a", other_key),
        "audience is not": token("a", aud="another app"),
        '"exp"': token("a", exp=None),
        '"sub"': token(None),
        "printable": token("a\n"),
        "not allowed": jwt.encode(claims, None, "none"),
        "alg value": jwt.encode(claims, "a shared secret that is long enough", "HS256"),
        "segments": "x",
    }
    for words, bearer in bad.items():
        for route in ("job", "task", "result"):
            code, answer = tree.post(
                route,
                bearer,
                tree.result(tickets["a"], tree.upload(1)) | {"job_name": "test"},
                headers={"X-Flare-Device-ID": "a"},
            )
            assert (code, answer["status"]) == (401, "ERROR") and words in answer["message"]
    assert tree.post("task", token("a"), {})[1]["task_id"] == tickets["a"]


def test_nothing_but_the_token_names_the_device(tree):
    tickets = tree.invite(*"abc")
    posing = {
        "device_info": {"device_id": "a"},
        "device_id": "a",
        **tree.result(tickets["a"], tree.upload(1)),
    }
    header = {"X-Flare-Device-ID": "a", "X-Flare-Device-Info": "device_id=a"}
    assert tree.post("task", token("z"), posing, headers=header)[1]["status"] == "RETRY"
    for device in "zb":
        assert tree.post("result", token(device), posing, headers=header)[1]["status"] == "NO_TASK"
    assert tree.post("result", token("a"), tree.result(tickets["a"], tree.upload()))[1]["status"] == "OK"
    assert applied_with_two_idle_devices(tree, tickets) < 1e-6


@pytest.mark.parametrize(("update", "moves"), [(1e9, 1), (3e38, 1), (np.nan, 0), (np.inf, 0)])
def test_a_wild_result_sent_twice_and_replayed_moves_at_most_one_clipped_update(tree, update, moves):
    tickets = tree.invite(*"abc")
    result = tree.result(tickets["a"], tree.upload(update, loss=update, zeroed_updates=update))
    assert [tree.post("result", token("a"), result)[1]["status"] for _ in range(2)] == ["OK", "NO_TASK"]
    assert applied_with_two_idle_devices(tree, tickets) == pytest.approx(moves * builds.CLIPPED, abs=1e-5)
    assert np.isfinite(list(tree.records()[0]["metrics"].values())).all()
    assert tree.invite("a") and tree.post("result", token("a"), result)[1]["status"] == "NO_TASK"


def test_a_malformed_result_is_named_and_counts_for_nothing(tree):
    tickets = tree.invite(*"abc")
    good = tree.result(tickets["a"], tree.upload())
    for body, code, words in [
        (tree.result(tickets["a"], tree.upload(1)[4:]), 400, "has 92 bytes, but this program's has 96"),
        (tree.result(tickets["a"], bytes(9000)), 413, "over the limit"),
        (good | {"result": {"upload": "é!"}}, 400, "base64"),
        (good | {"result": [1]}, 400, "base64"),
        (b"[]", 400, "not a JSON object"),
        (b"[" * 4000, 400, "not a JSON object"),
        (b"\xff", 400, "not a JSON object"),
    ]:
        found, answer = tree.post("result", token("a"), body)
        assert (found, answer["status"]) == (code, "ERROR") and words in answer["message"]
    assert tree.post("task", token("z"), {"padding": "x" * 5000})[0] == 413
    assert tree.post("result", token("a"), good)[1]["status"] == "OK"
    assert applied_with_two_idle_devices(tree, tickets) < 1e-6


@pytest.fixture(scope="module")
def adaptive():
    return Phase.load_all(
        bundle(mechanism="ADAPTIVE_TREE", privacy="metrics_share: 0.1").path / "edge/app/task"
    )["training"]


@settings(derandomize=True, deadline=None)
@given(values=st.lists(st.floats(width=32), min_size=22, max_size=22))
def test_whatever_is_sent_comes_out_within_every_bound(adaptive, values):
    layout, broadcast = adaptive.manifest.broadcast, np.full(adaptive.manifest.broadcast.size, 0.25, "<f4")
    layout.unpack(broadcast)["broadcast/client_work/query_state/clip_norm"][...] = 2
    screened = adaptive.screened(np.array(values, "<f4").tobytes(), broadcast.tobytes()).astype(np.float64)
    parts = adaptive.manifest.upload.unpack(screened)
    assert np.linalg.norm(parts["upload/sum_state/model_update/0"]) <= 0.25
    assert np.linalg.norm(parts["upload/statistics"]) <= 2
    assert parts["upload/quantile_estimator_state"] in (-0.5, 0, 0.5)


def test_files_are_served_by_hash_and_answers_to_listed_origins(tree):
    tree.invite("a")
    job = tree.post("job", token("a"), {"job_name": "test"})[1]
    addresses = [
        *job["job_data"]["training"].values(),
        tree.post("task", token("a"), {})[1]["task_data"]["broadcast"],
    ]
    for address, origin in zip(addresses, (ORIGIN, "https://other.example.com", ORIGIN), strict=True):
        code, headers, data = fetch(
            urllib.request.Request(f"{tree.urls[1]}/{address}", headers={"Origin": origin})
        )
        assert code == 200 and address == f"blobs/{hashlib.sha256(data).hexdigest()}"
        assert "immutable" in headers["Cache-Control"]
        assert headers["Access-Control-Allow-Origin"] == "*" and "Vary" not in headers
        asked = urllib.request.Request(f"{tree.urls[0]}/task", b"{}", {"Origin": origin})
        assert fetch(asked)[1]["Access-Control-Allow-Origin"] == (ORIGIN if origin == ORIGIN else None)
    _, headers, _ = fetch(
        urllib.request.Request(f"{tree.urls[0]}/task", headers={"Origin": ORIGIN}, method="OPTIONS")
    )
    assert "Authorization" in headers["Access-Control-Allow-Headers"]
    assert fetch(f"{tree.urls[0]}/blobs/..%2Frules.json")[0] == 404
    assert tree.post("job", token("a"), {"job_name": "other"})[1]["status"] == "NO_JOB"
    assert tree.post("task", token("a"), {"job_id": "an earlier job"})[1]["status"] == "NO_JOB"


def test_polls_are_spaced_out_and_a_flood_is_shed_while_results_still_count(tmp_path, monkeypatch):
    monkeypatch.setattr(gateway, "time", type("Time", (), {"monotonic": lambda: 100.0}))
    with Tree(bundle(more=TRAINING), tmp_path, pumped=False, polls_a_second=8) as tree:
        tree.at_round(1)
        tickets = tree.invite(*"abc")
        assert {tree.post("task", None, {})[0] for _ in range(40)} == {
            401
        }  # Strangers take no device's turn.
        waits = [tree.post("task", token(str(number)), {})[1]["retry_wait"] for number in range(17)]
        assert waits == pytest.approx([1 + number / 8 for number in range(17)], abs=0.006)
        assert tree.post("task", None, {})[1]["status"] == "RETRY"  # Before any work is done for it.
        assert tree.post("result", token("a"), tree.result(tickets["a"], tree.upload()))[1]["status"] == "OK"


def test_unknown_keys_crowd_out_no_device_while_the_keys_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(gateway, "time", type("Time", (), {"monotonic": lambda: 100.0}))

    def identity(text):
        if text != "known":
            raise tokens.UnknownKey
        return tokens.Identity("a")

    verifier = types.SimpleNamespace(identity=identity, refresh=lambda: None)
    own = GatewaySettings(tmp_path, port=0, verifier=verifier, polls_a_second=2)
    with open_gateway(own, listening := listening_socket(own)) as running, running._one_of("reading keys"):
        url = f"http://127.0.0.1:{listening.getsockname()[1]}/job"
        for text, status in [("unknown", "RETRY")] * 10 + [("known", "NO_JOB")]:
            request = urllib.request.Request(url, b"{}", {"Authorization": f"Bearer {text}"})
            assert json.load(urllib.request.urlopen(request))["status"] == status


def test_a_crowd_that_is_shed_comes_back_at_about_the_gateways_rate(monkeypatch):
    now = 100.0
    monkeypatch.setattr(gateway, "time", type("Time", (), {"monotonic": lambda: now}))
    pacer = gateway.Pacer(200)
    waits = np.array([pacer.when_shed() for _ in range(25_000) if not pacer.admits()])
    assert (waits < 10).mean() < 0.33 and 100 < waits.max() < 125
    assert pacer.next_turn() == gateway.SOON  # No device's turn is put off.
    assert max(pacer.when_shed() for _ in range(200_000) if not pacer.admits()) <= 600
    now += 600
    assert pacer.admits() and pacer.when_shed() <= 10


def send(tree, device, ticket, leaf):
    return tree.post("result", token(device), tree.result(ticket, tree.upload(0.01)), leaf)


def test_each_request_may_go_to_another_leaf(tree):
    for number, device in enumerate("abc"):
        task = tree.post("task", token(device), {}, number % 2)[1]
        assert fetch(f"{tree.urls[1 - number % 2]}/{task['task_data']['broadcast']}")[0] == 200
        assert send(tree, device, task["task_id"], 1 - number % 2)[1]["status"] == "OK"
        assert send(tree, device, task["task_id"], number % 2)[1]["status"] == "NO_TASK"
    tree.at_round(2)
    np.testing.assert_allclose(tree.total_applied(1), 0.03, atol=1e-6)


def test_a_result_is_taken_at_a_leaf_that_has_not_yet_heard_of_its_invitation(tree):
    first, second = tree.leaves
    first.offer("a", ["training"])
    first.hear(tree.root.exchange(first.take_report()))
    assert first.work_for("a") and not second.work_for("a")
    assert send(tree, "a", first.work_for("a").ticket, 1)[1]["status"] == "OK"


def test_a_claim_whose_report_was_lost_is_made_again(tree):
    ticket = tree.invite("a")["a"]
    with tree._pumping:
        outcome = tree.leaves[0].accept("a", ticket, tree.upload())
        assert tree.leaves[0].take_report().claims == {"a": "leaf-0"}
    assert outcome.result(60)


def test_while_a_job_is_away_devices_get_a_time_and_no_result_is_dropped(tree):
    ticket = tree.invite("a")["a"]
    tree.jobs[0].close()
    until(lambda: fetch(f"{tree.urls[0]}/healthz")[0] == 503)
    assert tree.post("job", token("a"), {"job_name": "test"})[1]["job_id"] == tree.job_id
    code, answer = tree.post("task", token("a"), {})
    assert (code, answer["status"]) == (200, "RETRY") and answer["retry_wait"] >= 1
    assert send(tree, "a", ticket, 0) == (503, {"status": "RETRY", "retry_wait": 1})
    assert send(tree, "a", ticket, 1)[1]["status"] == "OK" and fetch(f"{tree.urls[1]}/healthz")[0] == 200
    until(lambda: tree.pump() or tree.root.activity().serving)


def test_a_silent_root_is_not_healthy(tree, monkeypatch):
    monkeypatch.setattr(nodes, "SILENCE_SECONDS", 0)
    until(lambda: fetch(f"{tree.urls[0]}/healthz")[0] == 503)


def test_two_tasks_share_the_gateways_and_a_token_is_for_its_own(tree, tmp_path):
    (tmp_path / "other").mkdir()
    named = bundle(more=f'{TRAINING} population_name: "other"')
    with Tree(named, tmp_path / "other", pumped=False, gateways=tree) as other:
        other.at_round(1)
        assert (
            other.post("job", token("a"), {"job_name": "other"})[0]
            == other.post("task", token("a"), {})[0]
            == 401
        )
        both = token("a", aud=["test", "other"])
        tickets = {each: each.post("task", both, {})[1]["task_id"] for each in (tree, other)}
        result = other.result(tickets[other], other.upload())
        assert other.post("result", token("a"), result)[1]["status"] == "NO_TASK"
        assert other.post("result", both, result)[1]["status"] == "OK"
        assert tree.post("task", both, {})[1]["task_id"] == tickets[tree]
        assert tree.post("result", both, tree.result(tickets[tree], tree.upload()))[1]["status"] == "OK"


def test_a_finished_task_is_done_after_its_job_and_its_gateway_have_gone(tmp_path):
    with Tree(bundle(1, TRAINING), tmp_path, pumped=False) as tree:
        tree.at_round(1)
        for device, ticket in tree.invite(*"abc").items():
            send(tree, device, ticket, 0)
        until(lambda: tree.pump() or tree.is_done())
    listening = listening_socket(again := dataclasses.replace(tree.gateways[0].settings, port=0))
    tree.urls = [f"http://127.0.0.1:{listening.getsockname()[1]}"]
    with open_gateway(again, listening):
        for route in ("job", "task"):
            assert tree.post(route, token("z"), {"job_name": "test"})[1] == {"status": "DONE"}
        assert fetch(f"{tree.urls[0]}/healthz")[0] == 200
    # A job that finds the task over tells leaves that have not heard.
    with Tree(bundle(1, TRAINING), tmp_path) as late:
        until(late.is_done)


def test_no_log_has_a_token_or_an_address(tree, caplog):
    caplog.set_level(logging.DEBUG)
    long = token("a", padding="x" * 9000)
    assert tree.post("job", long, {"job_name": "test"})[1]["status"] == "OK"
    code, answer = tree.post("job", token("a", padding="x" * 20_000), {})
    assert code == 401 and "over the limit" in answer["message"]
    assert fetch(urllib.request.Request(f"{tree.urls[0]}/job", b"{}", {"Authorization": long * 6}))[0] == 400
    assert "eyJ" not in caplog.text and "127.0.0.1" not in caplog.text


def test_an_unknown_key_is_waited_for_and_then_taken(tree, tmp_path):
    new = ec.generate_private_key(ec.SECP256R1())
    listed = [jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), True) for key in (KEY, new)]
    signed = jwt.encode({"sub": "a", "aud": "test", "exp": time.time() + 60}, new, "ES256", {"kid": "new"})
    (tmp_path / "key.pem").write_text(json.dumps({"keys": [listed[0] | {"kid": "old"}]}))
    until(lambda: tree.post("job", signed, {})[1]["status"] == "RETRY")
    device = EdgeDevice(tree.urls[0], "test", {}, limits=ANY_TASK, token=signed, on_problem=lambda *_: None)
    assert all(device.poll() for _ in range(5))  # The call goes on.
    (tmp_path / "key.pem").write_text(json.dumps({"keys": [listed[1] | {"kid": "new"}]}))
    until(lambda: tree.post("job", signed, {"job_name": "test"})[1]["status"] == "OK")


def metrics_of(gateway):
    collect_gateway(gateway, registry := CollectorRegistry())
    return {(s.name, *s.labels.values()): s.value for family in registry.collect() for s in family.samples}


def test_metrics_count_polls_but_not_beside_a_secret_draw(tree, tmp_path):
    tree.post("task", token("a"), {})
    tree.post("task", "x", {})
    found = metrics_of(tree.gateways[0])
    assert (
        found["task_builder_polls_total", "admitted"]
        == found["task_builder_polls_total", "unauthorized"]
        == 1
    )
    assert (found["task_builder_task_served", "test"], found["task_builder_task_done", "test"]) == (1, 0)
    (tmp_path / "sampled").mkdir()
    sampled = bundle(more=TRAINING, privacy="sampling: POISSON population_size: 12")
    with Tree(sampled, tmp_path / "sampled", pumped=False) as drawn:
        drawn.at_round(1)
        before = metrics_of(drawn.gateways[0])
        for device in map(str, range(30)):
            if ticket := drawn.post("task", token(device), {})[1].get("task_id"):
                send(drawn, device, ticket, 0)
        after = metrics_of(drawn.gateways[0])
        assert all(after[key] == value for key, value in before.items() if not key[0].endswith("_created"))
        assert re.fullmatch(r"the end of round 1, in \d+ s", drawn.root.activity().waits_for)


def settings_of_gateway():
    return gateway_settings(names.Settings.load(pathlib.Path("/no kit")), pathlib.Path())


@pytest.mark.parametrize("host", ["", "127.0.0.1", "localhost", "::1"])
def test_a_leaf_needs_a_key_on_loopback_too(host, monkeypatch):
    monkeypatch.delenv(names.EDGE_KEY, raising=False)
    monkeypatch.setenv(names.EDGE_HOST, host)
    with pytest.raises(JobError, match=f"set {names.EDGE_KEY} to your sign-in .* or to none"):
        settings_of_gateway()


def test_a_leaf_that_says_it_has_no_key_listens_on_loopback_or_not_at_all(monkeypatch):
    monkeypatch.setenv(names.EDGE_KEY, "none")
    assert settings_of_gateway().verifier is None
    with listening_socket(GatewaySettings(pathlib.Path(), port=0)) as listening:
        assert listening.getsockname()[0] == settings_of_gateway().host == "127.0.0.1"
    # Refused before anything is bound.
    with pytest.raises(JobError, match="anyone could pose as any device"):
        listening_socket(GatewaySettings(pathlib.Path(), host="0.0.0.0"))


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        (names.EDGE_PORT, "70000", "give a port"),
        (names.EDGE_ORIGINS, f"{ORIGIN}, {ORIGIN}/page", "with no path"),
        (names.EDGE_ORIGINS, "*", "with no path"),
        (names.EDGE_KEY, "{folder}/missing.pem", "cannot read"),
        (names.EDGE_KEY, "http://keys.invalid/set", "give an https address"),
        (names.EDGE_KEY, "https://keys.invalid/set", "other customers"),
        (names.EDGE_CERTIFICATE, "{folder}/cut.pem", "as a certificate and its key"),
        (names.EDGE_KEY, "{folder}/cut.pem", "cannot read"),
        (names.EDGE_KEY, "{folder}/secret.json", "public RSA, EC or Ed25519 key"),
    ],
)
def test_a_bad_setting_is_named(variable, value, words, tmp_path, monkeypatch):
    (tmp_path / "cut.pem").write_bytes(public_pem()[:60])
    (tmp_path / "secret.json").write_text('{"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}')
    monkeypatch.setenv(names.EDGE_KEY, "none")
    monkeypatch.setenv(variable, value.format(folder=tmp_path))
    with pytest.raises(JobError, match=words):
        settings_of_gateway()
