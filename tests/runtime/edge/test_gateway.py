"""What a device can and cannot do at a leaf's gateway."""

import hashlib
import json
import os
import time
import urllib.request

import jwt
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.runtime.edge import gateway
from task_builder.runtime.edge.gateway import GatewaySettings, listening_socket
from task_builder.runtime.edge.programs import Phase
from task_builder.runtime.edge.tokens import Unauthorized, Verifier
from task_builder.runtime.server.errors import JobError
from task_builder.targets.nvflare.job import settings as names
from task_builder.targets.nvflare.job.edge_node import gateway_settings
from tests import builds
from tests.runtime.edge.tree import KEY, ORIGIN, Tree, bundle, fetch, public_pem, token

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
        "Audience": token("a", aud="another app"),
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
                route, bearer, tree.result(tickets["a"], tree.upload(1)), headers={"X-Flare-Device-ID": "a"}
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


def test_files_are_served_by_hash_to_listed_origins(tree):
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
        assert headers["Access-Control-Allow-Origin"] == (ORIGIN if origin == ORIGIN else None)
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
        waits = [tree.post("task", token(str(number)), {})[1]["retry_wait"] for number in range(17)]
        assert waits == pytest.approx([1 + number / 8 for number in range(17)], abs=0.006)
        assert tree.post("task", None, {})[1]["status"] == "RETRY"  # Before any work is done for it.
        assert tree.post("result", token("a"), tree.result(tickets["a"], tree.upload()))[1]["status"] == "OK"


def test_a_key_set_can_be_replaced_while_the_job_runs(tmp_path):
    new, path = rsa.generate_private_key(65537, 2048), tmp_path / "keys.json"
    listed = [
        jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), True) | {"kid": "old"},
        jwt.algorithms.RSAAlgorithm.to_jwk(new.public_key(), True) | {"kid": "new"},
    ]
    claims = {"sub": "a", "aud": "test", "iss": "us", "exp": time.time() + 60}
    signed = jwt.encode(claims, new, "RS256", {"kid": "new"})
    path.write_text(json.dumps(listed))
    with pytest.raises(JobError, match="JSON Web Key Set"):
        Verifier(path, "test", "us")
    path.write_text(json.dumps({"keys": listed[:1]}))
    verifier = Verifier(path, "test", "us")
    with pytest.raises(Unauthorized, match="does not know"):
        verifier.identity(signed)
    path.write_text(json.dumps({"keys": listed}))
    os.utime(path, (1, 1))
    assert verifier.identity(signed) == "a"
    with pytest.raises(Unauthorized, match="issuer"):
        verifier.identity(jwt.encode(claims | {"iss": "them"}, new, "RS256", {"kid": "new"}))


@pytest.mark.parametrize("host", ["", "127.0.0.1", "localhost", "::1"])
def test_a_leaf_needs_a_key_on_loopback_too(host, monkeypatch):
    monkeypatch.delenv(names.EDGE_KEY, raising=False)
    monkeypatch.setenv(names.EDGE_HOST, host)
    with pytest.raises(JobError, match=f"set {names.EDGE_KEY} to your sign-in .* or to none"):
        gateway_settings("test", "job")


def test_a_leaf_that_says_it_has_no_key_listens_on_loopback_or_not_at_all(monkeypatch):
    monkeypatch.setenv(names.EDGE_KEY, "none")
    assert gateway_settings("test", "job").verifier is None
    with listening_socket(GatewaySettings("test", "job", port=0)) as listening:
        assert listening.getsockname()[0] == gateway_settings("test", "job").host == "127.0.0.1"
    with pytest.raises(
        JobError, match="anyone could pose as any device"
    ):  # Refused before anything is bound.
        listening_socket(GatewaySettings("test", "job", host="0.0.0.0"))


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        (names.EDGE_PORT, "70000", "give a port"),
        (names.EDGE_ORIGINS, f"{ORIGIN}, {ORIGIN}/page", "with no path"),
        (names.EDGE_ORIGINS, "*", "with no path"),
        (names.EDGE_KEY, "{folder}/missing.pem", "cannot read"),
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
        gateway_settings("test", "job")
