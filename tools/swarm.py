"""Light devices for an edge job on a local NVFlare. They speak the protocol, and upload a fixed small update.

Run whatever uses this through tools/isolation.py.
"""

import asyncio
import base64
import contextlib
import dataclasses
import json
import pathlib
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

import aiohttp
import jwt
import numpy as np
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from task_builder.local.rehearse.cluster import LOOPBACK, Cluster, free_ports, local_cluster
from task_builder.runtime.device.manifest import MANIFEST, Manifest
from task_builder.runtime.server.rules import Rules
from task_builder.targets.nvflare.job import settings

LEAVES = ("leaf-1", "leaf-2")
STEP = 1e-4  # Each device's update, in every coordinate.
_MOST_CONNECTIONS = 200


@dataclasses.dataclass
class Deployment:
    cluster: Cluster
    job: pathlib.Path
    population: str
    home: pathlib.Path  # The ledger's folder.
    ports: list[int]
    key: ec.EllipticCurvePrivateKey

    def token(self, device: str) -> str:
        return jwt.encode(
            {"sub": device, "aud": self.population, "exp": int(time.time()) + 86400}, self.key, "ES256"
        )

    def rounds_done(self) -> int:
        return len(list(self.home.glob("round_*.ckp")))

    async def until(self, condition: Callable[[], object], seconds: float) -> None:
        async with asyncio.timeout(seconds):
            while not await asyncio.to_thread(condition):
                await asyncio.sleep(0.1)


@contextlib.contextmanager
def deployed(bundle: pathlib.Path, folder: pathlib.Path, server: Mapping[str, str]) -> Iterator[Deployment]:
    """A root and two leaves, with no job submitted yet."""
    key, ports = ec.generate_private_key(ec.SECP256R1()), free_ports(len(LEAVES))
    folder.mkdir(parents=True, exist_ok=True)
    forms = (serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    (folder / "key.pem").write_bytes(key.public_key().public_bytes(*forms))
    leaves = {
        name: {settings.EDGE_PORT: str(port), settings.EDGE_KEY: str(folder / "key.pem")}
        for name, port in zip(LEAVES, ports, strict=True)
    }
    rules = Rules.load(bundle / "edge/app/task")
    with local_cluster(
        folder / "nvflare", {settings.SERVER_DIR: str(folder / "ledger"), **server}, leaves
    ) as cluster:
        yield Deployment(
            cluster, bundle / "edge", rules.name, folder / "ledger" / rules.name / rules.identity, ports, key
        )


@dataclasses.dataclass
class Swarm:
    deployment: Deployment
    vanishing: float = 0.0  # The chance that an invited device never reports.
    phases: tuple[str, ...] = ("training",)
    polls: int = 0
    vanished: int = 0
    reported: list[tuple[int, int]] = dataclasses.field(
        default_factory=list
    )  # Each training round and device.

    @contextlib.asynccontextmanager
    async def of(self, devices: int) -> AsyncIterator[None]:
        """The devices run for as long as the block does."""
        self._uploads = {}
        for path in self.deployment.job.glob(f"app/task/litert/*/{MANIFEST}"):
            form = Manifest.from_json(path.read_bytes()).upload
            parts = {p.name: np.full(p.shape, STEP * ("model_update" in p.name)) for p in form.parts}
            self._uploads[path.parent.name] = base64.b64encode(form.pack(parts).tobytes()).decode()
        # A connection for each request, as devices that poll seldom have.
        connector = aiohttp.TCPConnector(limit=_MOST_CONNECTIONS, force_close=True)
        async with aiohttp.ClientSession(connector=connector) as self._session, asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._device(number, devices)) for number in range(devices)]
            yield
            for task in tasks:
                task.cancel()

    async def _device(self, number: int, devices: int) -> None:
        headers = {"Authorization": f"Bearer {self.deployment.token(f'device-{number}')}"}
        leaf, chance, job_id, dropped = number, random.Random(number), None, None

        async def post(route: str, **fields: Any) -> Any:
            async with self._session.post(
                f"{url}/{route}", data=json.dumps(fields), headers=headers
            ) as response:
                return await response.json()

        await asyncio.sleep(chance.uniform(0, devices / 400))
        while True:
            url = f"http://{LOOPBACK}:{self.deployment.ports[leaf % len(LEAVES)]}"
            try:
                self.polls += 1
                if job_id is None:
                    answer = await post("job", job_name=self.deployment.population)
                    job_id = answer.get("job_id")
                else:
                    answer = await post("task", job_id=job_id, phases=self.phases)
                    job_id = None if answer["status"] == "NO_JOB" else job_id
                if "task_id" in answer and (answer["task_id"] == dropped or chance.random() < self.vanishing):
                    self.vanished += answer["task_id"] != dropped
                    dropped, answer = answer["task_id"], {"retry_wait": 5}
                elif "task_id" in answer:
                    if answer["task_name"] == "training":
                        self.reported.append((answer["task_data"]["round"], number))
                    async with self._session.get(f"{url}/{answer['task_data']['broadcast']}") as response:
                        await response.read()
                    result = {"upload": self._uploads[answer["task_name"]]}
                    answer = await post("result", task_id=answer["task_id"], result=result)
            except (aiohttp.ClientError, OSError):  # A load balancer would send it to the other leaf.
                leaf, answer = leaf + 1, {}
            await asyncio.sleep(answer.get("retry_wait", 1) * chance.uniform(1, 1.2))
