"""Breaks a running deployment in one way, and checks that its task still finishes, with nobody's help.

    python -m tools.outages [SCENE ...]

Each scene runs in a network namespace of its own, behind real nginx. It checks the ledger at the end, and `status`
all along.
"""

import asyncio
import collections
import contextlib
import json
import os
import pathlib
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable

import numpy as np

import task_builder
from task_builder.runtime.edge.nodes import SILENCE_SECONDS
from task_builder.runtime.round.checkpoints import decode_checkpoint, public_part
from task_builder.runtime.server import layout
from task_builder.runtime.server.ledger_file import LedgerFile, read_account
from task_builder.runtime.server.replies import trainable, weights_of
from tools import isolation, swarm
from tools.swarm import LEAVES, Running, Swarm, Task, until

GOAL, GAP, DEVICES, ROUNDS = 5, 3, 30, 16
_SPEC = """
population_name: "{name}"
mode: TRAINING_ONLY
policies {{
  min_separation_policy {{ minimum_separation: {gap} }}
  model_release_policy {{ num_max_training_rounds: {rounds} }}
}}
federated_learning {{ learning_process {{
  runtime_config {{ report_goal: {goal} }} server_optimizer: SGD server_learning_rate: 1 server_momentum: 0
}} }}
differential_privacy {{ clip_norm: 1 {noise} }}
"""
_AWAY_SECONDS = 300
_LAG_SECONDS = 2 * SILENCE_SECONDS + 2  # `status` may name a leaf for this long after it has stopped.


def build(folder: pathlib.Path) -> None:
    """Two tasks: `noised`, and `exact`, whose weights count its results."""
    import tensorflow as tf

    model = tf.keras.Sequential([tf.keras.layers.Dense(3, input_shape=[4], kernel_initializer="zeros")])
    model.compile(loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for name, noise in (("noised", "type: BLT"), ("exact", "type: FIXED_GAUSSIAN noise_multiplier: 0")):
        (spec := folder / f"{name}.textproto").write_text(
            _SPEC.format(name=name, gap=GAP, rounds=ROUNDS, goal=GOAL, noise=noise)
        )
        options = task_builder.Options(targets=["edge"], skip_dp_check=name == "exact")
        task_builder.build(spec, options, model=model, output_dir=folder / name)


async def kill(running: Running, machine: str, service: str, which: int = 0, seconds: float = 0) -> None:
    """`which` is 0 for the service's own process, and 1 for its job's."""
    await until(lambda: len(running.processes(machine, service)) > which, 120)
    running.supervisor.not_before[machine, service] = time.monotonic() + seconds
    running.processes(machine, service)[which].kill()
    print(f"killed {service} of {machine}" + ("'s job" if which else ""), flush=True)


async def _watch_killed(running: Running) -> None:
    """While it is needed."""
    await kill(running, "root", "watch", seconds=20)
    await kill(running, "root", "nvflare", 1)


async def _rolling_restart(running: Running) -> None:
    for machine, service in list(running.supervisor.watchdogs):
        running.processes(machine, service)[0].terminate()
        print(f"restarted {service} of {machine}", flush=True)
        await asyncio.sleep(10)


SCENES: dict[str, Callable[[Running], Awaitable[None]]] = {
    "none": lambda running: asyncio.sleep(0),
    "leaf_job": lambda running: kill(running, LEAVES[0], "nvflare", 1),
    "leaf_parent": lambda running: kill(running, LEAVES[0], "nvflare"),
    "gateway": lambda running: kill(running, LEAVES[0], "gateway"),
    "root": lambda running: kill(running, "root", "nvflare"),
    "root_away": lambda running: kill(running, "root", "nvflare", seconds=_AWAY_SECONDS),
    "watch": _watch_killed,
    "rolling_restart": _rolling_restart,
}


class StatusCheck:
    """Holds each answer of `status` to the ledger, and to the processes that were alive."""

    def __init__(self, running: Running, task: Task) -> None:
        self._running, self._task = running, task
        self._alive: dict[str, float] = collections.defaultdict(float)
        self.last: task_builder.Status | None = None
        self._said = ""

    async def run(self) -> None:
        async def follow_processes() -> None:
            while True:
                for leaf in LEAVES:
                    if self._running.processes(leaf, "nvflare")[1:] and self._running.processes(
                        leaf, "gateway"
                    ):
                        self._alive[leaf] = time.monotonic()
                await asyncio.sleep(1)

        async with asyncio.TaskGroup() as group:
            follower = group.create_task(follow_processes())
            while not (self.last and self.last.state == "completed"):
                await asyncio.to_thread(self._ask)
                await asyncio.sleep(3)
            follower.cancel()

    def _ask(self) -> None:
        task, began, before = self._task, time.monotonic(), self._task.rounds_done()
        try:
            found = self.last = task_builder.status(task.bundle, self._running.deployment.admin_kit)
        except task_builder.TaskBuilderError as failure:
            return self._say(failure.diagnostics[0].message)
        self._say(
            f"{found.state}, {found.rounds_done} rounds, leaves {found.leaves}, waits for {found.waits_for}"
        )
        assert task.rules.training
        is_finished = found.rounds_done == task.rules.training.rounds
        assert found.rounds_done is None or before <= found.rounds_done <= task.rounds_done() + 1, found
        assert all(self._alive[leaf] > began - _LAG_SECONDS for leaf in found.leaves or ()), found
        assert (
            found.state != "running" or found.leaves or is_finished or found.waits_for == "the job to start"
        ), found
        assert found.state != "completed" or is_finished, found

    def _say(self, news: str) -> None:
        if news != self._said:
            self._said = news
            print(f"{time.strftime('%H:%M:%S')} status: {news}", flush=True)


def _check_ledger(task: Task) -> None:
    assert task.rules.training
    numbers = list(range(1, task.rules.training.rounds + 1))
    assert (
        [line["round"] for line in layout.metric_lines(task.home)]
        == numbers
        == layout.checkpoint_rounds(task.home)
    )
    joined = collections.defaultdict(list)
    for number in numbers:
        path = layout.checkpoint(task.home, number)
        assert (state := decode_checkpoint(path.read_bytes())).keys() == public_part(state).keys()
        for device in json.loads(path.with_suffix(".cohort.json").read_bytes()):
            joined[device].append(number)
    assert all(np.diff(rounds).min(initial=GAP) >= GAP for rounds in joined.values())
    with contextlib.closing(LedgerFile(task.home)) as file:
        assert list(file.attendance(list(joined)).joined) == [len(rounds) for rounds in joined.values()]
    (entry,) = (account := read_account(task.home.parent)).tasks
    assert entry.rounds_done == numbers[-1]
    if entry.terms:
        assert np.isclose(
            account.spent(), task_builder.load_bundle(task.bundle).report.privacy.epsilon, rtol=1e-3
        )


def _results_applied(task: Task) -> int:
    """From the weights of the task that has no noise."""
    state = decode_checkpoint(layout.checkpoint(task.home, task.rounds_done()).read_bytes())
    return round(-float(trainable(weights_of(state))["trainable/0"].mean()) * GOAL / swarm.STEP)


async def _play(running: Running, bundles: pathlib.Path, scene: str) -> None:
    counts_results = scene in ("none", "gateway")
    tasks = [running.upload(bundles / name) for name in ("noised", "exact")[: 1 + counts_results]]
    swarms = [Swarm(running, task, renews_tokens=True, working_seconds=2) for task in tasks]
    async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as group:
        for each in swarms:
            await stack.enter_async_context(each.of(DEVICES))
        group.create_task(StatusCheck(running, tasks[0]).run())
        await until(lambda: all(task.rounds_done() >= 2 for task in tasks), 300)
        began = time.monotonic()
        await SCENES[scene](running)
        await until(lambda: all(each.done == DEVICES for each in swarms), _AWAY_SECONDS + 300)
        print(f"Every device has heard that it is done, {time.monotonic() - began:.0f} s after the fault")
    for task, each in zip(tasks, swarms, strict=True):
        _check_ledger(task)
        invited, taken = (sum(map(len, tickets.values())) for tickets in (each.tickets, each.taken))
        print(
            f"{task.rules.name}: {invited} invitations, {taken} results taken, {each.unanswered} requests unanswered"
        )
        assert not each.unanswered
        if counts_results:
            # A kill may lose the answer, though not the result.
            assert taken >= invited - (scene == "gateway") * GOAL
            assert task.rules.terms or _results_applied(task) == invited
    logs = "".join(
        path.read_text(errors="replace") for path in running.deployment.folder.glob("*/state/*.log")
    )
    # The start of every token, and of every device's name.
    assert "eyJ" not in logs and "device-" not in logs


def play(bundles: pathlib.Path, scene: str, folder: pathlib.Path) -> None:
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ["XDG_STATE_HOME"] = str(folder)
    try:
        with swarm.deployed(folder / "deployment", inviting_timeout=1, device_timeout=20) as running:
            asyncio.run(_play(running, bundles, scene))
    finally:
        print((folder / "deployment/root/state/watch.log").read_text())


def main(scenes: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        build(folder := pathlib.Path(name))
        for scene in scenes or SCENES:
            command = [sys.executable, "-m", "tools.outages", "--play", folder, scene, folder / scene]
            status = isolation.run_isolated(command, log := folder / f"{scene}.txt", 1200)
            print(f"## {scene}: {'FAILED' if status else 'passed'}\n{log.read_text()}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--play"]:
        play(pathlib.Path(sys.argv[2]), sys.argv[3], pathlib.Path(sys.argv[4]))
    else:
        main(sys.argv[1:])
