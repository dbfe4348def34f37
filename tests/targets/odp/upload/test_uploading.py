import contextlib
import gzip
import json
import os
import pathlib
import shutil
import signal
import stat
import subprocess
import sys

import google.auth.exceptions
import numpy as np
import pytest

from task_builder import cli
from task_builder.api.upload import UploadOptions, upload
from task_builder.proto.tasks_pb2 import Task
from task_builder.runtime.round.checkpoints import decode_checkpoint
from task_builder.support.diagnostics import InputError, TaskBuilderError
from task_builder.support.storage import credentials, retrying
from task_builder.targets.odp.upload import delivery, journal
from tests import builds
from tests.targets.odp.upload.stand_in import TaskManagement, outside_round

pytestmark = pytest.mark.slow
NOISE = "noise_multiplier: 5 metrics_share: 0.1"
NAMES = ("checkpoint", "client_plan", "plan")
URLS = (
    "artifact_building { " + " ".join(f'{name}_url: "{{storage_path}}/PHASE/{name}"' for name in NAMES) + "}"
)
WRITES = 12  # Two tasks, three artifacts, two copies.


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    evaluation = f"federated_learning {{ evaluation {{ {URLS.replace('PHASE', 'evaluation')} }} }}"
    spec = builds.make_spec("BLT", privacy=NOISE, process=URLS.replace("PHASE", "training"), more=evaluation)
    return builds.build(tmp_path_factory.mktemp("built") / "bundle", spec, targets=["odp"])


@pytest.fixture
def server(storage):
    with contextlib.closing(TaskManagement(storage)) as running:
        yield running


@pytest.fixture
def send(bundle, server):
    return lambda source=bundle, **options: upload(
        source, UploadOptions(task_management_server=server.url, **options)
    )


@pytest.fixture
def quick_noise(monkeypatch):
    """Saves a TensorFlow session where any bytes that differ each time will do."""
    monkeypatch.setattr(delivery, "fresh_checkpoint", lambda bundle: os.urandom(64))


def state_files():
    return {
        path.name: path for path in pathlib.Path(os.environ["XDG_STATE_HOME"]).rglob("*") if path.is_file()
    }


def from_post(number, fault, *, lasting=False):
    """Faults the POST of this number, from 0; if `lasting`, every request after it too."""
    posts = []

    def choose(method, path):
        if method == "POST":
            posts.append(path)
        return (
            fault
            if (len(posts) > number if lasting else method == "POST" and len(posts) == number + 1)
            else None
        )

    return choose


def assert_one_complete_pair(server, bundle):
    training, evaluation = server.tasks.values()
    assert evaluation.info.evaluation_info.training_task_id == training.task_id == server.first_id
    for phase, task in (("training", training), ("evaluation", evaluation)):
        plans = [
            (bundle.path / "odp" / phase / name).read_bytes() for name in ("client_only_plan.pb", "plan.pb")
        ]
        assert server.artifacts(task)[1:] == plans


def assert_nothing_runs_incomplete(server, storage):
    """A started task lacks at most further copies of its server plan, and training starts after evaluation."""
    present = storage.urls()
    for task in filter(server.has_started, server.tasks.values()):
        assert present >= {*task.init_checkpoint_url, *task.client_only_plan_url}
    if server.tasks and server.has_started(server.tasks[server.first_id]):
        server.artifacts(server.tasks[server.first_id + 1])


def test_uploaded_artifacts_run_and_each_upload_has_its_own_noise(bundle, server, send, tmp_path):
    done = send()
    assert (done.task_ids, len(done.urls)) == ({"training": 3, "evaluation": 4}, WRITES)
    assert_one_complete_pair(server, bundle)
    assert set(state_files()) == {"journal.json", "lock"}  # No secret is left behind.
    with pytest.raises(InputError, match=r"already been uploaded.*training task 3 and evaluation task 4"):
        send(shutil.copytree(bundle.path, tmp_path / "copy"))
    server.end_tasks()
    assert send(allow_repeat=True).task_ids == {"training": 5, "evaluation": 6}

    first, second = (server.artifacts(server.tasks[task_id]) for task_id in (3, 5))
    built = (bundle.path / "odp/training/checkpoint.ckp").read_bytes()
    assert len({first[0], second[0], built}) == 3
    name = "server/global_model_weights/trainable/0"
    states = [outside_round(tmp_path, *artifacts)[0] for artifacts in (first, first, second)]
    one, again, other = (decode_checkpoint(state)[name] for state in states)
    assert np.mean(one != again) > 0.5 and np.mean(one != other) > 0.5
    assert (
        outside_round(tmp_path, states[0], *server.artifacts(server.tasks[4])[1:])[1][
            "server/eval/loss_standard_error"
        ]
        > 0
    )


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("fault", ["lost reply", "500 after acting"])
@pytest.mark.parametrize("lasting", [False, True])
def test_a_task_whose_reply_was_lost_is_found_again(bundle, server, send, quick_noise, step, fault, lasting):
    server.fault = from_post(step, fault, lasting=lasting)
    if lasting:
        with pytest.raises(TaskBuilderError, match="may exist, with the correlation_id task_builder-"):
            send()
        server.fault = from_post(9, None)
    send()
    assert_one_complete_pair(server, bundle)


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("fault", ["500", "time-out", "dropped", (200, {}, b"<html>")])
def test_a_create_in_doubt_is_repeated_only_on_request(
    bundle, server, send, monkeypatch, quick_noise, step, fault
):
    monkeypatch.setattr(retrying, "TIMEOUT", (1, 1))
    server.fault = from_post(step, fault)
    for _ in range(2):
        with pytest.raises(TaskBuilderError, match=r"(?s)may exist.*--retry_create") as failure:
            send(allow_repeat=True)
        assert ("training task 3 exists, and cannot start yet" in str(failure.value)) == bool(step)
    assert posts(server) == step + 1
    send(retry_create=True)
    assert_one_complete_pair(server, bundle)


@pytest.mark.parametrize(
    "stage", ["Making", "Creating the evaluation", "Uploading the evaluation task's device"]
)
def test_a_refused_connection_needs_no_flag(bundle, server, storage, send, quick_noise, stage):
    victim, pending = storage if stage.startswith("Uploading") else server, [stage]

    def progress(text):
        if pending and text.startswith(stage):
            pending.pop()
            victim.refuse_connections()

    try:
        with pytest.raises(TaskBuilderError, match=r"(?s)Connection refused.*run the same command again"):
            upload(bundle, UploadOptions(task_management_server=server.url), progress=progress)
    finally:
        victim.listen()
    send()
    assert_one_complete_pair(server, bundle)


@pytest.mark.parametrize("step", range(WRITES))
def test_a_broken_upload_resumes_with_the_same_checkpoint(bundle, server, storage, send, quick_noise, step):
    storage.fault = from_post(step, ("lost reply", "500", "dropped")[(step + 1) % 3], lasting=True)
    with pytest.raises(TaskBuilderError, match="training task 3 exists"):
        send()
    assert_nothing_runs_incomplete(server, storage)
    kept = state_files()["checkpoint.ckp"]
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    checkpoint, storage.fault = kept.read_bytes(), from_post(99, None)
    send()
    assert_one_complete_pair(server, bundle)
    assert server.artifacts(server.tasks[3])[0] == checkpoint


@pytest.mark.parametrize(("where", "step"), [("server", 0), ("server", 1), ("storage", 0), ("storage", 11)])
def test_a_killed_upload_resumes(bundle, server, storage, send, quick_noise, where, step):
    server.fault = from_post(0, (403, {}, b""))
    with pytest.raises(
        TaskBuilderError
    ):  # Leaves a checkpoint, so that the command need not load TensorFlow.
        send()
    server.fault = from_post(9, None)
    command = ["-c", "from task_builder.cli import main; main()", "upload", bundle.path]
    {"server": server, "storage": storage}[where].fault = from_post(step, lambda: process.kill())
    process = subprocess.Popen([sys.executable, *command, f"--task_management_server={server.url}"])
    assert process.wait() == -signal.SIGKILL
    assert_nothing_runs_incomplete(server, storage)
    send()
    assert_one_complete_pair(server, bundle)


def test_a_task_that_has_started_is_not_seeded_again(server, storage, send, quick_noise):
    storage.fault = from_post(WRITES - 1, "lost reply", lasting=True)
    with pytest.raises(TaskBuilderError, match="training task 3 exists, and may have started"):
        send()
    storage.fault, storage.seen = from_post(99, None), []
    for url in storage.urls():  # As ODP's server does.
        storage.put(url.removeprefix("gs://tasks/"), gzip.compress(storage.get(url)), contentEncoding="gzip")
    state_files()["checkpoint.ckp"].unlink()
    send()
    assert {method for method, _, _ in storage.seen} == {"GET"}


@pytest.mark.parametrize("change", [{"status": Task.CANCELED}, {"correlation_id": "another's"}])
def test_a_task_that_is_gone_is_given_up_only_on_request(server, storage, send, quick_noise, change):
    storage.fault = from_post(0, "500", lasting=True)
    with pytest.raises(TaskBuilderError):
        send()
    storage.reset()
    server.tasks[3].MergeFrom(Task(**change))
    with pytest.raises(TaskBuilderError, match="give these tasks up"):
        send()
    assert not storage.urls()
    with pytest.raises(TaskBuilderError, match="evaluation task 4, which is CREATED"):
        send(allow_repeat=True)
    server.end_tasks()
    assert send(allow_repeat=True).task_ids == {"training": 5, "evaluation": 6}


def posts(server):
    return [method for method, _, _ in server.seen].count("POST")


def others_task(kind, status, task_id=3):
    return Task(population_name="test", task_id=task_id, status=status, info={f"{kind}_info": {}})


@pytest.mark.parametrize("kind", ["training", "evaluation"])
@pytest.mark.parametrize("status", ["CREATED", "OPEN"])
def test_an_active_task_is_named_before_anything_is_created(server, send, quick_noise, kind, status):
    server.tasks = {3: others_task(kind, "FAILED"), 4: others_task(kind, status, 4)}
    with pytest.raises(TaskBuilderError, match=f"has {kind} task 4, which is {status}") as refusal:
        send()
    assert "--retry_create" not in str(refusal.value)
    assert not posts(server) and set(state_files()) == {"lock"}
    server.end_tasks()
    assert send().task_ids == {"training": 5, "evaluation": 6}


def test_a_refused_repeat_still_remembers_the_first_upload(server, send, quick_noise):
    send()
    with pytest.raises(TaskBuilderError, match=r"(?s)training task 3, which is OPEN.*evaluation task 4"):
        send(allow_repeat=True)
    server.end_tasks()
    with pytest.raises(InputError, match="already been uploaded"):
        send()


def test_a_task_that_appears_after_the_look_is_named_too(bundle, server, send, quick_noise):
    def progress(stage):
        if stage == "Creating the evaluation task":
            server.tasks[4] = others_task("evaluation", "OPEN", 4)

    with pytest.raises(
        TaskBuilderError, match=r"(?s)has evaluation task 4.*training task 3 exists"
    ) as refusal:
        upload(bundle, UploadOptions(task_management_server=server.url), progress=progress)
    assert "may exist" not in str(refusal.value)
    assert "TRAINING_ONLY" not in str(refusal.value)  # Our own training task would now be in that one's way.
    server.tasks[4].status = Task.COMPLETED
    assert send().task_ids == {"training": 3, "evaluation": 5}


def test_a_name_that_the_server_cannot_store_is_not_sent(server, send, tmp_path):
    spec = builds.make_spec("BLT", privacy=NOISE, more=f'mode: TRAINING_ONLY population_name: "{"p" * 65}"')
    with pytest.raises(InputError, match="65 characters"):
        send(builds.build(tmp_path / "long", spec, targets=["odp"]))
    assert not server.seen


def test_no_task_is_created_without_credentials_for_its_files(server, send, monkeypatch, quick_noise):
    def no_default():
        raise google.auth.exceptions.DefaultCredentialsError

    monkeypatch.setattr(credentials, "default_storage_credentials", no_default)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    with pytest.raises(TaskBuilderError, match="found no credentials"):
        send()
    assert not server.tasks


def test_a_server_cannot_have_files_replaced_or_written_anywhere(
    server, storage, send, quick_noise, tmp_path
):
    storage.put("3/b/server_phase_url", b"another task's plan")
    with pytest.raises(
        TaskBuilderError, match=r"(?s)already holds something else.*3 exists, and may have started"
    ):
        send()
    assert len(storage.urls()) == 1
    server.edit = lambda task: task.ClearField("server_phase_url")
    server.end_tasks()
    with pytest.raises(TaskBuilderError, match="has no server_phase_url"):
        send(allow_repeat=True)
    server.edit, server.root = lambda task: None, f"{tmp_path}/allowed/../files"
    server.end_tasks()
    for options in ({"allow_repeat": True}, {"storage_path": tmp_path / "allowed"}):
        with pytest.raises(TaskBuilderError, match="local path"):
            send(**options)
    assert not (tmp_path / "files").exists()
    assert all(map(os.path.isfile, send(storage_path=tmp_path / "files").urls))


def test_artifacts_alone_go_to_the_spec_s_urls(bundle, storage, tmp_path):
    def send(storage_path="gs://tasks/run/", **options):
        return upload(bundle, UploadOptions(build_artifact_only=True, storage_path=storage_path, **options))

    with pytest.raises(InputError, match="--storage_path"):
        send(None)
    storage.put("run/training/plan", b"older")
    with pytest.raises(InputError, match="--allow_repeat"):
        send()

    def fail_after_one_file(stage):
        if stage.startswith("Uploading the training"):
            storage.fault = lambda method, path: "500" if method == "POST" else None

    options = UploadOptions(build_artifact_only=True, storage_path="gs://tasks/run/", allow_repeat=True)
    with pytest.raises(TaskBuilderError, match="1 file is uploaded"):
        upload(bundle, options, progress=fail_after_one_file)
    assert storage.get("gs://tasks/run/training/plan") is None  # The old plan never meets new artifacts.
    storage.fault = from_post(99, None)
    assert set(send().urls) == storage.urls()
    artifacts = [storage.get(f"gs://tasks/run/training/{name}") for name in NAMES]
    send(tmp_path / "local")
    assert (tmp_path / "local/training/plan").read_bytes() == artifacts[2]
    assert (tmp_path / "local/training/checkpoint").read_bytes() != artifacts[0]
    assert outside_round(tmp_path, *artifacts)[1]["server/client_work/train/loss_standard_error"] > 0


def test_the_command_s_dry_run_touches_nothing(bundle, server, storage, capfd):
    assert cli.run(["upload", str(bundle.path), "--task_management_server", server.url, "--dry_run"]) == 0
    assert "Would create the evaluation task" in capfd.readouterr().out
    assert not (server.seen or storage.seen or state_files())
    assert cli.run(["upload", str(bundle.path)]) == 2


def test_a_damaged_bundle_is_not_uploaded(bundle, server, send, tmp_path):
    copy = shutil.copytree(bundle.path, tmp_path / "copy")
    (copy / "odp/training/plan.pb").write_bytes(b"")
    with pytest.raises(InputError, match=r"plan\.pb is cut short"):
        send(copy)
    assert not server.seen


@pytest.mark.parametrize(
    ("options", "flag"), [({}, "allow_over_budget"), ({"skip_dp_aggregator": True}, "allow_no_guarantee")]
)
def test_a_weak_guarantee_takes_its_own_flag(server, send, tmp_path, options, flag):
    weak = builds.build(
        tmp_path / "weak",
        builds.make_spec(privacy="metrics_share: 0.1", more="mode: TRAINING_ONLY"),
        targets=["odp"],
        **options,
    )
    with pytest.raises(InputError, match=f"--{flag}"):
        send(weak, **{"allow_over_budget": True, "allow_no_guarantee": True, flag: False})
    assert not server.seen
    assert send(weak, **{flag: True}).task_ids == {"training": 3}


SAMPLED = "noise_multiplier: 0 sampling: POISSON population_size: 1000 metrics_share: 0.1"


def test_an_epsilon_that_does_not_hold_on_odp_takes_a_flag_and_draws_a_warning(send, tmp_path):
    assert not send(dry_run=True).warnings
    spec = builds.make_spec(privacy=SAMPLED, more="mode: TRAINING_ONLY")
    sampled = builds.build(tmp_path / "sampled", spec, targets=["odp"])
    with pytest.raises(
        InputError, match=r"over its budget of 10. ODP's server does not sample(?s:.*)--allow_over_budget"
    ):
        send(sampled, dry_run=True)
    (caution,) = send(sampled, dry_run=True, allow_over_budget=True).warnings
    assert "ODP's server does not sample" in caution.message


def test_warnings_come_before_anything_is_sent(server, tmp_path, quick_noise):
    spec = builds.make_spec(privacy=SAMPLED, more="mode: TRAINING_ONLY")
    bundle, requests_so_far = builds.build(tmp_path / "sampled", spec, targets=["odp"]), []
    options = UploadOptions(task_management_server=server.url, allow_over_budget=True)
    upload(bundle, options, notify=lambda _: requests_so_far.append(len(server.seen)))
    assert requests_so_far == [0]
    assert server.seen


def test_artifacts_alone_come_with_the_task_that_was_accounted_for(bundle, tmp_path, quick_noise):
    done = upload(bundle, UploadOptions(build_artifact_only=True, storage_path=tmp_path))
    assert (bundle.path / done.summary.split()[-1].rstrip(".")).is_file()


def test_an_evaluation_alone_keeps_its_source_and_needs_no_flag(server, send, tmp_path):
    evaluation = 'source_training_task_id: 42 source_training_population: "other" evaluation_traffic: 0.001'
    spec = builds.make_spec(
        privacy=NOISE, more=f"mode: EVAL_ONLY federated_learning {{ evaluation {{ {evaluation} }} }}"
    )
    done = send(builds.build(tmp_path / "evaluation", spec, targets=["odp"]))
    source = server.tasks[3].info.evaluation_info
    assert (source.training_population_name, source.training_task_id) == ("other", 42)
    assert server.tasks[3].total_iteration == 8 and "weight of 0" in done.warnings[0].message


def test_the_journal_is_locked_and_versioned(server, send, quick_noise):
    send()
    path = state_files()["journal.json"]
    with journal.locked_journal(path.parent), pytest.raises(TaskBuilderError, match="another process"):
        send(allow_repeat=True)
    newer = json.dumps({**json.loads(path.read_text()), "format_version": 2})
    for text, complaint in ((newer, "upgrade"), (newer[:40], "damaged"), ("[]", "damaged")):
        path.write_text(text)
        with pytest.raises(InputError, match=complaint):
            send(allow_repeat=True)
    assert len(server.tasks) == 2


def test_the_token_reaches_the_server_and_nothing_else(server, storage, send, monkeypatch, quick_noise):
    monkeypatch.setenv(credentials.UPLOAD_TOKEN, "s3cret\n")
    server.fault = lambda method, path: (307, {"Location": storage.url}, b"you sent Bearer s3cret\x1b[2J")
    with pytest.raises(TaskBuilderError, match="redirects are not followed") as failure:
        send()
    assert "s3cret" not in str(failure.value) and "\x1b" not in str(failure.value) and not storage.seen
    server.fault = from_post(0, (429, {}, b""))
    send()
    assert {headers["Authorization"] for _, _, headers in server.seen} == {"Bearer s3cret"}
    assert not any(headers["Authorization"] for _, _, headers in storage.seen)
    assert "s3cret" not in state_files()["journal.json"].read_text()
