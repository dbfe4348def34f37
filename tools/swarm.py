"""A whole deployment on this machine behind nginx, and light devices that upload a fixed small update to it.

Run whatever uses this through tools/isolation.py.
"""

import asyncio
import base64
import collections
import contextlib
import dataclasses
import json
import pathlib
import random
import ssl
import subprocess
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import aiohttp
import numpy as np
import psutil

import task_builder
from task_builder.runtime.device.manifest import MANIFEST, Manifest
from task_builder.runtime.server import layout
from task_builder.runtime.server.rules import Rules
from task_builder.targets.nvflare.deployment.contents import Contents
from task_builder.targets.nvflare.deployment.folder import read_topology
from task_builder.targets.nvflare.deployment.sign_in import SignIn
from task_builder.targets.nvflare.deployment.supervisor import Supervisor
from task_builder.targets.nvflare.job import settings

LEAVES = ("leaf-1", "leaf-2")
STEP = 1e-4  # Each device's update, in every coordinate.
_MOST_CONNECTIONS = 400


@dataclasses.dataclass(frozen=True)
class Task:
    bundle: pathlib.Path
    rules: Rules
    home: pathlib.Path  # The ledger's folder.

    def rounds_done(self) -> int:
        return layout.newest_checkpoint_round(self.home)


@dataclasses.dataclass(frozen=True)
class Running:
    deployment: task_builder.Deployment
    supervisor: Supervisor
    sign_in: SignIn

    def upload(self, bundle: pathlib.Path) -> Task:
        options = task_builder.UploadOptions(
            nvflare=self.deployment.admin_kit, allow_no_guarantee=True, allow_over_budget=True
        )
        task_builder.upload(bundle, options)
        rules = Rules.load(bundle / "edge/app/task")
        return Task(bundle, rules, layout.task_folder(self.deployment.folder / "root/state/tasks", rules))

    def processes(self, machine: str, service: str) -> list[psutil.Process]:
        """The service's own, and then those of its jobs."""
        with contextlib.suppress(KeyError, ValueError, psutil.Error):
            own, *others = psutil.Process(self.supervisor.watchdogs[machine, service].pid).children(
                recursive=True
            )
            return [own, *(each for each in others if "_process" in " ".join(each.cmdline()[:3]))]
        return []


@contextlib.contextmanager
def deployed(folder: pathlib.Path, **root: int) -> Iterator[Running]:
    """A root and two leaves, with no task yet. `root` has its settings."""
    deployment, stop = task_builder.deploy(folder), threading.Event()
    with (folder / "root/kit" / settings.FILE).open("a") as file:
        file.writelines(f"{name} = {value}\n" for name, value in root.items())
    supervisor = Supervisor(folder, print)
    (thread := threading.Thread(target=supervisor.run, args=(stop,))).start()
    command = [
        "nginx",
        "-p",
        str(folder / "balancer"),
        "-c",
        "nginx.conf",
        "-e",
        "stderr",
        "-g",
        "daemon off;",
    ]
    with subprocess.Popen(command) as nginx:
        try:
            log = folder / "root/state/watch.log"
            asyncio.run(until(lambda: log.exists() and "watching" in log.read_text(), 120))
            yield Running(
                deployment, supervisor, Contents(folder, read_topology(folder), renew=False).sign_in()
            )
        finally:
            stop.set()
            nginx.terminate()
            thread.join()


async def until(condition: Callable[[], object], seconds: float) -> None:
    async with asyncio.timeout(seconds):
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.1)


@dataclasses.dataclass
class Swarm:
    running: Running
    task: Task
    phases: tuple[str, ...] = ("training",)
    renews_tokens: bool = False  # For each request.
    working_seconds: float = 0.0
    vanishing: float = 0.0  # The chance that an invited device never reports.
    polls: int = 0
    unanswered: int = 0  # Requests that got no answer in the protocol.
    done: int = 0  # Devices that have heard that the task is.
    # For each training round: the device that got each ticket, and the tickets whose results were taken.
    tickets: dict[int, dict[str, int]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    taken: dict[int, set[str]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))

    @contextlib.asynccontextmanager
    async def of(self, devices: int) -> AsyncIterator[None]:
        """The devices run for as long as the block does."""
        self._uploads = {}
        for path in (self.task.bundle / "litert" / phase / MANIFEST for phase in self.task.rules.phases):
            form = Manifest.from_json(path.read_bytes()).upload
            parts = {p.name: np.full(p.shape, STEP * ("model_update" in p.name)) for p in form.parts}
            self._uploads[path.parent.name] = base64.b64encode(form.pack(parts).tobytes()).decode()
        # They share their connections, or TLS handshakes would take this machine's processors from the servers.
        tls = ssl.create_default_context(cafile=self.running.deployment.certificate)
        connector = aiohttp.TCPConnector(limit=_MOST_CONNECTIONS, ssl=tls)
        async with (
            aiohttp.ClientSession(self.running.deployment.url, connector=connector) as self._session,
            asyncio.TaskGroup() as group,
        ):
            tasks = [group.create_task(self._device(number, devices)) for number in range(devices)]
            yield
            for task in tasks:
                task.cancel()

    async def _device(self, number: int, devices: int) -> None:
        chance, job_id, token = random.Random(number), None, ""

        async def post(route: str, **fields: Any) -> Any:
            nonlocal token
            if self.renews_tokens or not token:
                token = self.running.sign_in.token(f"device-{number}")
            headers = {"Authorization": f"Bearer {token}"}
            async with self._session.post(f"/{route}", data=json.dumps(fields), headers=headers) as response:
                return await response.json()

        await asyncio.sleep(chance.uniform(0, devices / 400))
        while True:
            try:
                self.polls += 1
                if job_id is None:
                    answer = await post("job", job_name=self.task.rules.name)
                    job_id = answer.get("job_id")
                else:
                    answer = await post("task", job_id=job_id, phases=self.phases)
                    job_id = None if answer["status"] == "NO_JOB" else job_id
                if (ticket := answer.get("task_id")) and random.Random(ticket).random() < self.vanishing:
                    answer = {"status": "RETRY", "retry_wait": 3}
                elif ticket:
                    phase, data = answer["task_name"], answer["task_data"]
                    number_of_round = data["round"] if phase == "training" else 0
                    self.tickets[number_of_round][ticket] = number
                    async with self._session.get(f"/{data['broadcast']}") as response:
                        await response.read()
                    await asyncio.sleep(chance.uniform(0, self.working_seconds))
                    answer = await post("result", task_id=ticket, result={"upload": self._uploads[phase]})
                    if answer["status"] == "OK":
                        self.taken[number_of_round].add(ticket)
                assert answer["status"] != "ERROR", answer
            except (aiohttp.ClientError, OSError):
                self.unanswered, answer = self.unanswered + 1, {}
            if answer.get("status") == "DONE":
                self.done += 1
                return
            await asyncio.sleep(answer.get("retry_wait", 1) * chance.uniform(1, 1.2))
