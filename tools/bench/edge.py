"""The rows that load a deployment: nginx with TLS, a root and two leaves. They run isolated."""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import pathlib
import statistics
import time
import urllib.parse
from collections.abc import AsyncIterator, Iterator

import psutil

import task_builder
from task_builder.runtime.edge.gateway import GatewaySettings
from tools import swarm
from tools.bench.timing import Row

DEVICES, COHORT, ROUNDS = 50_000, 200, 10
_SPEC = """
population_name: "{name}"
mode: TRAINING_ONLY
policies {{
  min_separation_policy {{ minimum_separation: 10 }}
  model_release_policy {{ num_max_training_rounds: {rounds} }}
}}
federated_learning {{ learning_process {{ runtime_config {{ report_goal: {goal} }} }} }}
differential_privacy {{ type: BLT clip_norm: 1 }}
"""
_SERVED = 2 * GatewaySettings.polls_a_second  # By one leaf, in a second.
_FLOOD_CONNECTIONS, _FLOODED_ROUNDS = 40, 10


def edge(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    def built(model: str, rounds: int, goal: int) -> pathlib.Path:
        (spec := folder / "edge.textproto").write_text(_SPEC.format(name=model, rounds=rounds, goal=goal))
        options, place = task_builder.Options(targets=["edge"]), folder / f"edge_{model}"
        return task_builder.build(spec, options, model=folder / f"{model}.keras", output_dir=place).path

    os.environ["XDG_STATE_HOME"] = str(folder)
    large, small = built("5M", 1, 10), built("cnn", 1000, COHORT)
    with swarm.deployed(folder / "deployment") as running:
        yield asyncio.run(_large_model(running, running.upload(large)))
        yield from asyncio.run(_many_devices(running, running.upload(small)))


def _at_leaves(running: swarm.Running) -> list[psutil.Process]:
    """Each gateway, and each job's process."""
    jobs = (job for leaf in swarm.LEAVES for job in running.processes(leaf, "nvflare")[1:])
    return [*(running.processes(leaf, "gateway")[0] for leaf in swarm.LEAVES), *jobs]


def _resident_mib(running: swarm.Running) -> list[float]:
    found = []
    for process in (*_at_leaves(running), *running.processes("root", "nvflare")[1:]):
        with contextlib.suppress(psutil.Error):  # Its job has ended.
            found.append(process.memory_info().rss / 2**20)
    return found


async def _begun(running: swarm.Running, task: swarm.Task) -> None:
    logs = [running.deployment.folder / leaf / "state/gateway.log" for leaf in swarm.LEAVES]
    await swarm.until(lambda: all(f"{task.rules.name} is served" in log.read_text() for log in logs), 300)


async def _many_devices(running: swarm.Running, task: swarm.Task) -> list[Row]:
    await _begun(running, task)
    devices = swarm.Swarm(running, task, phases=())

    def leaves_cpu() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in _at_leaves(running))

    async def seconds_for(rounds: int) -> list[float]:
        """Each one's. A round with a missing result waits out its deadline, which would swamp a mean."""
        times, first = [time.monotonic()], task.rounds_done() + 1
        for number in range(first, first + rounds):
            await swarm.until(functools.partial(has_done, number), 600)
            times.append(time.monotonic())
        return [end - start for start, end in itertools.pairwise(times)]

    def has_done(rounds: int) -> bool:
        return task.rounds_done() >= rounds

    async with devices.of(DEVICES):
        # While they join, the gateways shed most polls. That would flatter a poll's cost, and slow the rounds.
        async with asyncio.timeout(900):
            while True:
                cpu, polls = leaves_cpu(), devices.polls
                await asyncio.sleep(10)
                if polls > 2 * DEVICES and devices.polls - polls < 10 * len(swarm.LEAVES) * _SERVED * 0.75:
                    break
        poll = (leaves_cpu() - cpu) / (devices.polls - polls)
        devices.phases = ("training",)
        seconds = await seconds_for(2)
        early = _resident_mib(running)
        seconds += await seconds_for(ROUNDS - 2)
        late, each_round = _resident_mib(running), statistics.median(seconds)
        async with _flood(running, task) as answered:
            flooded = await seconds_for(_FLOODED_ROUNDS)
        peak = max(_resident_mib(running))

    growth, load = sum(late) / sum(early) - 1, answered[0] / sum(flooded) / len(swarm.LEAVES) / _SERVED
    usual, slowdown = f"{each_round:.2g} s a round", statistics.median(flooded) / each_round
    return [
        Row(
            "A leaf's CPU time for an idle poll",
            f"{1000 * poll:.2g} ms",
            "",
            "",
            "< 5 ms",
            poll < 0.005,
            late[0],
        ),
        Row(
            f"{ROUNDS} edge rounds of {COHORT}, with {DEVICES:,} devices",
            f"{usual}, and at most {max(seconds):.3g}",
            "",
            f"{growth:+.1%} memory after round 2",
            "flat memory",
            growth < 0.05,
            max(late),
        ),
        Row(
            f"The same under a flood of {load:.1f}× the polls that a leaf serves",
            f"{statistics.median(flooded):.2g} s a round, and at most {max(flooded):.3g}",
            usual,
            f"{slowdown:.1f}×",
            "≤ 3× at 5×",
            load >= 4.8 and slowdown <= 3,
            peak,
        ),
    ]


@contextlib.asynccontextmanager
async def _flood(running: swarm.Running, task: swarm.Task) -> AsyncIterator[list[int]]:
    """Signed polls that ignore every retry time, at five times the rate that is served. Gives the count of answers.

    They go straight to the gateways, so that those shed them, and not nginx.
    """
    answered, body = [0], json.dumps({"job_name": task.rules.name})
    head = f"POST /job HTTP/1.1\r\nHost: leaf\r\nAuthorization: Bearer {running.sign_in.token('flood')}\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()

    async def count(reader: asyncio.StreamReader) -> None:
        while data := await reader.read(1 << 16):
            answered[0] += data.count(b"HTTP/1.1 ")

    async def pester(url: str) -> None:
        """It does not wait for answers, or a slow leaf would slow the flood."""
        place = urllib.parse.urlsplit(url)
        reader, writer = await asyncio.open_connection(place.hostname, place.port)
        with contextlib.closing(writer):
            tasks.append(group.create_task(count(reader)))
            due = time.monotonic()
            while True:
                writer.write(request)
                await writer.drain()
                due += _FLOOD_CONNECTIONS / (5 * _SERVED)
                await asyncio.sleep(due - time.monotonic())

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(pester(url)) for url in running.deployment.leaf_urls * _FLOOD_CONNECTIONS]
        yield answered
        for each in tasks:
            each.cancel()


async def _large_model(running: swarm.Running, task: swarm.Task) -> Row:
    await _begun(running, task)
    began, peaks = time.monotonic(), [0.0]

    def is_done() -> bool:
        peaks.extend(_resident_mib(running))
        return task.rounds_done() > 0

    async with swarm.Swarm(running, task).of(13):
        await swarm.until(is_done, 600)
    seconds = time.monotonic() - began
    await swarm.until(lambda: not running.processes("root", "nvflare")[1:], 120)
    name = "An edge round of 10 devices with a 20 MB model"
    return Row(name, f"{seconds:.2g} s", "", "", "it finishes", True, max(peaks))
