"""Sends many builds to `build_task serve`, and shows its memory and a warm build's time beside a cold one's."""

import argparse
import concurrent.futures
import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time

import requests

from task_builder.proto.service_pb2 import BuildTaskRequest, BuildTaskResponse
from task_builder.spec.reading import read_spec
from task_builder.storage.credentials import SERVE_TOKEN

BUILD_TASK = (sys.executable, "-c", "from task_builder.cli import main; main()")


def request_body(config: pathlib.Path, model: pathlib.Path, folder: str) -> bytes:
    request = BuildTaskRequest(task_config=read_spec(config).config)
    request.saved_model.uri = str(model)
    learning = request.task_config.federated_learning
    for name, block in learning.ListFields():
        for url in ("plan_url", "client_plan_url", "checkpoint_url"):
            setattr(block.artifact_building, url, f"{folder}/{name.name}/{url}")
    return request.SerializeToString()


def timed_build(url: str, body: bytes) -> float:
    started = time.monotonic()
    with requests.Session() as session:
        session.trust_env = False
        headers = {"Content-Type": "application/x-protobuf"}
        reply = session.post(f"{url}/taskbuilder/v1:build-artifacts", body, headers=headers, timeout=900)
    response = BuildTaskResponse.FromString(reply.content)
    if not response.HasField("task_group"):
        sys.exit(f"status {reply.status_code}: {response.error_info.error_message}")
    return time.monotonic() - started


def status_of(pid: int | str, name: str) -> int:
    try:
        found = re.search(rf"^{name}:\s+(\d+)", pathlib.Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0


def memory(server: int) -> str:
    template = next(pid for pid in os.listdir("/proc") if pid.isdigit() and status_of(pid, "PPid") == server)
    return "server {:.1f} MiB, template {:.1f} MiB".format(
        *(status_of(p, "VmRSS") / 1024 for p in (server, template))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("config", "saved_model"):
        parser.add_argument(f"--{name}", type=lambda text: pathlib.Path(text).resolve(), required=True)
    parser.add_argument("--builds", type=int, default=30)
    parser.add_argument("--at_once", type=int, default=4)
    flags = parser.parse_args()
    os.environ.pop(SERVE_TOKEN, None)
    with tempfile.TemporaryDirectory() as folder:
        body = request_body(flags.config, flags.saved_model, folder)
        allowed = (f"--model_prefixes={flags.saved_model}", f"--artifact_prefixes={folder}")
        command = [*BUILD_TASK, "serve", "--port=0", f"--workers={flags.at_once}", *allowed]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = next(line.split()[-1] for line in server.stderr or () if line.startswith("Serving on"))
                with concurrent.futures.ThreadPoolExecutor(flags.at_once) as threads:
                    for count, _ in enumerate(
                        threads.map(timed_build, [url] * flags.builds, [body] * flags.builds), 1
                    ):
                        if count == 1 or count % 5 == 0:
                            print(f"after {count:3} builds: {memory(server.pid)}", flush=True)
                compare_with_cold(url, body, flags, folder)
            finally:
                server.terminate()
                server.communicate()


def compare_with_cold(url: str, body: bytes, flags: argparse.Namespace, folder: str) -> None:
    inputs = (f"--config={flags.config}", f"--saved_model={flags.saved_model}", f"--output_dir={folder}/cold")
    warm, cold = [], []
    for _ in range(3):  # In turns, so that other work on the machine slows both alike.
        warm.append(timed_build(url, body))
        started = time.monotonic()
        subprocess.run([*BUILD_TASK, *inputs], check=True, capture_output=True)
        cold.append(time.monotonic() - started)
    warm_time, cold_time = statistics.median(warm), statistics.median(cold)
    print(f"warm {warm_time:.1f} s, cold {cold_time:.1f} s: {warm_time / cold_time:.2f}×")


if __name__ == "__main__":
    main()
