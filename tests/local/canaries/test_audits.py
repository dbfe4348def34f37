"""`audit` on built bundles, as they are and with a fault put into their graphs."""

import dataclasses
import functools
import json
import math

import pytest
import tensorflow as tf

import task_builder
from task_builder import cli
from task_builder.local.canaries import trials
from task_builder.report.sections import canaries
from tests import builds
from tests.local.canaries import altering
from tests.local.canaries.altering import CLIPPING, NOISING
from tests.records import tasks
from tests.released.conftest import released

pytestmark = pytest.mark.slow
__all__ = ["released"]

FEATURES = 5400  # Enough weights to hold all the canaries at once.
FAULTS = {
    "a quarter of the noise": (altering.scaled_noise(0.25), NOISING, "Size of the noise"),
    "no noise": (altering.scaled_noise(0), NOISING, "Size of the noise"),
    "no clipping": (altering.no_clipping, CLIPPING, "Canaries' signal"),
    "the same noise": (altering.same_noise, NOISING, "New noise in each"),
}
_TASK = """
mode: TRAINING_ONLY
policies {
  min_separation_policy { minimum_separation: 4 }
  model_release_policy { num_max_training_rounds: 12  dp_target_epsilon: 3  dp_delta: 1e-7 }
}
federated_learning { learning_process { server_momentum: 0.9  runtime_config { report_goal: 200 } } }
"""


def build(folder, mechanism, privacy="", features=FEATURES, **options):
    spec = builds.make_spec(mechanism, privacy=f"noise_multiplier: 0 {privacy}", more=_TASK)
    spec.federated_learning.ClearField("evaluation")
    return builds.build(folder, spec, builds.linear_model(features), targets=["tff"], **options)


def embedding_model():
    layers = tf.keras.layers
    ids = layers.Input([4], dtype="int64")
    return tf.keras.Sequential([ids, layers.Embedding(FEATURES, 3), layers.GlobalAveragePooling1D()])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def built(kind):
        folder = tmp_path_factory.mktemp("audited")
        if kind in ("RECORD", "EMBEDDING"):
            more = "differential_privacy { records_per_site: 10 } policies { model_release_policy { dp_delta: 1e-7 } }"
            model = builds.linear_model(FEATURES) if kind == "RECORD" else embedding_model()
            return tasks.build(folder, more, model=model)
        return build(folder / "bundle", kind)

    return built


@pytest.fixture
def run(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        return cli.run(["audit", *map(str, arguments)]), *capfd.readouterr()

    return run


@pytest.fixture
def fewer_canaries(monkeypatch):
    monkeypatch.setattr(trials, "_CANARY_COUNTS", (1500,))


def failed(audit):
    return [check.title for check in audit.failures]


@pytest.mark.parametrize("mechanism", builds.MECHANISMS)
def test_an_honest_bundle_passes_and_its_epsilon_is_estimated(built, mechanism):
    audit = task_builder.audit(built(mechanism), seed=1)
    assert all(check.passed for check in audit.checks)
    assert audit.claimed_epsilon == audit.tested_epsilon == pytest.approx(3, rel=1e-3)
    assert 0.3 < audit.lower_bound < audit.estimated_epsilon
    assert not audit.too_small
    runs_low = any("runs low" in limit for limit in audit.limits)
    assert runs_low == ("TREE" in mechanism)
    assert audit.estimated_epsilon < 3 if runs_low else audit.estimated_epsilon == pytest.approx(3, rel=0.1)


@pytest.mark.usefixtures("fewer_canaries")
def test_with_cyclic_sampling_the_canaries_join_each_of_their_groups_rounds(tmp_path):
    bundle = build(tmp_path / "bundle", "BANDED", "bands: 6  sampling: POISSON  population_size: 20000")
    audit = task_builder.audit(bundle, seed=1)
    assert audit.passed and audit.tested_scope == "without sampling"
    assert audit.estimated_mu == pytest.approx(math.sqrt(2) / bundle.report.privacy.noise_multiplier, rel=0.1)
    assert audit.estimated_epsilon == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize("kind", ["RECORD", "EMBEDDING"])
def test_a_sites_steps_are_held_against_their_epsilon_without_sampling(built, kind):
    bundle = built(kind)
    audit, privacy = task_builder.audit(bundle, seed=1), bundle.report.privacy
    assert all(check.passed for check in audit.checks)
    assert (audit.at_a_site, audit.rounds, audit.tested_scope) == (True, 6, "without sampling")
    assert audit.estimated_mu == pytest.approx(math.sqrt(6) / privacy.noise_multiplier, rel=0.1)
    assert audit.tested_epsilon > audit.claimed_epsilon == privacy.epsilon
    assert audit.estimated_epsilon == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("kind", ["BLT", "RECORD"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.usefixtures("fewer_canaries")
def test_a_fault_puts_the_lower_bound_above_the_claim(built, tmp_path, kind, fault):
    alter, graphs, cause = FAULTS[fault]
    audit = task_builder.audit(altering.altered(built(kind).path, tmp_path / "bad", alter, *graphs), seed=1)
    assert audit.lower_bound > audit.tested_epsilon
    assert failed(audit)[0] == "Lower bound" and any(name.startswith(cause) for name in failed(audit))
    json.dumps(dataclasses.asdict(audit), allow_nan=False)
    bound_alone = dataclasses.replace(audit, checks=audit.checks[:1])
    assert ["Chance" in canaries.verdict(each).summary for each in (audit, bound_alone)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("alter", "graph", "name"),
    [
        (altering.no_clipping, "client", "Canaries' signal"),
        (altering.no_clipping, "protect", "Canaries' signal"),
        (altering.scaled_noise(0.97), "drawing_result", "Size of the noise (ODP and TFF)"),
    ],
)
@pytest.mark.usefixtures("fewer_canaries")
def test_a_fault_in_one_copy_of_a_graph_is_found(built, tmp_path, alter, graph, name):
    bundle = altering.altered(built("BLT").path, tmp_path / "bad", alter, graph)
    assert name in failed(task_builder.audit(bundle, seed=1))


@pytest.mark.usefixtures("fewer_canaries")
def test_the_first_releases_lattice_is_measured(released, run):
    status, out, err = run("bundles/gaussian", "--seed=1", "--format=json")
    checks = {check["name"]: check["passed"] for check in json.loads(out)["checks"]}
    assert (status, checks["No lattice"], checks["Size of the noise"]) == (1, False, True)
    assert "the audit failed: the float32 lattice" in err
    assert "do not rely on this ε" in (released / "gaussian-audit.html").read_text("utf-8")


@pytest.mark.usefixtures("fewer_canaries")
def test_the_command_says_that_passing_proves_nothing_and_leaves_the_bundle_alone(built, run, tmp_path):
    bundle = built("BLT")
    status, out, _ = run(bundle.path, "--seed=1")
    page = (tmp_path / "bundle-audit.html").read_text("utf-8")
    assert status == 0 and "bundle-audit.html" in out
    assert all("Passing proves nothing" in text and "95% lower bound" in text for text in (out, page))
    assert "How well the canaries were found" in page
    assert f"{task_builder.audit(bundle, seed=1).estimated_epsilon:.3g} ±" in out
    assert "canaries" not in (task_builder.load_bundle(bundle).path / "report.html").read_text("utf-8")


def test_a_tiny_model_and_a_claim_beyond_reach_are_called_inconclusive(tmp_path, run, monkeypatch):
    monkeypatch.setattr(trials, "_ALLOWANCE", 1)
    monkeypatch.setattr(trials, "_MOST_SILENT_RUNS", 20)
    build(tmp_path / "tiny", "FIXED_GAUSSIAN", "noise_multiplier: 0.1", features=5)
    status, out, _ = run("tiny", "--seed=1")
    text = " ".join(out.split())
    assert status == 0
    assert "but the model is too small to test in full" in text
    assert "Inconclusive: Lower bound; No lattice." in text
    assert "With 18 parameters" in text and "Claimed ε in the first 2 rounds" in text


def test_what_cannot_be_audited_is_refused(built, released, run):
    bundle = built("BLT").path
    for arguments, message in (
        (["bundles/no_privacy"], "it adds no noise and claims no ε"),
        (["missing"], "there is no such folder"),
        ([bundle, "--seed=-1"], "give a whole number"),
        ([bundle, "--output", bundle / "report.html"], "inside the bundle"),
        ([bundle, "--output", "spec.textproto"], "must end in .html"),
        ([bundle, "--output", "/dev/null/page.html"], "cannot write the page in /dev/null"),
    ):
        status, out, err = run(*arguments)
        assert (status, out) == (2, "") and message in err
