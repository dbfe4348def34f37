"""A deployment behind nginx, with devices that vanish. A leaf's job, a gateway and the root are killed in turn.

Nobody helps. tools/outages.py has each outage alone, and the long ones.
"""

import asyncio
import collections
import itertools
import json
import os
import pathlib
import sys

import numpy as np
import pytest

from tests.namespace import run_isolated
from tools import outages, swarm

pytestmark = pytest.mark.slow
ROUNDS, GOAL, GAP, CAP, DEVICES = 9, 10, 3, 2, 120
EVALUATED = (3, 6, 9)


async def survive(running, bundle):
    task = running.upload(bundle)
    devices = swarm.Swarm(running, task, ("training", "evaluation"), renews_tokens=True, vanishing=0.3)
    async with devices.of(DEVICES), asyncio.TaskGroup() as group:
        group.create_task(outages.StatusCheck(running, task).run())
        await swarm.until(lambda: task.rounds_done() >= 2, 300)
        await outages.kill(running, swarm.LEAVES[0], "nvflare", 1)
        await outages.kill(running, swarm.LEAVES[1], "gateway")
        await swarm.until(lambda: task.rounds_done() >= 6, 300)
        await outages.kill(running, "root", "nvflare")  # In the evaluation that follows.
        assert task.rounds_done() < ROUNDS
        await swarm.until(lambda: devices.done == DEVICES, 400)
    assert not devices.unanswered


def test_the_task_finishes_and_keeps_its_rules(tmp_path):
    from task_builder.runtime.round.checkpoints import decode_checkpoint
    from task_builder.runtime.server import layout
    from task_builder.runtime.server.ledger_file import read_summary
    from tests import builds
    from tests.targets.nvflare.jobs import ledger_counts

    more = f"""federated_learning {{ evaluation {{
        checkpoint_selector: "every_3_round" report_goal: {GOAL} max_participations: 1 }} }} policies {{
        min_separation_policy {{ minimum_separation: {GAP} }}
        model_release_policy {{ num_max_training_rounds: {ROUNDS} }} }}"""
    process = f"runtime_config {{ report_goal: {GOAL} }}"
    spec = builds.make_spec("BLT", process=process, privacy=f"max_participations: {CAP}", more=more)
    bundle = builds.build(tmp_path / "bundle", spec, targets=["edge"])
    command = [sys.executable, "-m", "tests.runtime.edge.test_faults", bundle.path, tmp_path / "run"]
    root = pathlib.Path(__file__).parents[3]
    environment = {**os.environ, "PYTHONPATH": str(root), "XDG_STATE_HOME": str(tmp_path / "state")}
    status = run_isolated(command, tmp_path / "log", 1200, cwd=tmp_path, env=environment)
    assert status == 0, (tmp_path / "log").read_text()[-3000:]

    (home,) = tmp_path.glob("run/root/state/tasks/*/*/")
    evaluations = [each for each in layout.metric_lines(home) if each["phase"] == "evaluation"]
    assert [each["round"] for each in evaluations if "metrics" in each] == list(EVALUATED)
    evaluators = ledger_counts(home, "evaluation")
    assert set(evaluators.values()) == {1} and len(evaluators) >= GOAL * len(EVALUATED)
    cohorts = [json.loads(path.read_text()) for path in sorted(home.glob("*.cohort.json"))]
    assert read_summary(home).rounds_done == len(cohorts) == ROUNDS and all(
        GOAL <= len(each) <= 13 for each in cohorts
    )
    joined = collections.defaultdict(list)
    for number, cohort in enumerate(cohorts):
        for device in cohort:
            joined[device].append(number)
    assert ledger_counts(home) == {d: len(r) for d, r in joined.items()}
    for rounds in joined.values():
        assert len(rounds) <= CAP and all(
            later - earlier >= GAP for earlier, later in itertools.pairwise(rounds)
        )
    # Each listed device moved the model once or not at all, and none took the place of one that vanished.
    name = "server/global_model_weights/trainable/1"
    biases = [np.load(bundle.path / "edge/app/task/weights.npz")[name]]
    biases += [decode_checkpoint(path.read_bytes())[name] for path in sorted(home.glob("*.ckp"))]
    updates = -np.diff(biases, axis=0)[:, 0] * GOAL / builds.SERVER_RATE / swarm.STEP
    np.testing.assert_allclose(updates, updates.round(), atol=0.05)
    invited = np.array([len(each) for each in cohorts])
    # On a busy machine more of them miss the deadline.
    assert (updates.round() <= invited).all() and 0 < updates.sum() / invited.sum() < 0.9


if __name__ == "__main__":
    with swarm.deployed(pathlib.Path(sys.argv[2]), device_timeout=3, inviting_timeout=2) as running:
        asyncio.run(survive(running, pathlib.Path(sys.argv[1])))
