"""Runs all of a deployment on this machine, and starts each service again when it ends, as systemd would."""

import os
import pathlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from task_builder.targets.nvflare.deployment import services, watchdog
from task_builder.targets.nvflare.deployment.folder import read_topology
from task_builder.targets.nvflare.deployment.topology import CODE, STATE

_RESTART_SECONDS = 2


def log_of(folder: pathlib.Path, machine: str, service: str) -> pathlib.Path:
    return folder / machine / STATE / f"{service}.log"


class Supervisor:
    """No process outlives `run`, or this process."""

    def __init__(self, folder: pathlib.Path, notify: Callable[[str], None]) -> None:
        self._folder, self._notify = folder.absolute(), notify
        self.watchdogs: dict[tuple[str, str], subprocess.Popen[bytes]] = {}  # By machine and service.
        self.not_before: dict[tuple[str, str], float] = {}

    def run(self, stop: threading.Event) -> None:
        try:
            while not stop.is_set():
                for machine in read_topology(self._folder).machines():  # Another `deploy` may add one.
                    for service in machine.services:
                        self._keep_up(machine.name, service)
                stop.wait(0.5)
        finally:
            for process in self.watchdogs.values():
                process.communicate()  # Closes its input, and waits.

    def _keep_up(self, machine: str, service: str) -> None:
        key, log = (machine, service), log_of(self._folder, machine, service)
        if (process := self.watchdogs.get(key)) and process.poll() is not None:
            self.watchdogs.pop(key).communicate()
            self.not_before[key] = max(self.not_before.get(key, 0), time.monotonic() + _RESTART_SECONDS)
            self._notify(f"The {service} service of {machine} has ended, and will start again. See {log}")
        if key in self.watchdogs or time.monotonic() < self.not_before.get(key, 0):
            return
        home = self._folder / machine
        log.parent.mkdir(mode=0o700, exist_ok=True)
        with log.open("ab") as output:
            command = [sys.executable, "-P", "-m", services.__name__, str(home), service]
            self.watchdogs[key] = subprocess.Popen(
                [sys.executable, "-P", watchdog.__file__, *command],
                env={**os.environ, "PYTHONPATH": str(home / CODE)},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for this process, which then ends the others.
            )
