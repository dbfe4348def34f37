"""What users stored with the second release opens, resumes and exports, with the values that it computed."""

import contextlib
import json
import math
import pathlib
import statistics

import numpy as np
import pytest
import tensorflow as tf

import task_builder
from task_builder import InputError, SimulationOptions, TuneOptions, UploadOptions, cli
from task_builder.bundle.contents import read_round
from task_builder.models.privacy_record import read_record
from task_builder.report.statement.restating import current_report
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.ledger import open_ledger
from task_builder.runtime.server.rules import Rules
from task_builder.runtime.site.ledger import Budget, SiteLedger
from task_builder.targets.journal import journal_folder
from task_builder.targets.odp.upload import journal
from task_builder.targets.odp.upload.artifacts import read_artifacts
from tests.local import runs
from tests.support.emulator import emulator, storage
from tests.targets.nvflare.jobs import Job, difference
from tests.targets.odp.upload.stand_in import TaskManagement

pytestmark = pytest.mark.slow
__all__ = ["emulator", "storage"]
BUNDLES = ("smallest", "blt_odp", "exact", "assumed", "eval_only", "records")


def assert_close(found, expected):
    """Another processor's kernels may round differently."""
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-5)


def weights_in(model):
    return np.concatenate([np.ravel(each) for each in tf.keras.models.load_model(model).get_weights()])


def records_of(name):
    return list(task_builder.load_bundle(f"bundles/{name}").report.privacy.tasks)


@pytest.mark.parametrize("name", ["blt_odp", "records"])
def test_a_bundle_gets_the_ports_that_the_canaries_need(second_release, name):
    assert "released" not in json.loads(
        pathlib.Path(f"bundles/{name}/rounds/training/round.json").read_bytes()
    )
    assert task_builder.audit(f"bundles/{name}", seed=1).passed


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_is_inspected_and_simulates_as_it_did(computed, name, capfd):
    assert task_builder.load_bundle(f"bundles/{name}").manifest.format_version == 2
    assert cli.run(["inspect", f"bundles/{name}"]) == 0
    assert "The bundle is intact" in capfd.readouterr().out
    options = SimulationOptions(seed=7, cohort=3, run_dir="new")
    run = task_builder.simulate(f"bundles/{name}", "clients.npz", options)
    assert_close(runs.weights(run.checkpoint), computed[name]["weights"])
    for metric, curve in computed[name]["losses"].items():
        assert_close(run.metrics[metric], curve)


def holding_mu(name):
    """From the stored report's figures, with neither the sampling nor the separation that ODP does not keep."""
    stored = json.loads(pathlib.Path(f"bundles/{name}/report.json").read_bytes())["privacy"]
    noise = stored["noise_multiplier"]
    if name != "blt_odp":  # Six rounds, or three of two steps that each take every record.
        return math.sqrt(6) / noise
    mechanism, metrics = stored["mechanism"], stored["metrics"]
    column = [1, *(np.dot(mechanism["blt_scales"], np.power(mechanism["blt_decays"], t)) for t in range(5))]
    return math.hypot(
        np.linalg.norm(np.cumsum(column)) / noise,  # For a device that joins all six rounds.
        math.sqrt(6) / metrics["training_noise_multiplier"],
        math.sqrt(3) / metrics["evaluation_noise_multiplier"],
    )


@pytest.mark.parametrize("name", ["smallest", "blt_odp", "records"])
def test_a_bundle_gets_the_odds_of_the_gaussian_mechanism_that_holds(second_release, name, capfd):
    mu, normal = holding_mu(name), statistics.NormalDist()
    guess, found = normal.cdf(mu / 2), normal.cdf(mu + normal.inv_cdf(0.01))
    odds = current_report(task_builder.load_bundle(f"bundles/{name}")).privacy.odds
    assert (odds.best_guess, odds.most_found, odds.false_alarms) == pytest.approx((guess, found, 0.01))
    assert cli.run(["inspect", f"bundles/{name}"]) == 0
    shown = " ".join(capfd.readouterr().out.split())
    if name == "smallest":
        assert "may be right almost every time" in shown
    else:
        assert f"guess right at most {math.ceil(100 * guess)} times in 100" in shown
        assert f"they find at most {math.ceil(100 * found)} in 100" in shown


@pytest.mark.parametrize("name", ["exact", "assumed"])
def test_a_job_that_replaces_dropouts_gets_no_odds(second_release, name, capfd):
    assert cli.run(["inspect", f"bundles/{name}"]) == 0
    assert "No odds can be given" in " ".join(capfd.readouterr().out.split())


def test_a_half_finished_run_is_inspected_found_resumed_and_exported(second_release, computed, capfd):
    (folder,) = (second_release / "runs").iterdir()
    assert cli.run(["inspect", str(folder)]) == 0
    assert "3 rounds of build_task simulate" in capfd.readouterr().out
    notes, options = [], SimulationOptions(seed=7, cohort=3)
    run = task_builder.simulate("bundles/exact", "clients.npz", options, notify=notes.append)
    assert notes[-1].endswith("after round 3.")
    assert_close(run.metrics["train/loss"], computed["exact"]["losses"]["train/loss"])
    task_builder.export("bundles/exact", run.checkpoint, "model.keras")
    assert_close(weights_in("model.keras"), computed["exact"]["weights"])


@pytest.mark.parametrize(
    ("server", "name", "rounds", "joined"),
    [
        ("nvflare_server", "exact", 3, dict(zip("abcdef", [2, 2, 2, 1, 1, 1], strict=True))),
        ("edge_server", "exact", 2, dict.fromkeys("abcdef", 1)),
        ("nvflare_server", "assumed", 3, {"site-1": 3}),
        ("nvflare_server", "records", 2, {"site-1": 2}),
    ],
)
def test_a_servers_ledger_opens_whole_and_exports(second_release, computed, server, name, rounds, joined):
    bundle = task_builder.load_bundle(f"bundles/{name}")
    rules = Rules.load(bundle.path / server.removesuffix("_server") / "app/task")
    with open_ledger(second_release / server, rules) as ledger:
        assert ledger.rounds_done == rounds
        assert ledger.attendance(list(joined)).joined.tolist() == list(joined.values())
        assert ledger.latest_state(port.name for port in read_round(bundle, "training").state)
    task_builder.export(bundle, ledger.checkpoint(rounds), "model.keras")
    assert weights_in("model.keras").tolist() == computed[f"{server}/{name}"]
    assert read_record(pathlib.Path("model.keras"))[-1].epsilon == records_of(name)[-1].epsilon


def test_todays_server_finishes_a_task_from_its_ledger(second_release):
    sites = dict.fromkeys("abcdef", lambda task: difference(0.01))
    job = Job(task_builder.load_bundle("bundles/exact"), second_release / "job", sites)
    (second_release / "nvflare_server").rename(job.folder / "server")
    assert len(job.run().checkpoints()) == 6
    assert job.asked == [list("def"), list("abc"), list("def")]


def test_a_sites_ledger_allows_only_the_round_that_is_left(second_release):
    rules = Rules.load(second_release / "bundles/records/nvflare/app/task")
    ledger = SiteLedger(second_release / "sites/site-1", Budget(2, 1e-5))
    ledger.answer(rules.name, rules.records, "training", "third", dict)
    with pytest.raises(JobError, match="all 3 training rounds"):
        ledger.answer(rules.name, rules.records, "training", "fourth", dict)


def test_status_reads_a_jobs_progress_and_fetches_its_model(second_release, computed, session):
    session.listed = json.loads((second_release / "jobs.json").read_text())
    found = task_builder.status("bundles/exact", "kit", target="nvflare", output="model.keras")
    assert (found.job_id, found.state, found.rounds_done) == ("job-1", "stopped", 3)
    assert {"epsilon": found.epsilon, "delta": found.delta} == pytest.approx(computed["status"])
    assert weights_in("model.keras").tolist() == computed["nvflare_server/exact"]
    assert read_record(pathlib.Path("model.keras"))[-1].epsilon == records_of("exact")[-1].epsilon


def test_upload_knows_a_job_that_it_submitted(second_release, session, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(second_release / "uploads/nvflare"))
    options = UploadOptions(nvflare="kit", target="nvflare", allow_no_guarantee=True)
    with pytest.raises(InputError, match="as job job-1, which is gone"):
        task_builder.upload("bundles/exact", options)
    session.listed = json.loads((second_release / "jobs.json").read_text())
    task_builder.upload("bundles/exact", options)
    assert [job["task_builder"]["identity"] for job in session.listed[1:]] == [
        session.listed[0]["task_builder"]["identity"]
    ]


def test_an_upload_to_odp_goes_on_and_creates_no_task(second_release, storage, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(second_release / "uploads/odp"))
    (folder,) = (second_release / "uploads/odp").glob("*/*/*")
    checkpoint = (folder / "checkpoint.ckp").read_bytes()
    with contextlib.closing(TaskManagement(storage)) as server:
        server.tasks = {task.task_id: task for task in journal.read_entry(folder).tasks.values()}
        # The folder is named for the server's address, and the port is another one now.
        shipment = read_artifacts(task_builder.load_bundle("bundles/blt_odp"))
        folder.rename(journal_folder(shipment.fingerprint, server.url))
        options = UploadOptions(
            task_management_server=server.url, allow_no_guarantee=True, allow_over_budget=True
        )
        done = task_builder.upload("bundles/blt_odp", options)
        assert sorted(done.task_ids.values()) == sorted(server.tasks) and len(server.tasks) == 2
        assert server.artifacts(server.tasks[done.task_ids["training"]])[0] == checkpoint


def test_a_checkpoint_from_odp_exports(computed):
    task_builder.export("bundles/blt_odp", "from_odp.ckp", "model.keras")
    assert weights_in("model.keras").tolist() == computed["from_odp"]


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_an_exported_model_keeps_its_weights_and_its_record_counts(second_release, computed, suffix):
    assert weights_in(f"exported{suffix}").tolist() == computed["nvflare_server/exact"]
    assert read_record(second_release / f"exported{suffix}") == records_of("exact")
    spec = (second_release / "specs/exact.textproto").read_text()
    spec = spec.replace("dp_target_epsilon: 8", "dp_target_epsilon: 1 dp_total_epsilon: 20")
    (second_release / "next.textproto").write_text(
        spec.replace("model {", f'model {{ path: "exported{suffix}"')
    )
    privacy = task_builder.check("next.textproto").privacy
    assert privacy.tasks[0].id == records_of("exact")[0].id and 8 < privacy.total_epsilon < 9


@pytest.mark.parametrize("version", [1, 2])
def test_a_device_program_gives_the_upload_that_it_did(second_release, computed, version):
    folder, case = second_release / f"programs/{version}", computed[f"programs/{version}"]
    assert json.loads((folder / "program.json").read_text())["format_version"] == version
    broadcast = np.fromfile(folder / "first_broadcast.bin", "<f4")
    assert_close(task_builder.DeviceClient(folder).run(broadcast, case["examples"]), case["upload"])


def assert_study_goes_on(name, computed):
    tried, options = [], TuneOptions(trials=3, eval_data="clients.npz", run_dir=f"studies/{name}")
    tuning = task_builder.tune(
        f"specs/{name}.textproto",
        "clients.npz",
        options,
        on_trial=lambda trial, _: tried.append(trial.number),
    )
    assert tried == [2]
    for trial, expected in zip(tuning.trials, computed[name], strict=True):
        assert trial.settings == pytest.approx(expected["settings"])
        np.testing.assert_allclose(trial.curves["loss"], expected["loss"], rtol=1e-3)


def test_a_half_finished_study_is_inspected_and_goes_on(computed, capfd):
    assert cli.run(["inspect", "studies/exact_study"]) == 0
    assert "of build_task tune" in capfd.readouterr().out
    assert_study_goes_on("noised_study", computed)


def test_a_study_with_exact_metrics_goes_on_once_its_spec_states_them(second_release, computed):
    with pytest.raises(InputError, match="another noise"):
        assert_study_goes_on("exact_study", computed)
    spec = second_release / "specs/exact_study.textproto"
    spec.write_text(spec.read_text().replace("type: BLT", "type: BLT exact_metrics: true"))
    assert_study_goes_on("exact_study", computed)
