"""What users stored with the first release opens, resumes and exports."""

import contextlib
import dataclasses
import importlib
import json
import sys

import numpy as np
import pytest
import tensorflow as tf
from nvflare.apis.dxo import DXO, DataKind

import task_builder
from task_builder import SimulationOptions, UploadOptions, cli
from task_builder.bundle.contents import read_round
from task_builder.bundle.reading import read_config
from task_builder.proto.tasks_pb2 import Task
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.ledger import open_ledger
from task_builder.runtime.server.rules import Rules
from task_builder.targets.journal import journal_folder
from task_builder.targets.odp.upload.artifacts import read_artifacts
from task_builder.targets.odp.upload.journal import read_entry
from tests import builds, released_weights
from tests.local import runs
from tests.support.emulator import emulator, storage
from tests.targets.nvflare.jobs import Job
from tests.targets.odp.upload.stand_in import TaskManagement
from tests.tff_executor import kernels_from_tff

pytestmark = pytest.mark.slow
__all__ = ["emulator", "storage"]
SIMULATED = ("blt", "adaptive_gaussian", "adaptive_tree", "tree_aggregation", "no_privacy")
AS_IT_IS = {"allow_no_guarantee": True, "allow_over_budget": True}


def assert_ends_as_it_did(run, name):
    # Another processor's kernels may round differently.
    np.testing.assert_allclose(
        runs.weights(run.checkpoint), np.load(f"bundles/{name}.npy"), atol=1e-5, rtol=0
    )


def test_no_file_holds_a_path_of_the_machine_that_wrote_it(each_release):
    for path in filter(lambda path: path.is_file(), each_release.rglob("*")):
        assert not any(
            root in path.read_bytes()
            for root in (b"/home/", b"/root/", b"/tmp/", b"/work/", b"site-packages")
        ), path


@pytest.mark.parametrize("name", SIMULATED)
def test_a_bundle_is_inspected_and_simulates_as_it_did(released, name, capfd):
    assert cli.run(["inspect", f"bundles/{name}"]) == 0
    assert "The bundle is intact" in capfd.readouterr().out
    run = task_builder.simulate(f"bundles/{name}", "clients.npz", SimulationOptions(seed=7, run_dir="new"))
    assert_ends_as_it_did(run, name)
    assert ("clipped_share" in run.metrics) == (name != "no_privacy")
    assert "global_model_weights" in str(
        task_builder.load_bundle(f"bundles/{name}").training_process().state_type
    )


@pytest.mark.parametrize("name", SIMULATED[1:])
def test_its_spec_builds_and_its_ports_have_the_roles_that_lowering_gives(released, name):
    old = task_builder.load_bundle(f"bundles/{name}")
    spec = read_config(old)
    spec.differential_privacy.exact_metrics = name != "no_privacy"  # The step that upgrades it.
    new = builds.build("new", spec, targets=["tff"], skip_dp_aggregator=name == "no_privacy")
    assert new.report.privacy.epsilon == pytest.approx(old.report.privacy.epsilon)
    for phase in ("training", "evaluation"):
        stored, built = (read_round(bundle, phase) for bundle in (old, new))
        for ports in (lambda r: r.client.inputs, lambda r: r.client.outputs, lambda r: r.metrics):
            assert [port.role for port in ports(stored)] == [port.role for port in ports(built)]


@pytest.mark.parametrize("target", ["simulator", "odp", "tff"])
def test_its_noise_fails_the_lattice_test(released, target):
    bundle = task_builder.load_bundle(released / "bundles/gaussian")
    if target == "tff":
        first = kernels_from_tff({0: bundle.path}, released_weights.BLANK_CLIENT, released)[0][0]
    else:
        first = getattr(released_weights, f"from_{target}")(bundle, released)[0]
    assert released_weights.lattice_signal(first, bundle.report.privacy) > 10


@pytest.mark.parametrize("name", ["blt", "no_privacy"])
def test_inspect_simulate_and_upload_warn_of_that(released, name, capfd):
    for command in (["inspect"], ["simulate", "--data=clients.npz", "--rounds=1", "--run_dir=new"]):
        assert cli.run([*command, f"bundles/{name}"]) == 0
        assert ("noise has a weakness" in capfd.readouterr().err) == (name == "blt")
    assert ("noise has a weakness" in (released / "new/report.html").read_text()) == (name == "blt")
    options = UploadOptions(
        task_management_server="http://127.0.0.1:9",
        dry_run=True,
        allow_no_guarantee=True,
        allow_over_budget=True,
    )
    assert "noise has a weakness" in task_builder.upload("bundles/blt", options).warnings[0].message


def test_inspect_restates_a_verdict_that_counted_on_sampling(released, capfd):
    stored = task_builder.load_bundle("bundles/gaussian").report.privacy
    assert stored.verdict == stored.GUARANTEED
    assert cli.run(["inspect", "bundles/gaussian", "--format=json"]) == 0
    shown = json.loads(capfd.readouterr().out)["privacy"]
    assert (shown["verdict"], shown["epsilon"]) == ("CONDITIONAL", stored.epsilon)
    assert shown["unconditional_epsilon"] == pytest.approx(stored.epsilon_without_sampling)


def test_a_half_finished_run_is_found_resumed_and_exported(released):
    notes = []
    run = task_builder.simulate("bundles/blt", "clients.npz", SimulationOptions(seed=7), notify=notes.append)
    assert notes[-1].endswith("after round 4.")
    assert [number for number, _ in run.metrics["train/loss"]] == list(range(1, 9))
    assert_ends_as_it_did(run, "blt")
    task_builder.export("bundles/blt", run.checkpoint, "model.keras")
    exported = np.concatenate([np.ravel(w) for w in tf.keras.models.load_model("model.keras").get_weights()])
    assert sorted(exported) == sorted(runs.weights(run.checkpoint))


def test_a_run_is_inspected(released, capfd):
    (folder,) = (released / "runs").iterdir()
    assert cli.run(["inspect", str(folder)]) == 0
    shown = capfd.readouterr().out
    assert "4 rounds of build_task simulate" in shown and "train/loss" in shown and "earlier release" in shown


def journal_of(released, kind, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(released / "uploads" / kind))
    return next((released / "uploads" / kind).glob("*/*/*"))


def test_an_upload_of_artifacts_goes_on_with_its_own_checkpoint(released, storage, monkeypatch):
    checkpoint = (journal_of(released, "artifacts", monkeypatch) / "checkpoint.ckp").read_bytes()
    storage.put("training/checkpoint", checkpoint)
    assert (
        len(task_builder.upload("bundles/blt", UploadOptions(build_artifact_only=True, **AS_IT_IS)).urls) == 6
    )
    assert len(storage.urls()) == 6 and storage.get("gs://tasks/training/checkpoint") == checkpoint


def test_an_upload_to_a_server_goes_on_and_creates_no_task(released, storage, monkeypatch):
    folder = journal_of(released, "tasks", monkeypatch)
    checkpoint = (folder / "checkpoint.ckp").read_bytes()
    with contextlib.closing(TaskManagement(storage)) as server:
        server.tasks = {task.task_id: task for task in read_entry(folder).tasks.values()}
        assert {task.status for task in server.tasks.values()} == {Task.CREATED}
        # The folder is named for the server's address, and the port is another one now.
        folder.rename(
            journal_folder(read_artifacts(task_builder.load_bundle("bundles/blt")).fingerprint, server.url)
        )
        done = task_builder.upload(
            "bundles/blt", UploadOptions(task_management_server=server.url, **AS_IT_IS)
        )
        assert done.task_ids == {"training": 3, "evaluation": 4} and len(server.tasks) == 2
        assert server.artifacts(server.tasks[3])[0] == checkpoint


def test_a_ledger_opens_whole_and_exports(released):
    rules = Rules.load(released / "bundles/blt/nvflare/app/task")
    with open_ledger(released / "nvflare_server", rules) as ledger:
        attendance = ledger.attendance("abcdef")
        assert ledger.rounds_done == 3
        assert attendance.joined.tolist() == [2, 2, 2, 1, 1, 1]
        assert attendance.last_round.tolist() == [3, 3, 3, 2, 2, 2]
        state = ledger.latest_state(
            p.name for p in read_round(task_builder.load_bundle("bundles/blt"), "training").state
        )
    task_builder.export("bundles/blt", ledger.checkpoint(3), "weights.npz")
    np.testing.assert_array_equal(
        np.load("weights.npz")["trainable/0"], state["server/global_model_weights/trainable/0"]
    )


def _no_change(task):
    weights = task["DXO"]["data"]
    return DXO(DataKind.WEIGHTS, weights)


@dataclasses.dataclass
class IdleSites:
    """The network that the first release's server expects."""

    timeout: int = 60

    def sites(self):
        return list("abcdef")

    def ask(self, task_name, message, sites):
        return {site: _no_change(message).to_shareable() for site in sites}


def test_a_rebuilt_job_stops_at_an_unversioned_ledger_and_both_ways_out_work(released, monkeypatch):
    task_builder.export("bundles/blt", "bundles/blt/odp/training/checkpoint.ckp", "initial.keras")
    rebuilt = builds.build("rebuilt", "bundles/blt/spec.textproto", "initial.keras", targets=["nvflare"])
    job = Job(rebuilt, released / "job", dict.fromkeys("abcdef", _no_change))
    (released / "nvflare_server").rename(released / "job/server")
    (old,) = (released / "job/server/test").iterdir()
    with pytest.raises(JobError, match=r"unversioned ledger.*submit the job folder that began.*on purpose"):
        job.run()
    assert not job.asked and list(old.parent.iterdir()) == [old]

    monkeypatch.syspath_prepend(released / "bundles/blt/nvflare/app/custom")
    try:
        server = importlib.import_module("federated_job.targets.nvflare.job.server")
        server.run_task(released / "bundles/blt/nvflare/app/task", released / "job/server", IdleSites())
    finally:
        for name in [name for name in sys.modules if name.startswith("federated_job")]:
            del sys.modules[name]
    assert json.loads((old / "ledger.json").read_text())["rounds_done"] == 8

    old.rename(released / "moved")
    assert len(job.run().checkpoints()) == 8
