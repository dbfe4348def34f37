"""A spec of the second release builds to other noise now. Its task's budget is not spent again, nor its ε changed."""

import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tarfile
import types

import pytest
from google.protobuf import text_format
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContextManager

import task_builder
from task_builder import InputError, UploadOptions
from task_builder.api.checkpoint_record import checkpoint_record
from task_builder.models.privacy_record import read_record
from task_builder.runtime.edge.root import Root, Timeouts
from task_builder.runtime.round.checkpoints import decode_checkpoint
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.ledger_file import read_account
from task_builder.runtime.server.rules import Rules
from task_builder.runtime.site.ledger import Budget, SiteLedger
from task_builder.targets.nvflare.job import settings
from task_builder.targets.nvflare.job.reporter import ProgressReporter
from task_builder.targets.odp.upload import journal
from tests.support.emulator import emulator, storage
from tests.targets.nvflare.jobs import Job, difference
from tests.targets.odp.upload.stand_in import TaskManagement

pytestmark = pytest.mark.slow
__all__ = ["emulator", "storage"]
MODEL = pathlib.Path("model.keras")
SITES = dict.fromkeys("abcdef", lambda task: difference(0.01))
SAMPLED = "differential_privacy { sampling: POISSON population_size: 6 exact_metrics: true }"
OTHER_DELTA = "policies { model_release_policy { dp_delta: 1e-7 } }"
SMALL_BUDGET = "policies { model_release_policy { dp_target_epsilon: 0.5 } }"

# Run in a frozen job's own folder, where only its code can be imported.
FINISH = """
import pathlib, sys
import numpy as np
from nvflare.apis.dxo import DXO, DataKind
from federated_job.runtime.server.sites import run_task
from federated_job.targets.nvflare.job import messages

class Sites:
    def sites(self):
        return list("abcdef")

    def ask(self, request, sites):
        reply = DXO(DataKind.WEIGHTS, dict(request.weights)).to_shareable()
        return {site: messages.read_reply(request, reply) for site in sites}

run_task(pathlib.Path("../task"), pathlib.Path(sys.argv[1]), Sites())
"""


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    """Builds a frozen spec again, with more text merged over it."""
    folder, bundles = tmp_path_factory.mktemp("rebuilt"), {}
    with tarfile.open(pathlib.Path(__file__).with_name("fe71b7c.tar.xz")) as archive:
        archive.extractall(
            folder, [m for m in archive if m.name.startswith(("specs", "initial"))], filter="tar"
        )

    def bundle(name, more="", target="nvflare", **options):
        if (key := (name, more, target)) not in bundles:
            spec = text_format.Parse(
                (folder / f"specs/{name}.textproto").read_text(), task_builder.TaskConfig()
            )
            bundles[key] = task_builder.build(
                text_format.Merge(more, spec),
                task_builder.Options(targets=[target], **options),
                model=folder / "initial.keras",
                output_dir=folder / str(len(bundles)),
            )
        return bundles[key]

    return bundle


def job_at_the_frozen_server(bundle, folder):
    job = Job(bundle, pathlib.Path(folder).absolute(), SITES)
    (job.folder / "server").symlink_to(pathlib.Path("nvflare_server").absolute())
    return job


def contents(folder):
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*")}


def finish_with_the_frozen_job(name):
    server = pathlib.Path("nvflare_server").absolute()
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    custom = f"bundles/{name}/nvflare/app/custom"
    subprocess.run(
        [sys.executable, "-Bc", FINISH, server], cwd=custom, env=environment, check=True, timeout=300
    )
    (ledger,) = (server / name).glob("*/ledger.json")
    assert json.loads(ledger.read_text())["rounds_done"] == 6


@pytest.mark.parametrize(
    ("name", "changes"), [("exact", ["", OTHER_DELTA]), ("assumed", ["", SAMPLED])], ids=["exact", "assumed"]
)
def test_a_rebuild_stops_and_the_tasks_own_job_finishes_it(second_release, rebuilt, name, changes):
    server = second_release / "nvflare_server"
    jobs = [job_at_the_frozen_server(rebuilt(name, more), f"job{n}") for n, more in enumerate(changes)]

    def assert_each_stops():
        before = contents(server)
        for job, why in zip(jobs, ("began with other noise", "an earlier release's ledger"), strict=True):
            with pytest.raises(JobError, match=rf"{why}.*submit the job folder that began.*on purpose"):
                job.run()
            assert not job.asked and contents(server) == before

    assert_each_stops()
    finish_with_the_frozen_job(name)
    assert_each_stops()
    (old,) = (server / name).iterdir()
    old.rename("moved")
    assert len(jobs[1].run().checkpoints()) == 6


def test_a_rebuilt_edge_job_stops_too(second_release, rebuilt):
    before = contents(second_release / "edge_server")
    root = Root(rebuilt("exact", OTHER_DELTA, "edge").path / "edge/app/task", Timeouts(1, 1, 1))
    root.stop()  # It would otherwise wait for devices, if it did start a round.
    with pytest.raises(JobError, match="an earlier release's ledger"):
        root.run(second_release / "edge_server")
    assert contents(second_release / "edge_server") == before


def follow_the_advice(rebuilt, name, **options):
    with pytest.raises(JobError, match="began with other noise") as failure:
        job_at_the_frozen_server(rebuilt(name), "refused").run()
    fields = str(failure.value).partition("differential_privacy {")[2].partition("}")[0]
    assert "exact_metrics: true" in fields and "--skip_dp_check" in str(failure.value)
    return rebuilt(name, f"differential_privacy {{ {fields} }}", **options)


@pytest.mark.parametrize(("name", "options"), [("exact", {}), ("assumed", {"skip_dp_check": True})])
def test_the_advice_gives_a_build_that_goes_on_with_a_true_epsilon(second_release, rebuilt, name, options):
    bundle = follow_the_advice(rebuilt, name, **options)
    job = job_at_the_frozen_server(bundle, "job").run()
    assert len(job.asked) == 3 and len(job.checkpoints()) == 6
    stated = task_builder.load_bundle(f"bundles/{name}").report.privacy
    assert task_builder.export(bundle, job.home / "round_000006.ckp", MODEL) == ()
    assert read_record(MODEL)[-1].epsilon == pytest.approx(stated.unconditional_epsilon or stated.epsilon)


def test_a_ledger_that_a_rebuild_went_on_from_counts_its_old_rounds_and_stops_its_first_job(
    second_release, rebuilt, capfd
):
    job = job_at_the_frozen_server(follow_the_advice(rebuilt, "exact"), "job").run(until=4)
    with pytest.raises(JobError, match="over its total of 8"):
        job_at_the_frozen_server(rebuilt("exact", OTHER_DELTA), "other").run()
    account = read_account(job.home.parent)
    assert [task.rounds_done for task in account.tasks] == [4]
    assert "exact metrics" in (gaps := list(account.gaps()))[0] and "dropouts up to round 3" in gaps[1]
    with pytest.raises(subprocess.CalledProcessError):
        finish_with_the_frozen_job("exact")
    assert "a newer task_builder's job wrote" in capfd.readouterr().err


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("more", ["", OTHER_DELTA])
def test_the_old_bundle_finds_its_task_after_a_rebuild_was_refused(
    second_release, rebuilt, session, more, by_hand, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(second_release / "uploads/nvflare"))
    monkeypatch.setenv(settings.SERVER_DIR, str(second_release / "nvflare_server"))
    session.listed = json.loads((second_release / "jobs.json").read_text())
    options = UploadOptions(nvflare="kit", target="nvflare", allow_no_guarantee=True)
    task_builder.upload(new := rebuilt("exact", more), options)
    session.listed[-1] |= {"status": "FINISHED:EXECUTION_EXCEPTION", "start_time": "then"}
    if by_hand:
        del session.listed[-1]["task_builder"]
    workspaces = {"job-1": session.workspace, "job-2": second_release / "second"}
    workspaces["job-2"].mkdir()
    context = FLContextManager(identity_name="server", job_id="job-2").new_context()
    context.get_workspace = lambda: types.SimpleNamespace(
        get_app_dir=lambda _: new.path / "nvflare/app",
        get_run_dir=workspaces.get,
        get_root_dir=lambda: second_release,
    )
    ProgressReporter().handle_event(EventType.END_RUN, context)
    download = session.download_job_result

    def from_its_own_workspace(job_id, destination):
        session.workspace = workspaces[job_id]
        return download(job_id, destination)

    session.download_job_result = from_its_own_workspace
    assert task_builder.status("bundles/exact", "kit", target="nvflare", output=MODEL).rounds_done == 3
    assert read_record(MODEL)[-1].id == task_builder.load_bundle("bundles/exact").report.privacy.tasks[-1].id
    task_builder.upload("bundles/exact", options)
    assert session.listed[2]["task_builder"]["identity"] == session.listed[0]["task_builder"]["identity"]


def test_a_site_counts_a_rebuild_as_the_same_task_or_against_its_budget(second_release, rebuilt):
    ledger = SiteLedger(second_release / "sites/site-1", Budget(2, 1e-5))
    other, same = (
        Rules.load(rebuilt("records", more).path / "nvflare/app/task") for more in (OTHER_DELTA, "")
    )
    with pytest.raises(JobError, match="used up the δ"):
        ledger.answer(other.name, other.records, "training", "third", dict)
    ledger.answer(same.name, same.records, "training", "third", dict)
    with pytest.raises(JobError, match="all 3 training rounds"):
        ledger.answer(same.name, same.records, "training", "fourth", dict)


def test_a_rebuild_makes_no_second_task_on_odp_unless_asked(second_release, rebuilt, storage, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(second_release / "uploads/odp"))
    (folder,) = (second_release / "uploads/odp").glob("*/*/*")
    with contextlib.closing(TaskManagement(storage)) as server:
        server.tasks = {task.task_id: task for task in journal.read_entry(folder).tasks.values()}
        server.end_tasks()
        bundle = rebuilt("blt_odp", target="odp")
        options = {"task_management_server": server.url, "allow_over_budget": True}
        for _ in range(2):
            with pytest.raises(
                InputError, match=r"(?s)earlier release uploaded training task 3.*--allow_repeat"
            ):
                task_builder.upload(bundle, UploadOptions(**options))
        assert len(server.tasks) == 2
        task_builder.upload(bundle, UploadOptions(**options, allow_repeat=True))
        assert len(server.tasks) == 4


def test_a_rebuild_that_sends_no_metrics_does_not_hide_those_of_the_ledgers_job(second_release):
    old = task_builder.load_bundle("bundles/exact")
    silent = dataclasses.replace(old, manifest=dataclasses.replace(old.manifest, format_version=3))
    silent.report.privacy.tasks[-1].releases_exact_values = False
    state = decode_checkpoint(frozen_checkpoint().read_bytes())
    assert checkpoint_record(silent, state, frozen_checkpoint())[0][-1].releases_exact_values


def frozen_checkpoint(number=3):
    (path,) = pathlib.Path("nvflare_server/exact").glob(f"*/round_00000{number}.ckp")
    return path


@pytest.mark.parametrize("number", [1, 3])
@pytest.mark.parametrize("more", ["", SMALL_BUDGET])
def test_the_ledger_beside_an_unnamed_checkpoint_shows_whose_it_is(second_release, rebuilt, more, number):
    for bundle in (rebuilt("exact", more), "bundles/blt_odp"):
        for output in ("other.keras", "other.npz"):
            with pytest.raises(
                InputError, match="another task than this bundle's, as the ledger beside it shows"
            ):
                task_builder.export(bundle, frozen_checkpoint(number), output)
    assert task_builder.export("bundles/exact", frozen_checkpoint(number), MODEL) == ()
    assert read_record(MODEL)[-1].epsilon == pytest.approx(8, abs=0.01)


def test_the_run_folder_beside_one_shows_it_too(second_release, rebuilt):
    (checkpoint,) = second_release.glob("runs/*/checkpoints/round_0000003.ckp")
    with pytest.raises(InputError, match="as the run folder beside it shows"):
        task_builder.export(rebuilt("exact", SMALL_BUDGET), checkpoint, MODEL)
    task_builder.export(rebuilt("exact", SMALL_BUDGET), shutil.copy(checkpoint, "alone.ckp"), MODEL)
    assert read_record(MODEL)[-1].simulated


def alone():
    return shutil.copy(frozen_checkpoint(), "round_000003.ckp")


def from_odp():
    return "from_odp.ckp"


def in_place_of_the_ledgers_own():
    return shutil.copy("from_odp.ckp", frozen_checkpoint())


def under_another_population():
    return (
        shutil.copytree(frozen_checkpoint().parent, pathlib.Path("other", frozen_checkpoint().parent.name))
        / "round_000003.ckp"
    )


def beside_a_damaged_ledger():
    frozen_checkpoint().with_name("ledger.json").write_text("{")
    return frozen_checkpoint()


@pytest.mark.parametrize(
    "checkpoint",
    [alone, from_odp, in_place_of_the_ledgers_own, under_another_population, beside_a_damaged_ledger],
)
def test_any_other_exports_with_no_epsilon_and_no_total_believes_it(second_release, checkpoint):
    (caution,) = task_builder.export("bundles/exact", checkpoint(), MODEL)
    assert "no known privacy guarantee" in caution.message
    (task,) = read_record(MODEL)
    assert task.no_guarantee and not task.HasField("epsilon")
    privacy = task_builder.check("specs/exact.textproto", model=MODEL).privacy
    assert "nothing shows which task" in privacy.why_no_total and not privacy.HasField("total_epsilon")
