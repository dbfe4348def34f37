"""Outside NVFlare's simulator, a site runs only what its operator has agreed to."""

import dataclasses
import itertools
import json
import shutil

import numpy as np
import pytest

import task_builder
from task_builder.local.rehearse import run as rehearsal
from task_builder.local.rehearse.simulated_clients import Site, as_sites
from task_builder.runtime.round.graphs import load_round
from task_builder.runtime.round.runner import Runner
from task_builder.runtime.server.errors import BadReply
from task_builder.runtime.server.replies import Request
from task_builder.runtime.server.sites import _extras
from tests import builds
from tests.records import tasks
from tests.targets.nvflare.jobs import RETURNS, SITES, Job, training_script

BUDGET, FOLDER, CONSENT = (f"TASK_BUILDER_SITE_{name}" for name in ("BUDGET", "DIR", "TRUSTS_SERVER"))
IN_WORKSPACE = "task_builder_ledgers/site-1/site_ledger.json"


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """ε = 2 and δ = 1e-5, over three rounds."""
    return tasks.build(tmp_path_factory.mktemp("private"))


@pytest.fixture
def serves(monkeypatch):
    rounds = itertools.count()

    def ask(job, settings, *, simulated=False):
        for name in (BUDGET, FOLDER, CONSENT):
            monkeypatch.setenv(name, str(settings.get(name, "")))
        job.simulated = simulated
        job._executors.clear()
        return not isinstance(
            job.ask(Request("training", next(rounds), 3, job.initial, job_extras(job)), ["site-1"])["site-1"],
            BadReply,
        )

    return ask


def job_extras(job):
    with (
        Runner(load_round(job.assets / "training")) as runner,
        np.load(job.assets / "weights.npz") as weights,
    ):
        return _extras(runner, runner.broadcast(runner.initialize(dict(weights))))


def test_a_record_level_task_needs_a_budget_and_a_folder(private, serves, tmp_path, caplog):
    job, both = Job(private, tmp_path / "job"), {BUDGET: "2 1e-5", FOLDER: tmp_path / "ledger"}
    for given, asked_for in (({}, both), ({CONSENT: "true"}, both), ({BUDGET: "2 1e-5"}, [FOLDER])):
        caplog.clear()
        assert not serves(job, given)
        assert all(name in caplog.text for name in asked_for)
    assert not serves(job, {FOLDER: both[FOLDER]})
    assert not serves(job, both | {BUDGET: "1.9 1e-5"}) and "over its" in caplog.text
    assert not list(tmp_path.rglob("site_ledger.json"))
    assert serves(job, both)


@pytest.mark.parametrize("script", [None, training_script(RETURNS["weights"])], ids=["compiled", "script"])
def test_any_other_task_needs_the_sites_consent(bundles, serves, tmp_path, caplog, script):
    job = Job(bundles("fed_avg"), tmp_path, {"site-1": script})
    assert not serves(job, {}) and f"must set {CONSENT}=true" in caplog.text
    assert not serves(job, {CONSENT: "false"})
    assert not serves(job, {CONSENT: "maybe"}) and "give true or false" in caplog.text
    assert not serves(job, {CONSENT: "true", BUDGET: "2 1e-5"}) and "would limit nothing" in caplog.text
    assert serves(job, {CONSENT: "True"})
    assert serves(job, {}, simulated=True)


def test_the_simulators_job_id_does_not_make_a_site_simulated(private, serves, tmp_path, monkeypatch):
    monkeypatch.setattr("nvflare.apis.fl_context.FLContext.get_job_id", lambda _: "simulate_job")
    assert not serves(Job(private, tmp_path), {})


def test_what_a_ledger_in_the_workspace_counted_moves_to_the_named_folder(private, serves, tmp_path, caplog):
    job, named = Job(private, tmp_path / "job"), {BUDGET: "2 1e-5", FOLDER: tmp_path / "ledger"}
    assert serves(job, {}, simulated=True) and serves(job, {}, simulated=True)
    assert [serves(job, named) for _ in range(2)] == [True, False]
    assert "all 3 training rounds" in caplog.text

    shutil.rmtree((job.folder / IN_WORKSPACE).parent)
    dataclasses.replace(job.rules, records=dataclasses.replace(job.rules.records, key="other")).save(
        job.assets
    )
    assert not serves(job, named) and "would bring the site's total" in caplog.text


def test_two_ledgers_with_one_task_are_left_to_the_operator(private, serves, tmp_path, caplog):
    job = Job(private, tmp_path / "job")
    old, named = job.folder / IN_WORKSPACE, {BUDGET: "3 1e-4", FOLDER: tmp_path / "ledger"}
    assert serves(job, {}, simulated=True)
    assert serves(job, named | {FOLDER: old.parent})  # The same ledger, now named.
    shutil.copytree(old.parent, named[FOLDER])
    assert not serves(job, named) and "both count the task 'records'" in caplog.text
    old.unlink()
    assert serves(job, named)
    (task,) = json.loads((named[FOLDER] / old.name).read_text())["tasks"].values()
    assert task["charged"] == {"training": 3}


def test_a_rehearsal_gives_its_sites_what_they_need(private, bundles, serves, tmp_path):
    noiseless = tasks.build(tmp_path, tasks.NOISE_OFF)
    for number, bundle in enumerate((private, noiseless, bundles("fed_avg"))):
        job = Job(bundle, tmp_path / str(number))
        assert serves(job, as_sites([Site("site-1", {})], job.rules, job.folder).clients["site-1"])


def name_the_columns_otherwise(job):
    for name in (*SITES, "all"):
        path = job.folder / "data" / f"{name}.csv"
        path.write_text(path.read_text().replace("x0,x1,x2,x3,x4", "a,b,c,d,e"))
    return job.folder / "data/all.csv"


LINE = 'data { input_columns: ["a", "b", "c", "d", "e"] }'


def test_a_site_refuses_inputs_without_names_and_guesses_no_encoding(private, serves, tmp_path):
    job = Job(private, tmp_path)
    path = tmp_path / "data/site-1.csv"
    table = path.read_text()
    path.write_text(table, "utf-16")
    assert not serves(job, {}, simulated=True)
    path.write_text(table)
    name_the_columns_otherwise(job)
    assert not serves(job, {}, simulated=True)
    log = (tmp_path / "task_builder_errors.txt").read_text()
    assert LINE in log and "TASK_BUILDER_SITE_ENCODING" in log
    assert not (tmp_path / IN_WORKSPACE).exists()


def test_an_author_hears_of_unnamed_inputs_before_any_site_does(bundles, tmp_path, monkeypatch):
    monkeypatch.setattr(rehearsal, "local_cluster", lambda *_: pytest.fail("NVFlare would have been started"))
    bundle = bundles("fed_avg")
    data = name_the_columns_otherwise(Job(bundle, tmp_path))

    def warnings(bundle, name):
        options = task_builder.SimulationOptions(rounds=1, run_dir=tmp_path / name)
        return [each.message for each in task_builder.simulate(bundle, data, options).warnings]

    assert sum(LINE in each for each in warnings(bundle, "sites")) == 1
    assert not warnings(builds.build(tmp_path / "tff", builds.make_spec(), targets=["tff"]), "devices")
    with pytest.raises(task_builder.InputError) as refusal:
        task_builder.rehearse(bundle, data, task_builder.RehearsalOptions(run_dir=tmp_path / "rehearsal"))
    assert LINE in str(refusal.value) and not (tmp_path / "rehearsal").exists()
