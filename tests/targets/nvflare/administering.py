"""`upload` and `status` against a provisioned NVFlare. test_admin_server.py runs this in its own network.

It takes a bundle of three rounds for one site, the same with another learning rate, and a folder to work in.
"""

import os
import pathlib
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import task_builder
from task_builder import InputError, UploadOptions
from task_builder.local.rehearse.cluster import SERVER, local_cluster
from task_builder.runtime.server.ledger_file import read_summary
from task_builder.targets.nvflare.admin.job_folder import choose_job
from task_builder.targets.nvflare.admin.kit import read_kit
from task_builder.targets.nvflare.admin.server import connect
from task_builder.targets.nvflare.job import settings
from tests.targets.nvflare.jobs import read_weights

# The site holds round n until a file called n exists.
SITE = """
import pathlib, time
from federated_job import evaluate, train

@train
def fit(model):
    gate = pathlib.Path(__file__).with_name(str(model.current_round + 1))
    for _ in range(3000):
        if gate.exists():
            break
        time.sleep(0.1)
    model.params["trainable/1"] += 0.1
    return model

@evaluate
def score(model):
    return {"round": model.current_round + 1.0}
"""
# The command line, killed just before or just after NVFlare's own call.
KILLED = """
import os, signal, sys
from nvflare.fuel.flare_api.flare_api import Session
from task_builder import cli

def submit_job(*arguments, real=Session.submit_job, **options):
    if sys.argv[1] == "after":
        real(*arguments, **options)
    os.kill(os.getpid(), signal.SIGKILL)

Session.submit_job = submit_job
cli.run(sys.argv[2:])
"""


def main(bundle, edited, folder):
    os.chdir(folder)
    os.environ["XDG_STATE_HOME"] = str(folder / "state")
    (folder / "site.py").write_text(SITE)
    server_settings = {settings.SERVER_DIR: str(folder / "ledgers")}
    sites = {"site-1": {settings.SITE_SCRIPT: str(folder / "site.py"), settings.SITE_TRUSTS_SERVER: "true"}}
    job = choose_job(task_builder.load_bundle(bundle), None)
    ledger = folder / "ledgers" / job.rules.name / job.rules.identity
    planned = {each.rounds: each.epsilon for each in job.bundle.report.privacy.epsilon_by_round}

    with local_cluster(folder / "cluster", server_settings, sites) as cluster:
        kit = cluster.admin_kit

        def upload(bundle=bundle, **options):
            return task_builder.upload(bundle, UploadOptions(nvflare=kit, allow_no_guarantee=True, **options))

        def status_once(state, rounds_done, bundle=bundle):
            deadline = time.monotonic() + 240
            while (
                found := task_builder.status(bundle, kit)
            ).state != state or found.rounds_done != rounds_done:
                assert time.monotonic() < deadline, found
                time.sleep(2)
            print(found.summary, *found.warnings, sep="\n")
            return found

        def assert_model_is_of_round(number):
            task_builder.status(bundle, kit, output="model.npz")
            fetched, kept = dict(np.load("model.npz")), read_weights(ledger / f"round_{number:06d}.ckp")
            np.testing.assert_equal(fetched, kept)

        with pytest.raises(InputError, match="has no job of this bundle's task"):
            task_builder.status(bundle, kit)

        for moment in ("before", "after"):
            command = [
                sys.executable,
                "-c",
                KILLED,
                moment,
                "upload",
                bundle,
                "--nvflare",
                kit,
                "--allow_no_guarantee",
            ]
            assert subprocess.run(command, timeout=120).returncode == -signal.SIGKILL
        first = upload()
        assert first.summary.startswith("An earlier attempt submitted")
        with pytest.raises(InputError, match=f"already been uploaded there: job {first.job_id}"):
            upload()
        with connect(read_kit(kit)) as server:
            (listed,) = server.jobs(job.rules.name)
            # A repeat that overtakes the first request finds no job listed, and relies on this.
            assert server.submit(job.copy_into(folder, listed.upload_id), listed.upload_id) == first.job_id
            assert len(server.jobs(job.rules.name)) == 1

        assert status_once("running", 0).epsilon == 0
        (folder / "1").touch()
        assert status_once("running", 1).epsilon == pytest.approx(planned[1])
        assert_model_is_of_round(1)

        with connect(read_kit(kit)) as server:
            server.session.abort_job(first.job_id)
        assert "run `build_task upload` again" in status_once("stopped", 1).warnings[-1].help
        assert_model_is_of_round(1)
        (folder / "2").touch()
        assert f"Job {first.job_id} stopped as FINISHED:ABORTED" in upload().summary
        status_once("running", 2)

        cluster.kill(SERVER, *sites)
        cluster.start(SERVER)
        cluster.start(*sites)
        assert status_once("lost", None).epsilon is None
        (folder / "3").touch()
        last = upload()
        done = status_once("completed", 3)
        assert (done.job_id, done.warnings) == (last.job_id, ())
        assert done.epsilon == pytest.approx(planned[3])
        assert done.metrics["train/sites/round"] == [(1, 1), (2, 2), (3, 3)]
        assert_model_is_of_round(3)
        assert read_summary(ledger).rounds_done == 3
        with pytest.raises(InputError, match=f"job {last.job_id} has completed"):
            upload()

        with pytest.raises(InputError, match="over its total of 10"):
            upload(edited)
        cluster.submit(edited / "nvflare")
        assert "over its total of 10" in status_once("stopped", 0, edited).warnings[0].message
        (ledger.parent / "total_epsilon.txt").write_text("20\n")
        upload(edited, allow_over_budget=True)
        both = status_once("completed", 3, edited)
        assert both.total_budget == 20 and both.total_epsilon > 10 > both.epsilon
        assert task_builder.status(bundle, kit).total_epsilon == both.total_epsilon
    task_builder.load_bundle(bundle)
    assert not list(bundle.rglob(".__nvfl*"))  # NVFlare's signatures.


if __name__ == "__main__":
    main(*map(pathlib.Path, sys.argv[1:]))
