"""A real NVFlare on this machine: a server and its clients, each a process of its own."""

import contextlib
import json
import logging
import os
import pathlib
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from nvflare.fuel.flare_api.flare_api import Session, new_secure_session
from nvflare.lighter.constants import CtxKey
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.signature import SignatureBuilder
from nvflare.lighter.impl.static_file import StaticFileBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provision import prepare_project
from nvflare.lighter.provisioner import Provisioner

from task_builder.local.rehearse import watchdog
from task_builder.support.diagnostics import InputError, TaskBuilderError, printable

SERVER = "localhost"  # NVFlare binds a server of this name to loopback, and any other to every interface.
ADMIN = "admin@rehearsal.invalid"
ORGANIZATION = "rehearsal"
Environment = Mapping[str, str]

LOOPBACK = "127.0.0.1"
COMPLETED = "FINISHED:COMPLETED"
_START_SECONDS = 300
_POLL_SECONDS = 0.2


def provision(folder: pathlib.Path, clients: Iterable[str], port: int) -> pathlib.Path:
    """Returns the folder that has a kit for each participant, under its name."""
    participants: list[dict[str, Any]] = [
        {"name": SERVER, "type": "server", "fed_learn_port": port},
        {"name": ADMIN, "type": "admin", "role": "project_admin"},
        *({"name": name, "type": "client"} for name in clients),
    ]
    project = {
        "api_version": 3,
        "name": "kits",
        "participants": [{**participant, "org": ORGANIZATION} for participant in participants],
    }
    builders = [
        WorkspaceBuilder(),
        # With the default, http, a client drops any message over 4 MiB, such as a job with a large model.
        StaticFileBuilder(config_folder="config", scheme="tcp"),
        CertBuilder(),
        SignatureBuilder(),
    ]
    provisioner = Provisioner(str(folder), builders)
    outcome = provisioner.provision(prepare_project(project), logger=logging.getLogger(__name__))
    if outcome.get(CtxKey.BUILD_ERROR):
        raise TaskBuilderError.of(f"NVFlare could not write its startup kits to {folder}")
    kits = pathlib.Path(outcome[CtxKey.CURRENT_PROD_DIR])
    _move_stores(kits / SERVER / "local", folder)
    return kits


def _move_stores(settings: pathlib.Path, folder: pathlib.Path) -> None:
    """By default, every server on a machine keeps its jobs in the same temporary folder."""
    resources = json.loads((settings / "resources.json.default").read_bytes())
    resources["snapshot_persistor"]["args"]["storage"]["args"]["root_dir"] = str(folder / "snapshots")
    components = {component["id"]: component for component in resources["components"]}
    components["job_manager"]["args"]["uri_root"] = str(folder / "jobs")
    (settings / "resources.json").write_text(json.dumps(resources, indent=2), encoding="utf-8")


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
        _require_plain_path(str(folder), "set TMPDIR to another folder")
        _require_plain_path(sys.executable, "install task_builder in an environment with another path")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds private keys.
        logs.mkdir(mode=0o700, exist_ok=True)
        self._kits = provision(folder, clients, *free_ports(1))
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
        """Runs what the kit's start.sh would. That script takes `python3` from the path, and restarts it."""
        kind = "server" if name == SERVER else "client"
        settings = ["secure_train=true", f"org={ORGANIZATION}", "config_folder=config"]
        if name != SERVER:
            settings += [f"uid={name}", "heart_beat_interval=2"]  # A heartbeat finds a restarted server.
        module = f"nvflare.private.fed.app.{kind}.{kind}_train"
        command = [sys.executable, "-u", "-m", module, "-m", str(self.workspace(name))]
        command += ["-s", f"fed_{kind}.json", "--set", *settings]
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
        """The server lists a killed client as connected for ten minutes, so only the logs tell who is up."""
        self.log(name).touch()
        sign = b"Server started" if name == SERVER else b"Successfully registered client"
        return self.log(name).read_bytes().count(sign)


def _require_plain_path(path: str, help: str) -> None:
    """NVFlare joins a job's command with spaces and splits it again, and fills in braces in its settings."""
    if found := re.search(r"""[\s'"\\{}]""", path):
        raise InputError.of(f"NVFlare cannot run from {printable(path)}, which has {found[0]!r} in it", help)
