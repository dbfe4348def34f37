"""A real NVFlare on this machine: a server and its clients, each a process of its own."""

import contextlib
import os
import pathlib
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping

from nvflare.fuel.flare_api.flare_api import Session, new_secure_session

from task_builder.support.diagnostics import TaskBuilderError
from task_builder.targets.nvflare.deployment import watchdog
from task_builder.targets.nvflare.deployment.kits import (
    nvflare_command,
    place_stores,
    provision,
    require_plain_path,
)
from task_builder.targets.nvflare.deployment.topology import LOCALHOST, LOOPBACK

SERVER = LOCALHOST
ADMIN = "admin@rehearsal.invalid"
Environment = Mapping[str, str]

COMPLETED = "FINISHED:COMPLETED"
_START_SECONDS = 300
_POLL_SECONDS = 0.2


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:  # All are held at once, so that they differ.
        listeners = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def has_ended(status: str) -> bool:
    return status.startswith("FINISHED")


@contextlib.contextmanager
def local_cluster(
    folder: pathlib.Path,
    server: Environment,
    clients: Mapping[str, Environment],
    logs: pathlib.Path | None = None,
) -> Iterator["Cluster"]:
    """Gives a cluster whose clients have all connected. Each participant's variables add to this process's.

    No process outlives the block, or this process. The folder stays, with the kits and, by default, the logs.
    """
    cluster = Cluster(folder, server, clients, logs or folder)
    try:
        cluster.start(SERVER)  # A client that starts before its server may never connect.
        cluster.start(*clients)
        yield cluster
    finally:
        cluster.kill(SERVER, *clients)


class Cluster:
    """Participants go by their names: `SERVER`, or a client's."""

    def __init__(
        self,
        folder: pathlib.Path,
        server: Environment,
        clients: Mapping[str, Environment],
        logs: pathlib.Path,
    ) -> None:
        folder, self._logs = folder.absolute(), logs
        require_plain_path(str(folder), "set TMPDIR to another folder")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds private keys.
        logs.mkdir(mode=0o700, exist_ok=True)
        self._kits = provision(folder, SERVER, free_ports(1)[0], clients, [ADMIN])
        place_stores(self.workspace(SERVER), folder)
        self._environments = {SERVER: server, **clients}
        self._watchdogs: dict[str, subprocess.Popen[bytes]] = {}
        self._session: Session | None = None

    @property
    def admin_kit(self) -> pathlib.Path:
        return self._kits / ADMIN

    def workspace(self, name: str) -> pathlib.Path:
        return self._kits / name

    def log(self, name: str) -> pathlib.Path:
        """All that a participant and its jobs have printed."""
        return self._logs / f"{name}.log"

    def submit(self, job: pathlib.Path) -> str:
        """Returns the job's id. NVFlare signs the folder that it is given in place, so it gets a copy."""
        with tempfile.TemporaryDirectory(dir=self._kits) as folder:
            return self._admin().submit_job(shutil.copytree(job, os.path.join(folder, "job")))

    def status(self, job_id: str) -> str:
        """NVFlare's word for it, such as RUNNING or FINISHED:COMPLETED."""
        return self._admin().get_job_status(job_id)

    def failure(self, job_id: str) -> str:
        """The reason that a job gave for stopping, if it gave one. NVFlare keeps that only in the log."""
        log = self.log(SERVER).read_text(encoding="utf-8", errors="replace")
        found = re.search(rf"run={re.escape(job_id)}.*FATAL_SYSTEM_ERROR received: ([^\n\x1b]*)", log)
        return found[1] if found else ""

    def start(self, *names: str) -> None:
        """Starts the server, or some clients, for the first time or after `kill`. Returns once they are up."""
        earlier = {name: self._starts_logged(name) for name in names}
        for name in names:
            self._launch(name)
        self._wait_until(lambda: all(self._starts_logged(name) > earlier[name] for name in names))
        # They come back by themselves.
        if SERVER in names and (clients := self._watchdogs.keys() - {SERVER}):
            self._wait_until(lambda: clients <= {c.name for c in self._admin().get_connected_client_list()})

    def kill(self, *names: str) -> None:
        """Sends SIGKILL to the participants and their jobs, and returns once all are gone."""
        for process in [self._watchdogs.pop(name) for name in names if name in self._watchdogs]:
            process.communicate()  # Closes its input, and waits.
        if SERVER in names and self._session:
            self._session.api.close()  # The session's own close() would wait for the server's answer.
            self._session = None

    def check_running(self) -> None:
        """Fails if a participant has ended without `kill`."""
        for name, process in self._watchdogs.items():
            if process.poll() is not None:
                who = "server" if name == SERVER else f"client {name}"
                raise TaskBuilderError.of(f"NVFlare's {who} has stopped", f"see {self.log(name)}")

    def _launch(self, name: str) -> None:
        command = nvflare_command(self.workspace(name))
        with self.log(name).open("ab") as log:
            self._watchdogs[name] = subprocess.Popen(
                [sys.executable, "-P", watchdog.__file__, *command],
                cwd=self.workspace(name),
                env={**os.environ, "FL_LOG_LEVEL": "", **self._environments[name]},  # `start` reads the log.
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for this process, which then ends the others.
            )

    def _admin(self) -> Session:
        if not self._session:
            self._session = new_secure_session(ADMIN, str(self.admin_kit), timeout=_START_SECONDS)
        return self._session

    def _wait_until(self, is_up: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not is_up():
            self.check_running()
            if time.monotonic() > deadline:
                message = f"NVFlare did not start within {_START_SECONDS} seconds"
                raise TaskBuilderError.of(message, f"see the logs in {self._logs}")
            time.sleep(_POLL_SECONDS)

    def _starts_logged(self, name: str) -> int:
        """The server lists a killed client as connected for a minute, so only the logs tell who is up."""
        self.log(name).touch()
        sign = b"Server started" if name == SERVER else b"Successfully registered client"
        return self.log(name).read_bytes().count(sign)
