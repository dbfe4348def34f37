"""What `watch` and `status` make of each state. tests/runtime/edge/test_faults.py runs them on a real server."""

import json
import time
import types

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

import task_builder
from task_builder import cli
from task_builder.runtime.round.checkpoints import decode_checkpoint
from task_builder.runtime.server.errors import Refused
from task_builder.runtime.server.ledger_file import read_summary
from task_builder.targets.nvflare.admin import watching
from task_builder.targets.nvflare.admin.kit import read_kit
from task_builder.targets.nvflare.admin.server import connect
from task_builder.targets.nvflare.deployment.metrics import collect_watch
from task_builder.targets.nvflare.job import progress
from task_builder.targets.nvflare.job.reporter import ProgressReporter, ServerJob
from task_builder.targets.nvflare.job.settings import Settings
from tests.targets.nvflare.jobs import Job

LABEL = {"identity": "0" * 16, "upload_id": "u", "watch": True}


def answer(rounds_done=1, activity=(), **fields):
    done = {
        "identity": LABEL["identity"],
        "noise": {},
        "rounds_done": rounds_done,
        "records": [],
        "rounds": 9,
    }
    done |= {
        name: fields.pop(name) for name in ("is_finished", "is_stopped", "last_round_at") if name in fields
    }
    doing = {"waits_for": "devices", "serving": ["leaf-1"], "silent": [], "told": []} | dict(activity)
    return {"format_version": 2, "failure": "", "progress": done, "activity": doing} | fields


@pytest.fixture
def server(session, kit, monkeypatch):
    """One uploaded job, one leaf, and a watcher whose clock moves only in `wait`."""
    now, said = [0.0], []
    monkeypatch.setattr(watching, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    watcher = watching.Watcher(read_kit(kit), said.append)
    session.workspace.mkdir()
    session.clients, session.answer = {"leaf-1": "job-1"}, answer()
    started = {"start_time": "then", "last_schedule_time": 2.0, "submit_time": 1}
    session.listed.append(
        {"job_id": "job-1", "name": "test", "status": "RUNNING", "task_builder": LABEL} | started
    )

    def wait(seconds):
        """Returns the number of jobs."""
        with connect(read_kit(kit)) as connected:
            watcher.look(connected)
            now[0] += seconds
            watcher.look(connected)
        return len(session.listed)

    def end(status="FINISHED:EXECUTION_EXCEPTION", **fields):
        session.listed[-1] |= {"status": status, "start_time": "then"}
        session.clients = dict.fromkeys(session.clients, "no_jobs")
        (session.workspace / progress.FILE).write_text(json.dumps(answer(**fields)))

    return types.SimpleNamespace(wait=wait, end=end, said=said, watcher=watcher)


@pytest.mark.parametrize("status", ["FINISHED:ABORTED", "FINISHED:ABNORMAL", "FINISHED:CAN_NOT_SCHEDULE"])
def test_a_job_that_ends_early_is_cloned_once_after_a_growing_wait(server, session, status):
    assert server.wait(1e6) == 1
    for jobs, seconds in enumerate((4, 8, 16), 1):
        server.end(status)
        assert (server.wait(seconds - 1), server.wait(1), server.wait(1e6)) == (jobs, jobs + 1, jobs + 1)
        assert session.listed[-1]["cloned_from"] == "job-1"
    server.end(status, last_round_at=99)  # A round was applied.
    assert server.wait(2) == 5


def test_a_lost_job_is_cloned_once_a_client_answers(server, session):
    session.listed[0]["last_schedule_time"], session.clients = 0.5, {"leaf-1": "no_reply"}
    assert server.wait(1e6) == 1
    session.clients = {"leaf-1": "no_jobs"}
    assert server.wait(0) == 2


def test_a_job_that_nvflare_holds_without_a_process_counts_as_lost_in_time(server, session):
    session.processes = []
    assert (server.wait(59), server.wait(1), server.wait(4)) == (1, 1, 2)


@pytest.mark.parametrize(
    "fields", [{"is_finished": True}, {"is_stopped": True}, {"is_refused": True, "failure": "over its total"}]
)
def test_a_task_that_is_over_or_refused_is_left(server, fields):
    server.end("FINISHED:ABNORMAL", activity={"told": ["leaf-1"]}, **fields)
    assert server.wait(1e6) == 1


@pytest.mark.parametrize("label", [{}, LABEL | {"watch": False}])
def test_a_job_from_elsewhere_or_from_an_earlier_release_is_left(server, session, label):
    server.end()
    session.listed[0]["task_builder"] = label
    assert server.wait(1e6) == 1


def test_a_leaf_that_missed_the_end_is_told_once(server):
    server.end("FINISHED:COMPLETED", is_finished=True)
    assert server.wait(10) == 2
    server.end("FINISHED:COMPLETED", is_finished=True)
    assert server.wait(1e6) == 2


def test_a_job_makes_way_only_for_a_client_that_is_back_and_has_not_refused_it(server, session):
    session.listed[0]["job_deploy_detail"] = ["server: OK", "leaf-1: OK", "site: ERROR: not approved"]
    session.clients |= {"site": "no_jobs", "leaf-2": "no_reply"}
    server.wait(1e6)
    assert not any(each["leave"] for each in session.commands)
    session.clients["leaf-2"] = "no_jobs"
    server.wait(10)
    assert [each["leave"] for each in session.commands].count(True) == 1 and "lacks leaf-2" in server.said[-1]


def test_a_stopped_task_is_never_cloned_even_if_the_job_that_stops_it_fails(server, session):
    stopping = {"job_id": "job-2", "name": "test", "status": "FINISHED:FAILED_TO_RUN"}
    session.listed.append(stopping | {"task_builder": LABEL | {"stops": True}})
    assert server.wait(1e6) == 2 and session.listed[0]["status"] == "FINISHED:ABORTED"
    assert server.wait(1e6) == 2 and "run `build_task stop` again" in server.said[-1]


def test_stopping_an_earlier_task_leaves_the_newest_watched(server, session):
    server.end()
    stopping = {"job_id": "job-2", "name": "test", "status": "FINISHED:COMPLETED"}
    session.listed.append(stopping | {"task_builder": LABEL | {"identity": "1" * 16, "stops": True}})
    assert server.wait(1e6) == 3 and session.listed[-1]["cloned_from"] == "job-1"


def test_the_metrics_of_a_job_that_has_ended_name_no_leaf(server):
    def figures():
        server.wait(0)
        collect_watch(server.watcher, registry := CollectorRegistry())
        names = ("job_running", "rounds_done", "leaves_serving")
        return [registry.get_sample_value(f"task_builder_{name}", {"population": "test"}) for name in names]

    assert figures() == [1, 1, 1]
    server.end(rounds_done=2)
    assert figures() == [0, 2, 0]


def test_status_lists_the_tasks_and_says_what_they_wait_for(server, session, kit, capfd):
    silent = {"waits_for": "a leaf that serves", "serving": [], "silent": ["leaf-1"]}
    session.answer = answer(
        3, silent | {"certificates": {"leaf-1": time.time() + 86400}}, last_round_at=86400
    )
    (task,) = (found := task_builder.server_status(kit)).tasks
    assert (task.state, task.leaves, task.rounds_done, task.rounds) == ("stalled", (), 3, 9)
    assert (task.last_round_at, task.waits_for) == ("1970-01-02T00:00:00+00:00", "a leaf that serves")
    assert "a certificate of leaf-1 is valid only until" in found.warnings[-1].message
    server.end("FINISHED:ABNORMAL", rounds_done=9, is_finished=True)
    assert cli.run(["status", f"--nvflare={kit}", "--format=json"]) == 0
    assert json.loads(capfd.readouterr().out)["tasks"][0]["state"] == "completed"
    assert cli.run(["status", f"--nvflare={kit}", "--output=model.npz"]) == 2


def run_as(job, folder, *, stops=False, is_clone=False):
    """What a job's server does before its rounds."""
    server = ServerJob(job.assets, folder / "server", folder, Settings(), stops, is_clone)
    ProgressReporter().run(server, None, lambda: None)


def test_a_clone_does_not_begin_a_lost_ledger_again(bundles, tmp_path):
    job = Job(bundles("blt"), tmp_path)
    run_as(job, tmp_path, is_clone=True)  # Its original never started.
    job.run(1).home.parent.rename(tmp_path / "unmounted")
    with pytest.raises(Refused, match="would spend the task's budget again"):
        run_as(job, tmp_path, is_clone=True)
    assert not job.home.exists()


@pytest.mark.parametrize("rounds", [0, 2])
def test_a_stopped_task_keeps_its_model_and_no_noise_and_runs_no_more(bundles, tmp_path, rounds):
    job = Job(bundles("blt"), tmp_path)
    before = job.run(rounds).weights(rounds) if rounds else None
    run_as(job, tmp_path, stops=True)
    with pytest.raises(Refused, match=f"stopped for good after {rounds} rounds"):
        job.run()
    assert read_summary(job.home).rounds_done == rounds
    if rounds:
        found = progress.read_progress(tmp_path / "server", job.rules, with_weights=True)
        assert found.is_stopped and not found.is_finished
        assert decode_checkpoint((job.home / "round_000002.ckp").read_bytes()).keys() == found.arrays().keys()
        np.testing.assert_equal(job.weights(rounds), before)
