"""Sends many builds to `build_task serve`, and shows its memory."""

import argparse
import concurrent.futures
import contextlib
import functools
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import psutil
import requests

from task_builder.proto.service_pb2 import BuildTaskRequest, BuildTaskResponse
from task_builder.spec.text.reading import read_spec
from task_builder.support.storage.credentials import SERVE_TOKEN

BUILD_TASK = (sys.executable, "-c", "from task_builder.cli import main; main()")


def request_body(config: pathlib.Path, model: pathlib.Path, folder: str) -> bytes:
    request = BuildTaskRequest(task_config=read_spec(config).config)
    request.saved_model.uri = str(model)
    learning = request.task_config.federated_learning
    for name, block in learning.ListFields():
        for url in ("plan_url", "client_plan_url", "checkpoint_url"):
            setattr(block.artifact_building, url, f"{folder}/{name.name}/{url}")
    return request.SerializeToString()


def post_build(url: str, body: bytes) -> None:
    with requests.Session() as session:
        session.trust_env = False
        headers = {"Content-Type": "application/x-protobuf"}
        reply = session.post(f"{url}/taskbuilder/v1:build-artifacts", body, headers=headers, timeout=900)
    response = BuildTaskResponse.FromString(reply.content)
    if not response.HasField("task_group"):
        sys.exit(f"status {reply.status_code}: {response.error_info.error_message}")


def resident_mib(pid: int) -> tuple[float, float]:
    """Of the server, and of the fork server, which is its largest child."""
    server = psutil.Process(pid)
    return server.memory_info().rss / 2**20, max(
        child.memory_info().rss for child in server.children()
    ) / 2**20


@contextlib.contextmanager
def serving(model: pathlib.Path, folder: str, workers: int) -> Iterator[tuple[int, str]]:
    """Yields the server's process id and its URL."""
    os.environ.pop(SERVE_TOKEN, None)
    allowed = (f"--model_prefixes={model}", f"--artifact_prefixes={folder}")
    command = [*BUILD_TASK, "serve", "--port=0", f"--workers={workers}", *allowed]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield (
                server.pid,
                next(line.split()[-1] for line in server.stderr or () if line.startswith("Serving on")),
            )
        finally:
            server.terminate()
            server.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("config", "saved_model"):
        parser.add_argument(f"--{name}", type=lambda text: pathlib.Path(text).resolve(), required=True)
    parser.add_argument("--builds", type=int, default=30)
    parser.add_argument("--at_once", type=int, default=4)
    flags = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(flags.saved_model, folder, flags.at_once) as (server, url),
        concurrent.futures.ThreadPoolExecutor(flags.at_once) as threads,
    ):
        bodies = [request_body(flags.config, flags.saved_model, folder)] * flags.builds
        for count, _ in enumerate(threads.map(functools.partial(post_build, url), bodies), 1):
            if count == 1 or count % 5 == 0:
                memory = "server {:.1f} MiB, fork server {:.1f} MiB".format(*resident_mib(server))
                print(f"after {count:3} builds: {memory}", flush=True)


if __name__ == "__main__":
    main()
