"""The rows that load an edge job on a real NVFlare, with a root and two leaves. They run isolated."""

import asyncio
import contextlib
import json
import pathlib
import time
from collections.abc import AsyncIterator, Iterator

import psutil

import task_builder
from task_builder.local.rehearse.cluster import LOOPBACK, has_ended
from task_builder.runtime.edge.gateway import GatewaySettings
from tools import swarm
from tools.bench.timing import Row

DEVICES, COHORT, ROUNDS = 5000, 200, 10
_SPEC = """
population_name: "{name}"
policies {{
  min_separation_policy {{ minimum_separation: 10 }}
  model_release_policy {{ num_max_training_rounds: {rounds} }}
}}
federated_learning {{ learning_process {{ runtime_config {{ report_goal: {goal} }} }} }}
differential_privacy {{ type: BLT clip_norm: 1 }}
"""
_SERVED = 2 * GatewaySettings.polls_a_second  # By one leaf, in a second.
_FLOOD_CONNECTIONS, _FLOODED_ROUNDS = 40, 3


def edge(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    def deployed(model: str, rounds: int, goal: int) -> contextlib.AbstractContextManager[swarm.Deployment]:
        (spec := folder / "edge.textproto").write_text(_SPEC.format(name=model, rounds=rounds, goal=goal))
        options, place = task_builder.Options(targets=["edge"]), folder / f"edge_{model}"
        bundle = task_builder.build(
            spec, options, model=folder / f"{model}.keras", output_dir=place / "bundle"
        )
        return swarm.deployed(bundle.path, place, {})

    with deployed("cnn", 1000, COHORT) as deployment:
        yield from asyncio.run(_many_devices(deployment))
    with deployed("5M", 1, 10) as deployment:
        yield asyncio.run(_large_model(deployment))


def _job_processes() -> list[psutil.Process]:
    """The leaves' first."""
    found = psutil.Process().children(recursive=True)
    return [
        p for kind in ("worker_process", "runner_process") for p in found if kind in " ".join(p.cmdline()[:3])
    ]


def _resident_mib() -> list[float]:
    return [process.memory_info().rss / 2**20 for process in _job_processes()]


def _has_begun(deployment: swarm.Deployment) -> bool:
    return all("serving devices" in deployment.cluster.log(leaf).read_text() for leaf in swarm.LEAVES)


async def _many_devices(deployment: swarm.Deployment) -> list[Row]:
    deployment.cluster.submit(deployment.job)
    await deployment.until(lambda: _has_begun(deployment), 300)
    devices = swarm.Swarm(deployment, phases=())

    def leaves_cpu() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in _job_processes()[: len(swarm.LEAVES)])

    async def seconds_for(rounds: int) -> float:
        began, last = time.monotonic(), deployment.rounds_done() + rounds
        await deployment.until(lambda: deployment.rounds_done() >= last, 600)
        return time.monotonic() - began

    async with devices.of(DEVICES):
        await asyncio.sleep(20)
        cpu, polls = leaves_cpu(), devices.polls
        await asyncio.sleep(20)
        poll = (leaves_cpu() - cpu) / (devices.polls - polls)
        devices.phases = ("training",)
        seconds = await seconds_for(2)
        early = _resident_mib()
        seconds += await seconds_for(ROUNDS - 2)
        late = _resident_mib()
        async with _flood(deployment) as sent:
            flooded = await seconds_for(_FLOODED_ROUNDS)
        peak = max(_resident_mib())

    growth, load = sum(late) / sum(early) - 1, sent[0] / flooded / len(swarm.LEAVES) / _SERVED
    usual = f"{seconds / ROUNDS:.2g} s a round"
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
            usual,
            "",
            f"{growth:+.1%} memory after round 2",
            "flat memory",
            growth < 0.05,
            max(late),
        ),
        Row(
            "The same under a flood of polls",
            f"{flooded / _FLOODED_ROUNDS:.2g} s a round",
            usual,
            f"{load:.1f}× what a leaf serves",
            "rounds go on at 5×",
            load >= 4.9,
            peak,
        ),
    ]


@contextlib.asynccontextmanager
async def _flood(deployment: swarm.Deployment) -> AsyncIterator[list[int]]:
    """Signed polls that ignore every retry time, at five times the rate that is served. Gives their count."""
    sent, body = [0], json.dumps({"job_name": deployment.population})
    head = f"POST /job HTTP/1.1\r\nHost: leaf\r\nAuthorization: Bearer {deployment.token('flood')}\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()

    async def discard(reader: asyncio.StreamReader) -> None:
        while await reader.read(1 << 16):
            pass

    async def pester(port: int) -> None:
        """It does not wait for answers, or a slow leaf would slow the flood."""
        reader, writer = await asyncio.open_connection(LOOPBACK, port)
        with contextlib.closing(writer):
            tasks.append(group.create_task(discard(reader)))
            due = time.monotonic()
            while True:
                writer.write(request)
                await writer.drain()
                sent[0] += 1
                due += _FLOOD_CONNECTIONS / (5 * _SERVED)
                await asyncio.sleep(due - time.monotonic())

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(pester(port)) for port in deployment.ports * _FLOOD_CONNECTIONS]
        yield sent
        for task in tasks:
            task.cancel()


async def _large_model(deployment: swarm.Deployment) -> Row:
    job = deployment.cluster.submit(deployment.job)
    await deployment.until(lambda: _has_begun(deployment), 300)
    began, peaks = time.monotonic(), [0.0]

    def is_done() -> bool:
        peaks.extend(_resident_mib())
        return deployment.rounds_done() > 0

    async with swarm.Swarm(deployment).of(13):
        await deployment.until(is_done, 600)
    seconds = time.monotonic() - began
    await deployment.until(lambda: has_ended(deployment.cluster.status(job)), 120)
    return Row(
        "An edge round of 10 devices with a 20 MB model",
        f"{seconds:.2g} s",
        "",
        "",
        "it finishes",
        True,
        max(peaks),
    )
