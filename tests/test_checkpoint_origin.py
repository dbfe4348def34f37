"""An exported model's ε is that of the task that trained it, wherever its checkpoint comes from."""

import functools
import gzip
import json
import pathlib
import shutil
import types

import numpy as np
import pytest
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContextManager

import task_builder
from task_builder import InputError, SimulationOptions, UploadOptions
from task_builder.bundle.contents import read_round
from task_builder.local.rehearse.server_folder import ServerFolder, write_results
from task_builder.models.privacy_record import read_record
from task_builder.runtime.round.checkpoints import decode_checkpoint, encode_checkpoint
from task_builder.runtime.server.errors import JobError
from task_builder.targets.nvflare.job import settings
from task_builder.targets.nvflare.job.reporter import ProgressReporter
from tests import builds
from tests.local import runs
from tests.odp_server import OdpTask
from tests.runtime.edge.tree import Tree, token, until
from tests.targets.nvflare.conftest import kit, session
from tests.targets.nvflare.jobs import Job

pytestmark = pytest.mark.slow
__all__ = ["kit", "session"]
MODEL = pathlib.Path("model.keras")
URLS = " ".join(f'{name}_url: "{{storage_path}}/{name}"' for name in ("checkpoint", "client_plan", "plan"))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def bundle(epsilon, *targets, more="", mode="TRAINING_ONLY"):
        budget = f"dp_target_epsilon: {epsilon} dp_total_epsilon: 20 num_max_training_rounds: 2"
        spec = builds.make_spec(
            process=f"artifact_building {{ {URLS} }}",
            privacy="noise_multiplier: 0 metrics_share: 0.1",
            more=f"mode: {mode} policies {{ model_release_policy {{ {budget} }} }} {more}",
        )
        return builds.build(tmp_path_factory.mktemp("task") / "bundle", spec, targets=targets)

    return bundle


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(bundle, checkpoint):
    assert task_builder.export(bundle, checkpoint, MODEL) == ()
    return read_record(MODEL)


def assert_refused(bundle, checkpoint):
    for output in ("other.keras", "other.npz", "other.tflite"):
        with pytest.raises(
            InputError, match=r"of another task than this bundle's.*the bundle is of.*ε = 0\.5"
        ):
            task_builder.export(bundle, checkpoint, output)
        assert not pathlib.Path(output).exists()


def test_a_sites_servers_checkpoint_names_its_task(built, tmp_path):
    job = Job(built(8, "nvflare"), tmp_path).run()
    alone = shutil.copy(job.home / "round_000001.ckp", "alone.ckp")
    assert_refused(built(0.5, "nvflare"), alone)
    assert record(built(8, "nvflare"), alone) == list(built(8, "nvflare").report.privacy.tasks)


def test_an_edge_servers_checkpoint_names_its_task(built, tmp_path):
    with Tree(built(8, "edge"), tmp_path, pumped=False) as tree:
        tree.at_round(1)
        for device, ticket in tree.invite("a", "b", "c").items():
            tree.post("result", token(device), tree.result(ticket, tree.upload(0.01)))
        until(lambda: tree.pump() or (tree.home / "round_000001.ckp").exists())
    alone = shutil.copy(tree.home / "round_000001.ckp", "alone.ckp")
    assert_refused(built(0.5, "nvflare"), alone)
    assert record(built(8, "edge"), alone) == list(built(8, "edge").report.privacy.tasks)


@pytest.mark.parametrize("use_daf", ["true", "false"])
def test_odps_server_hands_the_name_on_from_round_to_round(built, use_daf, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    bundle = built(8, "odp", more=f"use_daf: {use_daf}")
    task_builder.upload(bundle, UploadOptions(build_artifact_only=True, storage_path=tmp_path / "uploaded"))
    server, schema = OdpTask(bundle.path / "odp/training", tmp_path), read_round(bundle, "training").schema
    state = (tmp_path / "uploaded/checkpoint").read_bytes()
    for _ in range(2):
        state, _ = server.run_round(state, [builds.to_examples(schema, c) for c in builds.make_clients()])
    (tmp_path / "trained.ckp").write_bytes(gzip.compress(state))
    assert_refused(built(0.5, "nvflare"), "trained.ckp")
    assert record(bundle, "trained.ckp") == list(bundle.report.privacy.tasks)
    assert "origin" not in decode_checkpoint(server.broadcast(state))


def test_a_simulations_checkpoint_names_its_task(built, tmp_path):
    data = runs.write_clients(tmp_path / "clients.npz", builds.make_clients())
    run = task_builder.simulate(built(8, "nvflare"), data, SimulationOptions(run_dir="run"))
    alone = shutil.copy(run.checkpoint, "alone.ckp")
    assert_refused(built(0.5, "nvflare"), alone)
    for bundle in (built(8, "nvflare"), built(8, "nvflare", "tff")):  # Either may go on with the run.
        (task,) = record(bundle, alone)
        assert task.simulated and not task.HasField("epsilon")


def test_a_rehearsals_checkpoints_name_their_task_and_claim_no_epsilon(built, tmp_path):
    bundle, folder = built(8, "nvflare"), tmp_path / "run"
    job = Job(bundle, folder).run()
    (folder / "run.json").write_text("{}")
    run = write_results(folder, ServerFolder(folder / "server", job.rules), 2, bundle)
    for checkpoint in (run.checkpoint, job.home / "round_000002.ckp"):
        assert_refused(built(0.5, "nvflare"), checkpoint)
        assert record(bundle, checkpoint)[-1].simulated


def with_an_earlier_task(built):
    earlier = built(0.5, "nvflare")
    later = built(8, "nvflare", more=f'differential_privacy {{ earlier_tasks: "{earlier.path}" }}')
    return earlier, later


def test_a_rebuild_that_shares_the_ledger_exports_the_checkpoints_own_record(built, tmp_path):
    _, listing = with_an_earlier_task(built)
    plain = built(8, "nvflare")
    for name, ran, given in (("a", listing, plain), ("b", plain, listing)):
        job = Job(ran, tmp_path / name).run()
        assert record(given, job.home / "round_000002.ckp") == list(ran.report.privacy.tasks)


def test_a_task_that_two_builds_ran_has_the_earlier_tasks_of_both(built, tmp_path):
    earlier, listing = with_an_earlier_task(built)
    Job(listing, tmp_path / "first").run(until=1)
    job = Job(built(8, "nvflare"), tmp_path / "second")
    (tmp_path / "first/server").rename(job.folder / "server")
    assert len(job.run().asked) == 1
    tasks = record(built(8, "nvflare"), job.home / "round_000002.ckp")
    assert [task.id for task in tasks] == [
        b.report.privacy.tasks[-1].id for b in (earlier, built(8, "nvflare"))
    ]


def end(job, status, session, monkeypatch):
    """As NVFlare would."""
    monkeypatch.setenv(settings.SERVER_DIR, str(job.folder / "server"))
    session.workspace.mkdir()
    context = FLContextManager(identity_name="server", job_id="job-1").new_context()
    context.get_workspace = lambda: types.SimpleNamespace(
        get_app_dir=lambda _: job.assets.parent,
        get_run_dir=lambda _: session.workspace,
        get_root_dir=lambda: job.folder,
    )
    ProgressReporter().handle_event(EventType.END_RUN, context)
    session.listed.append({"job_id": "job-1", "name": "test", "status": status, "start_time": "then"})


def test_status_gives_weights_the_record_of_the_build_that_ran(built, kit, session, tmp_path, monkeypatch):
    _, listing = with_an_earlier_task(built)
    end(Job(listing, tmp_path / "job").run(), "FINISHED:COMPLETED", session, monkeypatch)
    task_builder.status(built(8, "nvflare"), kit, output=MODEL)
    assert read_record(MODEL) == list(listing.report.privacy.tasks)
    with pytest.raises(InputError, match="another model, spec or noise"):
        task_builder.status(built(0.5, "nvflare"), kit, output="other.keras")


@pytest.mark.parametrize(
    ("origin", "fault"),
    [
        (b"{", "damaged"),
        (np.zeros(3), "damaged"),
        (json.dumps({"key": "", "builds": [{"tasks": [{"id": "a", "epsilon": -1}]}]}).encode(), "damaged"),
        (json.dumps({"key": "", "builds": [{"format_version": 9}]}).encode(), "newer"),
    ],
)
def test_a_name_that_cannot_be_read_is_refused(built, origin, fault):
    bundle = built(8, "nvflare")
    with np.load(bundle.path / "nvflare/app/task/weights.npz") as weights:
        pathlib.Path("bad.ckp").write_bytes(encode_checkpoint({**weights, "origin": np.array(origin)}))
    with pytest.raises(InputError, match=fault):
        task_builder.export(bundle, "bad.ckp", MODEL)


def test_a_task_that_only_evaluates_spends_its_budget_once(built, kit, session, tmp_path, monkeypatch):
    job = Job(built(8, "nvflare", mode="EVAL_ONLY"), tmp_path / "first", evaluates=True).run()
    job.members = dict.fromkeys("abc", lambda task: pytest.fail("a site was asked again"))
    with pytest.raises(JobError, match="evaluation has run, so its privacy budget is spent"):
        job.run()
    assert len(job.records()) == 1
    end(job, "FINISHED:EXECUTION_EXCEPTION", session, monkeypatch)
    found = task_builder.status(built(8, "nvflare", mode="EVAL_ONLY"), kit)
    assert found.epsilon == pytest.approx(8, abs=0.01) and not found.warnings
    other = Job(built(0.5, "nvflare", mode="EVAL_ONLY"), tmp_path / "second", evaluates=True)
    (job.folder / "server").rename(other.folder / "server")
    assert other.home.name != job.home.name and len(other.run().records()) == 1
