"""What a keyholder vouches for, and what a dishonest root gets from it."""

import base64
import dataclasses
import hashlib
import http.server
import json
import math
import pathlib
import re
import socket
import ssl
import subprocess
import sys
import threading

import dp_accounting
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

import task_builder
from task_builder import InputError, cli
from task_builder.runtime.device.terms import Bound, PhaseTerms
from task_builder.runtime.edge.unmasking import KeyholderAway
from task_builder.runtime.secure import keys, masks
from task_builder.runtime.server.errors import JobError, Refused
from task_builder.support.certificates import self_signed
from tests.secure import parties
from tests.secure.parties import Keyholder, bundle, sealed, terms_file, terms_of

pytestmark = pytest.mark.slow
LIMITS = "policies { min_separation_policy { minimum_separation: 2 } model_release_policy { dp_target_epsilon: 5 } }"


def noised(mechanism="BLT", rounds=4, **more):
    return bundle(mechanism, rounds, "noise_multiplier: 0", LIMITS, **more)


@pytest.fixture
def keyholder(tmp_path):
    """Its two tasks have the noise off, so that whatever an answer gives away shows."""
    with Keyholder(tmp_path, bundle(), bundle(rounds=4)) as keyholder:
        yield keyholder


def digest_of(data):
    return hashlib.sha256(data).hexdigest()


def upload_of(terms, value=0.01):
    return np.full(terms.phases["training"].size, value)


def is_unmasked(terms, vector, answer, times=1):
    total = terms.phases["training"].from_steps((vector * np.uint32(times) - answer).astype(np.int32))
    return np.allclose(total, times * upload_of(terms), atol=1e-5)


def test_a_round_is_answered_once_and_the_same_seeds_get_the_same_answer(keyholder):
    terms = terms_of(bundle())
    (_, one), (_, other) = (sealed(terms, upload_of(terms)) for _ in range(2))
    answer = keyholder.unmask(terms, 1, [one, other])
    keyholder.close()
    keyholder.start()
    np.testing.assert_array_equal(keyholder.unmask(terms, 1, [other, one]), answer)
    for seeds in ([one], [], [one, other, bytes(80)]):
        with pytest.raises(Refused, match="each round once"):
            keyholder.unmask(terms, 1, seeds)


def test_one_seed_alone_gets_the_full_noise(tmp_path):
    terms = terms_of(task := noised("FIXED_GAUSSIAN"))
    vector, seed = sealed(terms, upload_of(terms))
    own, errors = terms.phases["training"], []
    with Keyholder(tmp_path, task) as keyholder:
        for _ in range(60):
            answer = np.frombuffer(keyholder.ledger.answer(terms.digest, "training", 1, [seed]), "<u4")
            errors.append((own.from_steps((vector - answer).astype(np.int32)) - 0.01)[own.bounds[-1].run])
            (keyholder.ledger.folder / "tasks" / terms.digest / "training.npz").unlink()  # For another draw.
    stated = task.report.privacy.noise_multiplier * own.bounds[-1].norm
    assert np.std(errors) == pytest.approx(stated, rel=0.12)  # 5 standard errors.


def test_a_seed_that_is_sent_twice_or_sealed_anew_counts_once(keyholder):
    terms = terms_of(bundle())
    vector, seed = sealed(terms, upload_of(terms))
    other_form = seed[:31] + bytes([seed[31] ^ 0x80]) + seed[32:]  # X25519 ignores that bit.
    answer = keyholder.unmask(terms, 1, [seed, seed, other_form])
    assert is_unmasked(terms, vector, answer) and not is_unmasked(terms, vector, answer, times=2)


@pytest.mark.parametrize("move", ["round", "phase", "task"])
def test_a_seed_opens_nowhere_else(keyholder, move):
    terms, other = terms_of(bundle()), terms_of(bundle(rounds=4))
    moves = {
        "round": (terms, 2, "training"),
        "phase": (terms, 1, "evaluation"),
        "task": (other, 1, "training"),
    }
    there, number, phase = moves[move]
    _, seed = sealed(terms, upload_of(terms))
    if number == 2:
        keyholder.unmask(terms, 1, [])
    # With the noise off, an answer that holds no stream is all but zero.
    assert np.abs(keyholder.unmask(there, number, [seed], phase).astype(np.int32)).max() < 2**16


def test_rounds_are_answered_in_order_and_not_past_the_last(keyholder):
    terms = terms_of(bundle())
    with pytest.raises(Refused, match="the next is 1"):
        keyholder.unmask(terms, 2, [])
    for number in (1, 2, 3):
        keyholder.unmask(terms, number, [])
    keyholder.unmask(terms, 2, [], "evaluation")
    for number, phase in (
        (4, "training"),
        (1, "training"),
        (-1, "training"),
        (1, "evaluation"),
        (4, "evaluation"),
        (1, "../x"),
    ):
        with pytest.raises(Refused):
            keyholder.unmask(terms, number, [], phase)


def changed(task, change):
    fields = json.loads(terms_file(task).read_bytes())
    change(fields, fields["phases"]["training"], fields["phases"]["training"]["bounds"][-1])
    return json.dumps(fields, indent=2).encode() + b"\n"


def test_changed_terms_are_not_signed_or_answered(keyholder):
    terms = terms_of(bundle())
    digest = digest_of(changed(bundle(), lambda task, phase, run: phase.update(max_participations=9)))
    for name in (digest, "../tasks/" + terms.digest):
        with pytest.raises(KeyholderAway, match="to approve"):
            keyholder.client().ask("signature", {"digest": name}, 64)
        with pytest.raises(KeyholderAway, match="to approve"):
            keyholder.unmask(dataclasses.replace(terms, digest=name), 1, [])
    signature = keyholder.client().ask("signature", {"digest": terms.digest}, 64).hex()
    pinned = keys.signing_keys(parties.PUBLIC.encode())
    assert keys.is_signed(terms.digest, signature, pinned) and not keys.is_signed(digest, signature, pinned)


CHANGES = {
    "less noise": lambda task, phase, run: run.update(stddev=run["stddev"] / 1.01),
    "no noise": lambda task, phase, run: run.update(stddev=None),
    "a larger clip": lambda task, phase, run: run.update(norm=run["norm"] * 1.01),
    "a clip from the server": lambda task, phase, run: run.update(norm=None, norm_offset=0),
    "a shorter separation": lambda task, phase, run: phase.update(separation=1),
    "more evaluations": lambda task, phase, run: task["phases"]["evaluation"].update(max_participations=5),
    "a lower ε": lambda task, phase, run: task.update(epsilon=1),
    "sampling": lambda task, phase, run: task.update(mu=None),
    "steps too fine for the noise": lambda task, phase, run: run.update(stddev=1e12),
    "steps too fine for the clip": lambda task, phase, run: run.update(step=2.0**-80),
    "runs that overlap": lambda task, phase, run: run.update(offset=0),
    "two correlated runs": lambda task, phase, run: phase["bounds"][0].update(is_correlated=True),
    "more rounds in the phase": lambda task, phase, run: phase.update(rounds=9),
    "rising coefficients": lambda task, phase, run: task["secure_aggregation"]["parameters"].update(
        blt_decays=[2] * 4
    ),
    "an adaptive clip": lambda task, phase, run: task["secure_aggregation"].update(mechanism="ADAPTIVE_TREE"),
    "another keyholder": lambda task, phase, run: task["secure_aggregation"].update(keyholder_key="00" * 32),
    "a figure that is no number": lambda task, phase, run: run.update(longest_sum=math.nan),
    "a subnormal clip": lambda task, phase, run: run.update(norm=2e-44, stddev=2e-42, step=2.0**-160),
    "noise that overflows ε": lambda task, phase, run: run.update(stddev=1e-200),
    "a field that another client might read": lambda task, phase, run: run.update(Norm=1000),
    "text for a truth": lambda task, phase, run: run.update(is_correlated="false"),
    "buffers that fill the memory": lambda task, phase, run: task["secure_aggregation"]["parameters"].update(
        blt_decays=[0.5] * 50_000, blt_scales=[1e-9] * 50_000
    ),
    "no masks": lambda task, phase, run: task.update(secure_aggregation=None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_terms_that_promise_more_than_they_give_are_not_approved(keyholder, change):
    keyholder.ledger.review(changed(noised(), lambda *_: None))
    with pytest.raises(InputError, match=r"cannot vouch|another keyholder"):
        keyholder.ledger.approve(changed(noised(), CHANGES[change]))


@pytest.mark.parametrize("mechanism", ["FIXED_GAUSSIAN", "TREE_AGGREGATION", "BLT", "BANDED"])
def test_it_works_out_the_reports_epsilon(keyholder, mechanism):
    task = noised(mechanism)
    review = keyholder.ledger.review(terms_file(task).read_bytes())
    assert (
        review.epsilon
        == pytest.approx(task.report.privacy.epsilon_against_server, rel=1e-6)
        == pytest.approx(5, rel=1e-4)
    )
    if mechanism == "FIXED_GAUSSIAN":
        accountant = dp_accounting.pld.PLDAccountant()
        for phase in review.terms.phases.values():
            for run in phase.bounds:
                accountant.compose(
                    dp_accounting.GaussianDpEvent(run.stddev / run.norm), phase.max_participations
                )
        assert review.epsilon == pytest.approx(accountant.get_epsilon(review.terms.delta), rel=1e-3)


def test_it_answers_only_the_operators_root(keyholder, tmp_path):
    (tmp_path / "stranger.pem").write_bytes(self_signed("root.invalid", 1))
    fields = {"digest": terms_of(bundle()).digest}
    with socket.create_connection(("127.0.0.1", keyholder.port)):  # One that says nothing holds nobody up.
        with pytest.raises(KeyholderAway, match="cannot be reached"):
            keyholder.client(tmp_path / "stranger.pem").ask("signature", fields, 64)
        assert len(keyholder.client().ask("signature", fields, 64)) == 64


@pytest.mark.parametrize(("status", "failure"), [(302, KeyholderAway), (200, JobError)])
def test_the_root_follows_no_redirect_and_takes_no_other_answer(keyholder, status, failure):
    asked = []

    class Dishonest(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(bytes(65))

        do_GET = do_POST

    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(keyholder.ledger.folder / "tls.pem")
    with http.server.HTTPServer(("127.0.0.1", 0), Dishonest) as mock:
        mock.socket, keyholder.port = tls.wrap_socket(mock.socket, server_side=True), mock.server_port
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        with pytest.raises(failure):
            keyholder.client().ask("signature", {"digest": "0" * 64}, 64)
        mock.shutdown()
    assert len(asked) == 1


def test_the_command_shows_approves_and_keeps_a_total(tmp_path, monkeypatch, capfd):
    def run(*words):
        status = cli.run(["keyholder", *map(str, words)])
        return status, "".join(capfd.readouterr())

    monkeypatch.chdir(tmp_path)
    assert run("show")[0] == 2 and run("init", "--total_epsilon=6")[0] == 0
    assert (
        "no key is ever replaced" in run("init")[1] and "does not take --port" in run("show", "--port=1")[1]
    )
    assert not [p for p in pathlib.Path("keyholder").glob("*.pem") if p.stat().st_mode & 0o077]
    assert "another keyholder's key" in run("show", noised().path)[1]
    own = 'secure_aggregation { keyholder_key: "%s" }' % (tmp_path / "keyholder/keyholder.pub")
    first, second = noised(secure=own).path, noised(rounds=5, secure=own).path
    assert re.search(r"Each device: ε = (5|4\.999)", run("show", first)[1])
    monkeypatch.setattr(sys.stdin, "isatty", lambda: False)
    assert (
        "nothing was approved" in run("approve", first)[1]
        and not task_builder.Keyholder("keyholder").show().tasks
    )
    assert "The task is approved" in run("approve", first, "--yes")[1] and run("approve", first)[0] == 0
    assert "over its total of 6" in run("approve", second, "--yes")[1]
    (task,) = json.loads(run("show", "--format=json")[1])["tasks"]
    assert task["rounds_answered"] == {"training": 0, "evaluation": 0}
    assert "cannot read the operator's certificate" in run("serve")[1]
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "nvflare", "aiohttp"]))
from task_builder import cli
sys.exit(cli.run(["keyholder", "show", {str(first)!r}]))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@settings(derandomize=True, deadline=None)
@given(
    values=st.lists(st.floats(width=32), min_size=1, max_size=9),
    norm=st.floats(1e-6, 1e6),
    finer=st.integers(-3, 29),
)
def test_whatever_a_program_gives_its_steps_are_within_the_clip(values, norm, finer):
    step = 2.0 ** (np.frexp(norm)[1] - finer)
    phase = PhaseTerms("", 1, 1, (Bound(0, len(values), norm, step=step),))
    steps = phase.in_steps(phase.bounded(np.array(values, np.float32), np.zeros(0)))
    assert np.linalg.norm(phase.from_steps(steps)) <= norm


def test_the_protocols_test_vectors():
    page = (pathlib.Path(__file__).parents[2] / "docs/secure-aggregation.md").read_text()
    given_ = json.loads(re.search(r"(?s)## Test vectors.*?```json\n(.*?)```", page)[1])
    digest, seed = digest_of(given_["terms"].encode()), bytes.fromhex(given_["seed"])
    signing = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(given_["ed25519_private"]))
    assert (digest, signing.sign(keys.signed_message(digest)).hex()) == (
        given_["digest"],
        given_["signature"],
    )
    sealing = X25519PrivateKey.from_private_bytes(bytes.fromhex(given_["x25519_private"]))
    assert masks.opened(
        [base64.b64decode(given_["sealed"])], sealing, masks.seed_info(digest, "training", 7)
    ) == {seed}
    phase = PhaseTerms("", 1, 1, (Bound(0, 5, given_["norm"], step=given_["step"]),))
    steps = phase.in_steps(phase.bounded(np.array(given_["program_gives"], np.float32), np.zeros(0)))
    stream = masks.sum_of_streams([seed], 5)
    assert (steps.tolist(), stream.tolist()) == (given_["steps"], given_["stream"])
    assert base64.b64encode((steps.astype("<u4") + stream).tobytes()).decode() == given_["upload"]
