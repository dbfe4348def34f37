"""`status`, from a real ledger through the job's own reporter. Only NVFlare's session is stood in for."""

import json
import types

import numpy as np
import pytest
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContextManager
from nvflare.fuel.hci.client.api import AdminAPI

import task_builder
from task_builder import InputError, TaskBuilderError, cli
from task_builder.api.spending import spent_after
from task_builder.runtime.accounting import gaussian
from task_builder.runtime.files import locked
from task_builder.runtime.round.checkpoints import decode_checkpoint
from task_builder.runtime.server.errors import JobError
from task_builder.targets.nvflare.job import progress, settings
from task_builder.targets.nvflare.job.reporter import ProgressReporter
from tests.released.conftest import second_release
from tests.targets.nvflare.jobs import Job

pytestmark = pytest.mark.slow
__all__ = ["second_release"]


@pytest.fixture
def ended(bundles, session, tmp_path, monkeypatch):
    """Runs a bundle's job, ends it as NVFlare would, and lists it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(settings.SERVER_DIR, str(tmp_path / "job/server"))

    def run(
        name, status="FINISHED:COMPLETED", failure=None, before_end=lambda job: None, until=None, **rules
    ):
        job = Job(bundles(name), tmp_path / "job", evaluates=True, **rules).run(until)
        before_end(job)
        session.workspace.mkdir()
        workspace = types.SimpleNamespace(
            get_app_dir=lambda _: job.assets.parent,
            get_run_dir=lambda _: session.workspace,
            get_root_dir=lambda: tmp_path,
        )
        context = FLContextManager(identity_name="server", job_id="job-1").new_context()
        context.get_workspace = lambda: workspace
        reporter = ProgressReporter()
        if failure:
            context.set_prop(FLContextKey.EVENT_DATA, failure, sticky=False)
            reporter.handle_event(EventType.FATAL_SYSTEM_ERROR, context)
        reporter.handle_event(EventType.END_RUN, context)
        session.listed.append({"job_id": "job-1", "name": "test", "status": status, "start_time": "then"})
        return job

    return run


def test_noised_metrics_come_with_their_errors_in_text_json_and_the_page(
    ended, bundles, kit, capfd, tmp_path
):
    last = [each for each in ended("private").records() if each["phase"] == "training"][-1]["metrics"]
    loss, spread = last["client_work/train/loss"], last["client_work/train/loss_standard_error"]
    command = ["status", str(bundles("private").path), f"--nvflare={kit}"]
    assert cli.run(command) == 0
    assert f"{loss:.4g} ± {spread:.2g}" in capfd.readouterr().out
    assert cli.run([*command, "--format=json"]) == 0
    shown = json.loads(capfd.readouterr().out)
    assert (shown["state"], shown["rounds_done"], shown["metrics"]["train/loss"][-1]) == (
        "completed",
        3,
        [3, loss],
    )
    assert shown["epsilon"] == pytest.approx(bundles("private").report.privacy.epsilon)
    page = (tmp_path / shown["report"]).read_text()
    assert "Progress on the server" in page and 'class="band"' in page and "simulation" not in page


def test_a_listed_sites_metrics_are_in_a_table_and_in_no_chart(ended, bundles, kit):
    def add_line(job):
        metrics = {"site/north/eval/loss": 0.25, "site/north/eval/loss_standard_error": 0.031}
        with (job.home / "metrics.jsonl").open("a") as file:
            print(json.dumps({"round": 3, "phase": "evaluation", "metrics": metrics}), file=file)

    ended("private", before_end=add_line)
    found = task_builder.status(bundles("private"), kit)
    assert "north Evaluation 3 0.25 ± 0.031" in " ".join(found.summary.split())
    page = found.report.read_text()
    assert page.count("north") == 1 and "0.25 ± 0.031" in page


@pytest.mark.parametrize("name", ["blt", "private"])
def test_the_epsilon_of_each_round_is_the_one_that_the_build_planned(bundles, name):
    spends = [spent_after(bundles(name), "nvflare", rounds) for rounds in range(4)]
    stated = [each.conditional_epsilon if each.conditions else each.epsilon for each in spends]
    planned = [each.epsilon for each in bundles(name).report.privacy.epsilon_by_round]
    assert stated == pytest.approx([0, *planned], rel=1e-9)


def test_a_conditional_verdict_is_shown_with_the_epsilon_that_holds(second_release):
    """That release counted on sampling which its server did not do."""
    bundle = task_builder.load_bundle("bundles/assumed")
    spent, privacy = spent_after(bundle, "nvflare", 2), bundle.report.privacy
    mu = 2**0.5 / privacy.noise_multiplier
    assert spent.epsilon == pytest.approx(gaussian.epsilon(mu, privacy.delta))
    assert spent.conditional_epsilon < spent.epsilon < privacy.unconditional_epsilon


def test_exact_metrics_are_shown_as_a_condition(ended, bundles, kit):
    ended("blt", "FINISHED:ABORTED", rounds=2)
    summary = " ".join(task_builder.status(bundles("blt"), kit).summary.split())
    assert "CONDITIONAL" in summary and "The metrics are exact" in summary


def test_only_weights_and_metrics_leave_the_server(ended, bundles, kit, session):
    def add_lines(job):
        with (job.home / "metrics.jsonl").open("a") as file:
            file.write(
                '{"round": 2, "phase": "evaluation", "error": "site-2 did not answer"}\n{"round": 3, "ph'
            )

    job = ended("blt", before_end=add_lines, until=2)  # Only an unfinished task has more than its weights.
    text = (session.workspace / progress.FILE).read_text()
    left = progress.Progress(**json.loads(text)["progress"])
    state = decode_checkpoint((job.home / "round_000002.ckp").read_bytes())
    weights = {f"server/global_model_weights/{name}" for name in job.initial}
    assert left.arrays().keys() == {*weights, "origin"} < state.keys() and "site-" not in text
    task_builder.status(bundles("blt"), kit, output="model.npz")
    np.testing.assert_equal(dict(np.load("model.npz")), job.weights(2))


def test_a_round_is_read_whole_while_its_checkpoint_awaits_its_name(bundles, tmp_path):
    job = Job(bundles("blt"), tmp_path).run()
    named, pending = job.home / "round_000003.ckp", job.home / ".pending"
    whole = progress.read_progress(tmp_path / "server", job.rules, with_weights=True).arrays()
    named.rename(pending)
    np.testing.assert_equal(
        progress.read_progress(tmp_path / "server", job.rules, with_weights=True).arrays(), whole
    )
    pending.write_bytes(b"the next round")
    with pytest.raises(JobError, match="is missing or has changed"):
        progress.read_progress(tmp_path / "server", job.rules, with_weights=True)
    for name in ("ledger.sqlite", "ledger.json"):
        (job.home / name).unlink()
        with pytest.raises(JobError, match="is missing"):  # Rather than "no privacy spent".
            progress.read_progress(tmp_path / "server", job.rules, with_weights=False)


def test_a_ledger_that_is_still_in_use_gives_no_last_count(bundles, tmp_path, monkeypatch):
    job = Job(bundles("blt"), tmp_path).run()
    monkeypatch.setattr(progress, "_LOCK_TRIES", 2)
    with locked(job.home / ".lock"), pytest.raises(JobError, match="still in use"):
        progress.wait_until_closed(tmp_path / "server", job.rules)


def test_the_servers_words_stay_text(ended, bundles, kit):
    ended("blt", "FINISHED:<i>", failure="<script>\x1b[2J", rounds=1)
    found = task_builder.status(bundles("blt"), kit)
    assert found.warnings[0].message == "job job-1 says: <script>\\x1b[2J"
    page = found.report.read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<i>" not in page


def test_a_waiting_job_shows_what_the_one_before_it_did(ended, bundles, kit, session):
    ended("blt", "FINISHED:ABORTED", rounds=1)
    session.listed.append({"job_id": "job-2", "name": "test", "status": "SUBMITTED"})
    found = task_builder.status(bundles("blt"), kit)
    assert (found.job_id, found.state, found.rounds_done) == ("job-2", "waiting", 1)


def test_a_killed_job_claims_no_epsilon_and_gives_no_model(ended, bundles, kit, session, tmp_path):
    ended("blt", "FINISHED:ABNORMAL")
    (session.workspace / progress.FILE).unlink()
    found = task_builder.status(bundles("blt"), kit)
    assert (found.state, found.rounds_done, found.epsilon) == ("stopped", None, None)
    with pytest.raises(TaskBuilderError, match="no model to give"):
        task_builder.status(bundles("blt"), kit, output="model.npz")
    assert not (tmp_path / "model.npz").exists()


def test_another_tasks_job_and_bad_paths_are_refused(ended, bundles, kit, tmp_path):
    ended("blt")
    with pytest.raises(InputError, match="another model, spec or noise"):
        task_builder.status(bundles("fed_avg"), kit)
    with pytest.raises(InputError, match="inside the bundle"):
        task_builder.status(bundles("blt"), kit, report=bundles("blt").path / "report.html")
    with pytest.raises(InputError, match="name must end in"):
        task_builder.status(bundles("blt"), kit, report=tmp_path / "page")
    (tmp_path / "spec.textproto").write_text("kept")
    with pytest.raises(InputError, match="name must end in"):
        task_builder.status(bundles("blt"), kit, report=tmp_path / "spec.textproto")
    assert (tmp_path / "spec.textproto").read_text() == "kept"
    with pytest.raises(InputError, match="cannot write the page"):
        task_builder.status(bundles("blt"), kit, report=tmp_path / "spec.textproto/page.html")
    (tmp_path / "index.html").write_text("kept")
    with pytest.raises(InputError, match="will not be replaced"):
        task_builder.status(bundles("blt"), kit, report=tmp_path / "index.html")
    with pytest.raises(InputError, match="the same file"):
        task_builder.status(bundles("blt"), kit, report="model.npz", output="./model.npz")


def test_nvflare_prints_nothing_as_it_connects(kit, session, monkeypatch, capsys):
    def connect(*arguments, **options):
        (api := AdminAPI.__new__(AdminAPI)).cell = object()  # With a cell, it returns just after its message.
        api.connect(1.0)
        return session

    monkeypatch.setattr("task_builder.targets.nvflare.admin.server.new_secure_session", connect)
    assert not task_builder.server_status(kit).tasks
    assert capsys.readouterr().out == ""
