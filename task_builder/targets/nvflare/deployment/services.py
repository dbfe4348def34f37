"""The services of a deployment. As a program, it takes a machine's folder and a service's name, and runs that."""

import functools
import json
import logging
import os
import pathlib
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from task_builder.runtime.edge.gateway import open_gateway
from task_builder.runtime.server.errors import JobError
from task_builder.support.diagnostics import TaskBuilderError
from task_builder.targets.nvflare.admin.kit import AdminKit, read_kit
from task_builder.targets.nvflare.admin.watching import Watcher
from task_builder.targets.nvflare.deployment.kits import nvflare_command, place_stores
from task_builder.targets.nvflare.deployment.metrics import collect_gateway, collect_watch, metrics_server
from task_builder.targets.nvflare.deployment.topology import ADMIN, CODE, KIT, STATE
from task_builder.targets.nvflare.job.gateway_settings import bound, gateway_settings
from task_builder.targets.nvflare.job.settings import FILE, Settings

_log = logging.getLogger(__name__)


def run_gateway(own: Settings, stop: threading.Event) -> None:
    if not own.edge_dir:
        raise JobError(f"{FILE} has no edge_dir, through which the gateway finds the jobs")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    settings = gateway_settings(own, own.edge_dir)
    with (
        open_gateway(settings, bound(settings)) as gateway,
        metrics_server(
            own.metrics_host, own.metrics_port, functools.partial(collect_gateway, gateway), lambda: True
        ),
    ):
        _log.info(f"serving devices on {settings.host}, port {settings.port}")
        stop.wait()


def run_watch(
    kit: AdminKit, host: str, port: int | None, notify: Callable[[str], None], stop: threading.Event
) -> None:
    watcher = Watcher(kit, notify)
    with metrics_server(host, port, functools.partial(collect_watch, watcher), lambda: watcher.is_connected):
        watcher.run(stop)


def _become_nvflare(machine: pathlib.Path) -> None:
    kit = machine / KIT
    if (client := kit / "startup/fed_client.json").exists():
        _wait_for(json.loads(client.read_bytes())["servers"][0]["service"]["target"])
    else:
        place_stores(kit, machine / STATE)
    # A job runs the code that it carries. NVFlare would hold one for 900 s, for the goodbye of a client that is down.
    paths = [
        path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != str(machine / CODE)
    ]
    environment = {
        "NVFLARE_CLIENT_OUTCOME_WAIT_TIMEOUT": "15",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
    }
    os.chdir(kit)
    os.execve(sys.executable, nvflare_command(kit), environment)


def _wait_for(server: str) -> None:
    """A client that starts before its server may never connect."""
    host, _, port = server.rpartition(":")
    for tries in range(sys.maxsize):
        try:
            return socket.create_connection((host, int(port)), 10).close()
        except OSError as failure:
            if not tries % 60:
                _log.info(f"waiting for the root at {server}: {failure}")
            time.sleep(1)


def main(machine: pathlib.Path, service: str) -> None:
    os.umask(0o077)
    (handler := logging.StreamHandler()).setFormatter(
        logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    for log in (_log, logging.getLogger("task_builder.runtime")):
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
    own, stop = Settings.load(machine / KIT), threading.Event()  # A bad setting shows now, and not in a job.
    if service == "nvflare":
        _become_nvflare(machine)
    elif service == "gateway":
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        run_gateway(own, stop)
    else:
        run_watch(read_kit(machine / ADMIN), own.metrics_host, own.metrics_port, _log.info, stop)


if __name__ == "__main__":
    try:
        main(pathlib.Path(sys.argv[1]).absolute(), sys.argv[2])
    except (JobError, TaskBuilderError) as failure:
        sys.exit(str(failure))
