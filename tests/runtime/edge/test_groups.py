"""An uploaded job on a real NVFlare draws each device only in its group's rounds, at the stated rate."""

import asyncio
import json
import os
import pathlib
import re
import sys
import time

import numpy as np
import pytest

import task_builder
from task_builder.targets.nvflare.admin.kit import read_kit
from task_builder.targets.nvflare.admin.server import connect
from tests.namespace import run_isolated
from tools import swarm

pytestmark = pytest.mark.slow
ROUNDS, GROUPS, COHORT, DEVICES = 9, 3, 25, 150


async def finish(running, bundle):
    task, kit = running.upload(bundle), running.deployment.admin_kit

    def status():
        time.sleep(1)
        return task_builder.status(bundle, kit, report=bundle.parent / "status.html")

    async with (devices := swarm.Swarm(running, task)).of(DEVICES):
        await swarm.until(lambda: devices.done == DEVICES and status().state == "completed", 500)
    found = status()
    assert found.rounds_done == ROUNDS
    job, reported = (
        found.job_id,
        [(n, device) for n, each in devices.tickets.items() for device in each.values()],
    )
    (bundle.parent / "reported.json").write_text(json.dumps(reported))

    with connect(read_kit(kit)) as server:
        downloaded = pathlib.Path(server.session.download_job_result(job, str(bundle.parent / "downloaded")))
    for folder in (downloaded, *(running.deployment.folder / leaf for leaf in swarm.LEAVES)):
        summaries = [json.loads(path.read_text()) for path in folder.rglob("stats_pool_summary.json")]
        assert summaries and not any(summaries), (folder, summaries)
    for path in (*downloaded.rglob("*"), *task.home.rglob("*")):
        assert not path.is_file() or not re.search(rb"device-\d", path.read_bytes()), path


def test_devices_are_drawn_in_their_groups_rounds_at_no_more_than_the_stated_rate(tmp_path):
    from tests import builds

    # The separation is the groups' own, so the server has no need to write a draw down.
    more = f"""mode: TRAINING_ONLY policies {{
        min_separation_policy {{ minimum_separation: {GROUPS} }}
        model_release_policy {{ num_max_training_rounds: {ROUNDS} }} }}"""
    process = f"runtime_config {{ report_goal: {COHORT} over_selection_rate: 1e-9 }}"
    privacy = f"bands: {GROUPS} sampling: POISSON population_size: {DEVICES} release_only_noised_values: true"
    spec = builds.make_spec("BANDED", process=process, privacy=privacy, more=more)
    bundle = builds.build(tmp_path / "bundle", spec, targets=["edge"])
    command = [sys.executable, "-m", "tests.runtime.edge.test_groups", bundle.path, tmp_path / "run"]
    environment = {**os.environ, "XDG_STATE_HOME": str(tmp_path / "state")}
    status = run_isolated(
        command, tmp_path / "log", 900, cwd=pathlib.Path(__file__).parents[3], env=environment
    )
    assert status == 0, (tmp_path / "log").read_text()[-3000:]

    joined = np.zeros((ROUNDS, DEVICES), bool)
    for number, device in json.loads((tmp_path / "reported.json").read_text()):
        joined[number - 1, device] = True
    by_group = joined.reshape(ROUNDS // GROUPS, GROUPS, DEVICES).sum(axis=0)
    assert np.count_nonzero(by_group, axis=0).max() == 1
    rate = bundle.report.privacy.participation.sampling_probability
    assert rate == 0.5
    # A busy machine's devices miss rounds, which lowers the rate. test_root.py holds it from both sides, with no clock.
    assert 0 < by_group.sum() / (DEVICES * ROUNDS / GROUPS) < rate + 0.11  # 4.7 standard errors.
    assert set(by_group.sum(axis=0)) >= {0, 1, 2}  # A device's draws are not one draw repeated.


if __name__ == "__main__":
    with swarm.deployed(pathlib.Path(sys.argv[2]), round_timeout=4) as running:
        asyncio.run(finish(running, pathlib.Path(sys.argv[1])))
