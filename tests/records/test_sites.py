"""A job with record-level privacy: what sites send, and what their ledgers refuse."""

import dataclasses
import itertools
import logging
import shutil

import dp_accounting
import numpy as np
import pytest
from nvflare.apis.dxo import from_shareable

import task_builder
from task_builder.api.spending import spent_after
from task_builder.local.runs.options import SimulationOptions
from task_builder.runtime.server.errors import BadReply, JobError
from task_builder.runtime.server.replies import Request
from task_builder.runtime.site.ledger import BUDGET_SETTING, LEDGER, Budget
from task_builder.targets.nvflare.job import settings
from task_builder.targets.nvflare.job.executor import LEDGERS, PRIVATE_LOG
from tests.records import tasks
from tests.targets.nvflare.jobs import RETURNS, Job, flat, read_weights, training_script

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    return tasks.build(tmp_path_factory.mktemp("quiet"), tasks.NOISE_OFF, tasks.METRICS)


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return tasks.build(tmp_path_factory.mktemp("private"))


@pytest.fixture(autouse=True)
def one_ledger_for_each_site(monkeypatch, tmp_path):
    monkeypatch.setenv(settings.SITE_DIR, str(tmp_path / "ledgers/{site}"))
    monkeypatch.delenv(BUDGET_SETTING, raising=False)


ROUNDS = itertools.count()


def answers(job, phase="training", **extras):
    """Whether site-1 serves a round that it has not seen."""
    reply = job.ask(Request(phase, next(ROUNDS), 99, job.initial, extras), ["site-1"])["site-1"]
    return not isinstance(reply, BadReply)


def test_a_job_gives_the_simulations_weights_and_metrics(quiet, tmp_path):
    job = Job(quiet, tmp_path / "job", evaluates=True).run()
    run = task_builder.simulate(
        quiet, job.folder / "data/all.csv", SimulationOptions(run_dir=tmp_path / "run")
    )
    np.testing.assert_allclose(flat(job.weights()), flat(read_weights(run.checkpoint)), atol=1e-6)
    assert np.abs(flat(job.weights()) - flat(job.initial)).max() > 0.05
    metrics = job.records()[-1]["metrics"]
    assert metrics["eval/participants"] == pytest.approx(30, abs=0.01)
    assert metrics["eval/loss"] == pytest.approx(run.metrics["eval/loss"][-1][1], abs=1e-4)
    assert (
        task_builder.check(
            quiet.path / "spec.textproto", task_builder.Options(skip_dp_check=True)
        ).privacy.not_covered
        == quiet.report.privacy.not_covered
    )


def test_a_reply_holds_nothing_but_the_update_and_has_fresh_noise(private, tmp_path):
    job = Job(private, tmp_path)
    assert answers(job) and answers(job)
    first, second = map(from_shareable, job.replies)
    assert first.meta == {"uploads": {"upload/devices": 1}}
    assert not np.allclose(flat(first.data), flat(second.data))


def test_a_server_cannot_choose_the_noise_or_what_a_site_keeps(quiet, tmp_path):
    job = Job(quiet, tmp_path)
    forged = {
        "noise/0": np.full(18, 1e12),
        "record_gradient": np.ones(18),
        "local/trainable/1": np.ones(3, "f"),
    }
    assert answers(job) and answers(job, **forged)
    np.testing.assert_allclose(*(flat(from_shareable(reply).data) for reply in job.replies), atol=1e-6)


def test_a_site_refuses_what_is_past_its_budget_across_restarts(quiet, tmp_path, caplog):
    for phase in ("training", "evaluation"):
        # Each job has new executors and a new workspace, and shares only the ledger.
        served = [
            answers(Job(quiet, tmp_path / f"{phase}{number}", evaluates=True), phase) for number in range(4)
        ]
        assert served == [True, True, True, False]
        assert f"all 3 {phase} rounds" in caplog.text


def test_a_server_that_forgets_its_ledger_gets_nothing_more(private, tmp_path, monkeypatch):
    monkeypatch.delenv(settings.SITE_DIR)
    job = Job(private, tmp_path).run()
    assert (tmp_path / LEDGERS / "site-1" / LEDGER).stat().st_mode & 0o077 == 0
    shutil.rmtree(tmp_path / "server")
    with pytest.raises(JobError, match="round 1 was not applied"):
        job.run()
    assert spent_after(private, "nvflare", 0).epsilon == private.report.privacy.epsilon


def test_another_task_needs_the_operators_budget(private, quiet, tmp_path, monkeypatch, caplog):
    first, second = Job(private, tmp_path / "first"), Job(private, tmp_path / "second")
    dataclasses.replace(
        second.rules, name="renamed", records=dataclasses.replace(second.rules.records, key="other")
    ).save(second.assets)
    assert answers(first) and not answers(second) and "has run another task" in caplog.text
    # The plain sum would be ε = 4 at δ = 2e-5.
    ((noise, chance, steps),) = first.rules.records.cost.sampled
    event = dp_accounting.PoissonSampledDpEvent(chance, dp_accounting.GaussianDpEvent(noise))
    both = dp_accounting.pld.PLDAccountant().compose(event, 2 * steps).get_epsilon(1e-5)
    assert 2.5 < both < 3
    for budget, fits in (
        (f"{both * 0.999} 1e-5", False),
        (f"{both} 1e-6", False),
        (f"{both * 1.001} 1e-5", True),
    ):
        monkeypatch.setenv(BUDGET_SETTING, budget)
        second._executors.clear()  # A site reads its settings when its job starts.
        assert answers(second) == fits
    monkeypatch.setenv(settings.SITE_DIR, str(tmp_path / "new"))
    assert not answers(Job(quiet, tmp_path / "noise off"))


def test_a_script_an_unplanned_evaluation_and_a_damaged_ledger_are_refused(private, tmp_path, caplog):
    assert not answers(Job(private, tmp_path / "script", {"site-1": training_script(RETURNS["weights"])}))
    job = Job(private, tmp_path / "job")
    assert not answers(job, "evaluation") and answers(job)
    (tmp_path / "ledgers/site-1" / LEDGER).write_text("{")
    assert not answers(job)
    for reason in ("own script would neither clip", "has no evaluation", "is damaged"):
        assert reason in caplog.text


def test_a_bad_record_shows_in_no_reply_and_no_shared_log(private, tmp_path, caplog):
    job = Job(private, tmp_path)
    with (tmp_path / "data/site-1.csv").open("a") as file:
        file.write("\n1,2,3,4,5,77")
    with caplog.at_level(logging.INFO):
        assert answers(job)
    (log,) = tmp_path.rglob(PRIVATE_LOG)  # Not in the workspace, which the server's admins can read.
    assert log.parent.parent.name == "ledgers" and "77" in log.read_text()
    assert "warning" not in caplog.text.lower()


@pytest.mark.parametrize("text", ["3", "3,1e-5", "nan 0.1", "inf 0.1", "-1 0.1", "1 1", "1 2 3"])
def test_a_bad_budget_is_refused(text):
    with pytest.raises(JobError, match="give ε and δ"):
        Budget.parse(text)
