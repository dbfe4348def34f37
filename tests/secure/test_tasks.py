"""Whole tasks with secure aggregation: the real root, leaves, gateways, keyholder and Python devices."""

import base64
import dataclasses
import json

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from scipy import optimize
from sklearn import datasets

import task_builder
from task_builder import DeviceError
from task_builder.bundle.reading import read_plan
from task_builder.keyholder import ledger
from task_builder.local.simulate.player import RoundPlayer
from task_builder.runtime.device import connection, joining
from task_builder.runtime.edge import announcements, messages, nodes, root, unmasking
from task_builder.runtime.round.checkpoints import decode_checkpoint
from task_builder.runtime.secure.keys import public_pem
from task_builder.runtime.server import layout
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.ledger import Ledger
from tests import builds, numpy_rounds
from tests.columns import tasks as tables
from tests.local import runs
from tests.runtime.edge import tree as plain
from tests.runtime.edge.tree import Tree, token, until
from tests.secure import parties
from tests.secure.parties import Keyholder, bundle, device, sealed, terms_of

pytestmark = pytest.mark.slow
TRAINING = "mode: TRAINING_ONLY"
CLIENTS = builds.make_clients()
EXAMPLES = [{"x": x, "y": y} for x, y in CLIENTS]
SEPARATED = TRAINING + " policies { min_separation_policy { minimum_separation: 1 } }"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(root, "_KEYHOLDER_SECONDS", 0.02)


def poll_until(devices, condition):
    until(lambda: [each.poll() for each in devices] and condition())


def three_devices(tree, folder):
    return [device(tree, str(number), each, folder) for number, each in enumerate(EXAMPLES)]


def test_with_the_noise_off_training_and_evaluation_are_numpys(tmp_path):
    with (
        Keyholder(tmp_path, bundle()) as keyholder,
        Tree(bundle(), tmp_path, keyholder=keyholder.client) as tree,
    ):
        poll_until(three_devices(tree, tmp_path), tree.is_done)
    history = numpy_rounds.train(numpy_rounds.Recipe(), CLIENTS)
    np.testing.assert_allclose(tree.weights(3), history[-1][0], atol=1e-6, rtol=0)
    losses = [numpy_rounds.evaluate(history[-1][0], [client])["loss"] for client in CLIENTS]
    assert tree.records()[-1]["metrics"]["eval/loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    assert keyholder.ledger.rounds_answered(terms_of(bundle())) == {"training": 3, "evaluation": 3}
    assert not (tree.home / layout.MASKED).exists()


def test_a_leaf_that_hears_of_the_model_before_any_round_shows_the_signature(tmp_path):
    leaf = nodes.Leaf("leaf", bundle().path / "edge/app/task", tmp_path)
    leaf.hear(messages.Notice(model_round=0, model=b"weights", signature="signed"))
    (found,) = announcements.read_announcements(tmp_path)[0].values()
    assert found.model and {each["signature"] for each in found.programs.values()} == {"signed"}


def test_a_task_that_only_evaluates(tmp_path):
    task = bundle(more="mode: EVAL_ONLY policies { model_release_policy { dp_target_epsilon: 1e7 } }")
    with Keyholder(tmp_path, task) as keyholder, Tree(task, tmp_path, keyholder=keyholder.client) as tree:
        poll_until(three_devices(tree, tmp_path), tree.is_done)
    (record,) = tree.records()
    assert record["metrics"]["eval/participants"] == pytest.approx(3, abs=0.01)


def empty_rounds(tree, rounds, terms):
    """Devices send zeros, so each sum that is applied is the noise."""
    for number in range(1, rounds + 1):
        tree.at_round(number)
        for name, ticket in tree.invite(*"abc").items():
            vector, seed = sealed(terms, np.zeros(terms.phases["training"].size), number)
            assert tree.leaves[0].accept(name, ticket, vector.tobytes(), seed).result(60)
    until(lambda: tree.pump() or tree.is_done())
    return np.array([tree.total_applied(number) for number in range(1, rounds + 1)])


@pytest.mark.parametrize("mechanism", ["FIXED_GAUSSIAN", "TREE_AGGREGATION", "BLT", "BANDED"])
def test_the_noise_is_root_two_times_the_plain_tasks_with_its_correlation(mechanism, tmp_path):
    more = TRAINING + " policies { min_separation_policy { minimum_separation: 1 } }"
    settings = {"rounds": 6, "privacy": "noise_multiplier: 0", "more": more}
    if mechanism == "BLT":
        settings["privacy"] += " blt_decays: [0.75, 0.25] blt_scales: [0.25, 0.25]"
    if mechanism == "BANDED":
        settings["privacy"] += " sampling: NONE band_coefficients: [0.75, 0.5, 0.25]"
    model = builds.linear_model(classes=4000)
    task = builds.build(tmp_path / "bundle", parties.spec(mechanism, **settings), model, targets=["edge"])
    with (
        Keyholder(tmp_path, task) as keyholder,
        Tree(task, tmp_path, pumped=False, keyholder=keyholder.client) as tree,
    ):
        noise = empty_rounds(tree, 6, terms_of(task))
    without = parties.check(parties.spec(mechanism, **settings, secure=""), targets=["edge"]).privacy
    assert task.report.privacy.epsilon_against_server == pytest.approx(without.epsilon, rel=1e-9)
    # The strategy matrix comes from its definition, and turns the noise back into independent draws.
    draws = read_plan(task).strategy.matrix(6) @ noise / (without.noise_multiplier * builds.CLIP)
    np.testing.assert_allclose(draws.std(axis=1), 2**0.5, rtol=0.03)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(6), atol=0.04)
    assert noise[0].std() / builds.GOAL == pytest.approx(
        task.report.privacy.noise.first_round_stddev, rel=0.03
    )
    assert not any(
        name.startswith("runtime/")
        for name in decode_checkpoint(tree.home.joinpath("round_000006.ckp").read_bytes())
    )


def recovered(update, images, labels, count):
    """At zero weights, an example adds its image times (one-hot − 0.1) to the update. Gives the likeliest examples."""
    each = images[:, :, None] * (np.eye(10)[labels] - 0.1)[:, None, :]
    shares = optimize.nnls(each.reshape(len(images), -1).T, -update / np.abs(update).max(), maxiter=100_000)[
        0
    ]
    return set(np.argsort(-shares, kind="stable")[:count])


def test_a_plain_upload_gives_away_every_image_and_all_that_the_operator_holds_gives_none(
    tmp_path, monkeypatch
):
    digits, sent, request = datasets.load_digits(), [], connection._request
    images, own = digits.data / 16, np.random.default_rng(0).choice(len(digits.data), 18, replace=False)
    monkeypatch.setattr(connection, "_request", lambda each: sent.append(each.data) or request(each))
    model = builds.linear_model(64, 10)
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    settings = {"rounds": 1, "more": TRAINING, "privacy": "noise_multiplier: 0"}
    settings["process"] = "type: FED_SGD runtime_config { report_goal: 1 }"

    def play(name, secure):
        (folder := tmp_path / name).mkdir()
        task = builds.build(
            folder / "bundle", parties.spec(**settings, secure=secure), model, targets=["edge"]
        )
        with (
            Keyholder(folder, *[task] * bool(secure)) as keyholder,
            Tree(task, folder, keyholder=keyholder.client) as tree,
        ):
            examples = {"x": images[own], "y": digits.target[own]}
            poll_until(
                [device(tree, "a", examples, folder, keyholder_keys=parties.PUBLIC if secure else None)],
                tree.is_done,
            )
            result = next(json.loads(each)["result"] for each in reversed(sent) if each and b"upload" in each)
            terms, start = terms_of(task), tree.layouts["training"].parts[-1].offset
            return terms, result, slice(start, start + 640), keyholder.ledger

    terms, result, update, _ = play("plain", "")
    upload = np.frombuffer(base64.b64decode(result["upload"]), "<f4")
    assert recovered(upload[update].astype(float), images, digits.target, 18) == set(own)

    # The worst case: the device is alone in its round, and the root takes off its own noise.
    terms, result, update, keyholder = play("secure", parties.SECURE)
    vector = np.frombuffer(base64.b64decode(result["upload"]), "<u4")
    answer = np.frombuffer(
        keyholder.answer(terms.digest, "training", 1, [base64.b64decode(result["seed"])]), "<u4"
    )
    for held in (vector, answer, vector - answer):
        found = recovered(held.astype(np.int32)[update].astype(float), images, digits.target, 18)
        assert len(found & set(own)) <= 4  # Chance gives 0.18, and 5 or more once in a million.


STEPS = {
    "before the root stores the round": (unmasking.Unmasker, "store", False),
    "before it asks": (unmasking.Unmasker, "unmasked", False),
    "after the answer": (unmasking.Unmasker, "unmasked", True),
    "after the commit": (Ledger, "commit", True),
    "before the keyholder stores its answer": (ledger.Keyholder, "_store", False),
    "after it has": (ledger.Keyholder, "_store", True),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_death_at_any_step_of_round_two_loses_nothing_and_no_round_has_two_answers(
    step, tmp_path, monkeypatch
):
    task, (owner, name, after) = (
        bundle("BLT", more=SEPARATED, privacy="blt_decays: 0.5 blt_scales: 0.5"),
        STEPS[step],
    )
    real, calls, answers, ask = getattr(owner, name), [], {}, unmasking.KeyholderClient.ask

    def dying(*arguments):
        calls.append(arguments)
        result = real(*arguments) if after or len(calls) != 2 else None
        if len(calls) == 2:
            raise OSError("killed") if owner is ledger.Keyholder else JobError("killed")
        return result

    def noted(client, route, fields, size):
        answers.setdefault(fields.get("round"), set()).add(answer := ask(client, route, fields, size))
        return answer

    monkeypatch.setattr(owner, name, dying)
    monkeypatch.setattr(unmasking.KeyholderClient, "ask", noted)
    with Keyholder(tmp_path, task) as keyholder:
        for _ in range(2):
            with Tree(task, tmp_path, keyholder=keyholder.client) as tree:
                poll_until(three_devices(tree, tmp_path), lambda tree=tree: tree.is_done() or tree.failure)
    assert len(calls) > 2 and all(len(each) == 1 for each in answers.values())
    assert keyholder.ledger.rounds_answered(terms_of(task)) == {"training": 3}
    expected = numpy_rounds.train(numpy_rounds.Recipe(), CLIENTS)[-1][0]
    np.testing.assert_allclose(tree.weights(3), expected, atol=1e-6, rtol=0)


def test_rounds_wait_for_the_keyholder_and_say_why(tmp_path):
    task = bundle()
    with (
        Keyholder(tmp_path) as keyholder,
        Tree(task, tmp_path, pumped=False, keyholder=keyholder.client) as tree,
    ):
        until(
            lambda: (
                tree.root.activity().waits_for
                == f"the keyholder to approve the terms {terms_of(task).digest[:16]}"
            )
        )
        keyholder.ledger.approve(parties.terms_file(task).read_bytes())
        tree.at_round(1)
        keyholder.close()
        for each in three_devices(tree, tmp_path):
            each.poll()
        until(lambda: tree.pump() or "cannot be reached" in tree.root.activity().waits_for)
        assert tree.rounds_done() == 0
        keyholder.start()
        until(tree.rounds_done)


def test_a_dishonest_device_spoils_its_round_and_the_root_says_so(tmp_path, caplog):
    task = bundle()
    with (
        Keyholder(tmp_path, task) as keyholder,
        Tree(task, tmp_path, pumped=False, keyholder=keyholder.client) as tree,
    ):
        tree.at_round(1)
        size, tickets = terms_of(task).phases["training"].size, tree.invite(*"abc")
        unsealed = tree.result(tickets["a"], bytes(4 * size))
        assert "sealed seed has 0 bytes" in tree.post("result", token("a"), unsealed)[1]["message"]
        for name, ticket in tickets.items():
            vector, seed = sealed(terms_of(task), np.full(size, 0.01))
            assert (
                tree.leaves[0]
                .accept(name, ticket, vector.tobytes(), bytes(80) if name == "a" else seed)
                .result(60)
            )
        until(lambda: tree.pump() or tree.rounds_done())
        tree.at_round(1, "evaluation")
    assert not tree.total_applied(1).any() and tree.records()[0]["metrics"][unmasking.SPOILED] == 1
    assert "counts as zero" in caplog.text


@pytest.mark.parametrize("spoiled", [0, 1])
def test_statistics_are_right_and_leave_a_spoiled_round_out(spoiled, tmp_path, monkeypatch):
    privacy = f"max_examples_per_participant: 20 noise_multiplier: 1e-3 {parties.SECURE}"
    more = "policies { model_release_policy { num_max_training_rounds: 2 } }"
    spec = tables.statistics_spec(tables.AGE + tables.SEX, privacy=privacy, more=more)
    task, table = tables.build(tmp_path / "bundle", spec, targets=["edge"]), tables.table()
    honest, faults = joining.masked, iter([bytes(80)] * spoiled)
    monkeypatch.setattr(
        joining, "masked", lambda *given: ((made := honest(*given))[0], next(faults, made[1]))
    )
    with Keyholder(tmp_path, task) as keyholder, Tree(task, tmp_path, keyholder=keyholder.client) as tree:
        devices = [
            joining.EdgeDevice(
                tree.urls[0],
                "survey",
                {name: table[name][number::3] for name in ("age", "sex")},
                token=token(str(number), aud="survey"),
                limits=plain.ANY_TASK,
                keyholder_keys=parties.PUBLIC,
                state_dir=tmp_path / str(number),
            )
            for number in range(3)
        ]
        poll_until(devices, tree.is_done)
    task_builder.export(task, layout.checkpoint(tree.home, 2), tmp_path / "statistics.json")
    found = json.loads((tmp_path / "statistics.json").read_text())
    assert found["rows"]["value"] == pytest.approx(len(table["age"]), abs=0.5)
    assert found["rounds"] == 2 - spoiled and ("spoiled" in str(found.get("caveats"))) == bool(spoiled)


def test_a_server_cannot_have_a_device_read_its_examples_again_and_again(tmp_path, monkeypatch):
    reads, request = [], connection._request
    no_job = connection._Reply(200, b'{"status": "NO_JOB", "retry_wait": 1}')
    monkeypatch.setattr(
        connection, "_request", lambda r: no_job if r.full_url.endswith("/task") else request(r)
    )
    with (
        Keyholder(tmp_path, bundle()) as keyholder,
        Tree(bundle(), tmp_path, keyholder=keyholder.client) as tree,
    ):
        one = device(tree, "a", lambda: reads.append(1) or EXAMPLES[0], tmp_path)
        poll_until([one], lambda: reads)
        for _ in range(5):
            one.poll()
    assert len(reads) == 2  # Once for each phase.


def test_a_keyholder_that_puts_the_sum_at_a_wrap_meets_the_roots_noise_first(tmp_path):
    """With its own noise added later, the root would decode every element as the largest int32, or the smallest."""
    task = bundle(privacy="noise_multiplier: 1", more=TRAINING)
    terms, folder = terms_of(task), type("Ledger", (), {"folder": tmp_path, "rounds_done": 0})
    own = terms.phases["training"]
    bounds = tuple(dataclasses.replace(each, longest_sum=np.inf) for each in own.bounds)
    terms = dataclasses.replace(terms, phases={"training": dataclasses.replace(own, bounds=bounds)})
    wrapping = np.full(own.size, 2**31 + 1, "<u4").tobytes()
    unmasker = unmasking.Unmasker(
        terms, folder, type("Client", (), {"ask": lambda *_: wrapping}), lambda ask: ask()
    )
    empty = unmasking.MaskedRound("training", 1, [], np.zeros(own.size, "<u4"), [])
    signs = [unmasker.unmasked(empty, {}, lambda total: {"all": total}).sums["all"] > 0 for _ in range(100)]
    assert 0.4 < np.mean(signs) < 0.6


def test_a_rebuild_with_other_terms_does_not_go_on(tmp_path):
    first, second = bundle(more=TRAINING), bundle(more=TRAINING, privacy="metrics_cap: 5")
    with Keyholder(tmp_path, first, second) as keyholder:
        with Tree(first, tmp_path, keyholder=keyholder.client) as tree:
            poll_until(three_devices(tree, tmp_path), tree.rounds_done)
        with Tree(second, tmp_path, keyholder=keyholder.client) as tree:
            assert "began with other terms" in str(until(lambda: tree.failure))


def test_a_device_runs_nothing_and_sends_nothing_without_its_keyholders_signature(tmp_path, monkeypatch):
    asked, request = [], connection._request
    monkeypatch.setattr(connection, "_request", lambda each: asked.append(each.full_url) or request(each))
    stranger = public_pem(Ed25519PrivateKey.generate().public_key()).decode()

    def refusal(tree, **options):
        asked.clear()
        with pytest.raises(DeviceError) as failure:
            device(tree, "a", EXAMPLES[0], tmp_path, **options).poll()
        assert len(asked) <= 2  # The job, and its terms.
        return str(failure.value)

    with (
        Keyholder(tmp_path, bundle()) as keyholder,
        Tree(bundle(), tmp_path, keyholder=keyholder.client) as tree,
    ):
        assert "no keyholder that this app knows" in refusal(tree, keyholder_keys=stranger)
        assert "give its keyholder's" in refusal(tree, keyholder_keys=None)
        assert "has no public Ed25519 key" in refusal(tree, keyholder_keys="keyholder.pub")
        assert "needs a state_dir" in refusal(tree, state_dir=None)
        assert device(tree, "a", EXAMPLES[0], tmp_path, keyholder_keys=stranger + parties.PUBLIC).poll()
    for number, task in enumerate((plain.bundle(), bundle(secure=""))):  # With no terms, and with plain ones.
        (folder := tmp_path / str(number)).mkdir()
        with Tree(task, folder) as tree:
            assert "sends nothing unmasked" in refusal(tree)


def test_a_client_that_cannot_mask_refuses_the_program():
    with pytest.raises(task_builder.DeviceError, match="only join_task can mask"):
        task_builder.DeviceClient(bundle(more=TRAINING).path / "litert/training")


def test_simulate_rounds_as_a_device_does(tmp_path):
    x, y = (np.concatenate(part) for part in zip(*CLIENTS, strict=True))
    np.savez(tmp_path / "data.npz", x=x, y=y, client=np.repeat([0, 1, 2], [len(each[1]) for each in CLIENTS]))
    task = bundle(more=TRAINING)
    with RoundPlayer(task, "training") as player:
        upload = {
            port.name: np.full(port.fixed_shape, 0.001, "f") for port in player.runner.round.client.outputs
        }
        rounded = (
            player._rounding(upload)["upload/model_update/0"]
            / terms_of(task).phases["training"].bounds[-1].step
        )
    assert np.all(
        rounded == np.trunc(0.001 * np.float32(1) / terms_of(task).phases["training"].bounds[-1].step)
    )
    run = task_builder.simulate(
        task, tmp_path / "data.npz", task_builder.SimulationOptions(run_dir=tmp_path / "run")
    )
    np.testing.assert_allclose(
        runs.weights(run.checkpoint), numpy_rounds.train(numpy_rounds.Recipe(), CLIENTS)[-1][0], atol=1e-6
    )
