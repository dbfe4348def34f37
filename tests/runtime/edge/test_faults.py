"""An edge job on a real NVFlare, with devices that vanish, a leaf that is killed, and a root that is killed."""

import asyncio
import collections
import itertools
import json
import pathlib
import sys

import numpy as np

from tests.namespace import run_isolated
from tools import swarm

ROUNDS, GOAL, GAP, CAP, DEVICES = 9, 10, 3, 2, 120


async def survive(deployment):
    from task_builder.simulation.rehearsal.cluster import COMPLETED, has_ended
    from task_builder.simulation.rehearsal.kits import SERVER

    cluster, devices = deployment.cluster, swarm.Swarm(deployment, vanishing=0.3)
    cluster.submit(deployment.job)
    async with devices.of(DEVICES):
        await deployment.until(lambda: deployment.rounds_done() >= 2, 300)
        await asyncio.to_thread(cluster.kill, swarm.LEAVES[0])
        await deployment.until(lambda: deployment.rounds_done() >= 5, 200)
        cluster.kill(SERVER)
        assert deployment.rounds_done() < ROUNDS
        await asyncio.to_thread(cluster.start, SERVER)
        job = await asyncio.to_thread(cluster.submit, deployment.job)
        await deployment.until(lambda: has_ended(cluster.status(job)), 400)
    assert cluster.status(job) == COMPLETED and devices.vanished > 10


def test_the_task_finishes_and_keeps_its_rules(tmp_path):
    from task_builder.runtime.checkpoints import decode_checkpoint
    from tests import builds

    more = f"""mode: TRAINING_ONLY policies {{
        min_separation_policy {{ minimum_separation: {GAP} }}
        model_release_policy {{ num_max_training_rounds: {ROUNDS} }} }}"""
    process = f"runtime_config {{ report_goal: {GOAL} }}"
    spec = builds.make_spec("BLT", process=process, privacy=f"max_participations: {CAP}", more=more)
    bundle = builds.build(tmp_path / "bundle", spec, targets=["edge"])
    command = [sys.executable, "-m", "tests.runtime.edge.test_faults", bundle.path, tmp_path / "run"]
    status = run_isolated(command, tmp_path / "log", 1200, cwd=pathlib.Path(__file__).parents[3])
    assert status == 0, (tmp_path / "log").read_text()[-3000:]

    (home,) = tmp_path.glob("run/ledger/*/*")
    ledger = json.loads((home / "ledger.json").read_text())
    cohorts = [json.loads(path.read_text()) for path in sorted(home.glob("*.cohort.json"))]
    assert ledger["rounds_done"] == len(cohorts) == ROUNDS and all(
        GOAL <= len(each) <= 13 for each in cohorts
    )
    joined = collections.defaultdict(list)
    for number, cohort in enumerate(cohorts):
        for device in cohort:
            joined[device].append(number)
    assert {name: entry["count"] for name, entry in ledger["sites"].items()} == {
        d: len(r) for d, r in joined.items()
    }
    for rounds in joined.values():
        assert len(rounds) <= CAP and all(
            later - earlier >= GAP for earlier, later in itertools.pairwise(rounds)
        )
    # Each listed device moved the model once, and nothing else did.
    name = "server/global_model_weights/trainable/1"
    biases = [np.load(bundle.path / "edge/app/task/weights.npz")[name]]
    biases += [decode_checkpoint(path.read_bytes())[name] for path in sorted(home.glob("*.ckp"))]
    updates = -np.diff(biases, axis=0)[:, 0] * GOAL / builds.SERVER_RATE / swarm.STEP
    np.testing.assert_allclose(updates, [len(each) for each in cohorts], atol=0.05)


if __name__ == "__main__":
    with swarm.deployed(*map(pathlib.Path, sys.argv[1:]), {"TASK_BUILDER_DEVICE_TIMEOUT": "3"}) as deployment:
        asyncio.run(survive(deployment))
