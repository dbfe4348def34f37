"""The server's side of the workers: the queue, each request's folder, and the template process."""

import contextlib
import dataclasses
import json
import os
import pathlib
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from typing import IO

from task_builder.diagnostics import TaskBuilderError, error
from task_builder.proto.service_pb2 import BuildTaskResponse, ErrorInfo
from task_builder.publishing.journal import read_record
from task_builder.service.jobs import Job, Route, failed
from task_builder.service.settings import Settings
from task_builder.storage.credentials import SERVE_TOKEN


class BusyError(Exception):
    """The queue is full, or the server is stopping. Nothing was done."""


class Pool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._scratch = pathlib.Path(tempfile.mkdtemp(prefix="task_builder-serve-")).resolve()
        self._admitted = threading.Semaphore(settings.workers + settings.queue_size)
        self._running = threading.Semaphore(settings.workers)
        self._lock = threading.Lock()  # Guards all that follows.
        self._supervisors: set[socket.socket] = set()
        self._is_closed = False
        self._start_template()

    def wait_until_warm(self) -> None:
        if not self._is_warm(None):
            raise TaskBuilderError(error("the workers could not load TensorFlow", "--verbose shows why"))

    def is_ready(self) -> bool:
        with self._lock:
            return self._revive() and self._is_warm(0)

    def run(self, route: Route, body: IO[bytes]) -> tuple[int, BuildTaskResponse]:
        if self._is_closed or not self._admitted.acquire(blocking=False):
            raise BusyError
        try:
            with (
                self._running,
                tempfile.TemporaryDirectory(prefix=f"{route}.", dir=self._made_scratch()) as folder,
            ):
                job = Job(pathlib.Path(folder))
                with job.request.open("wb") as file:
                    shutil.copyfileobj(body, file)
                ending = self._wait_for(job)
                return _answer(job, ending)
        finally:
            self._admitted.release()

    def close(self) -> None:
        """Kills the builds under way, and waits until their requests have been given an answer."""
        with self._lock:
            self._is_closed = True
            for supervisor in self._supervisors:
                with contextlib.suppress(OSError):
                    supervisor.shutdown(socket.SHUT_WR)
            if not self._is_warm(0):  # It would not notice the hang-up until it had finished importing.
                self._template.kill()
        for _ in range(self._settings.workers + self._settings.queue_size):
            self._admitted.acquire()
        self._control.close()
        self._template.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _made_scratch(self) -> pathlib.Path:
        self._scratch.mkdir(0o700, exist_ok=True)  # Some systems clear old folders out of /tmp.
        if self._scratch.lstat().st_uid != os.getuid():
            raise PermissionError("another user has taken the server's temporary folder")
        return self._scratch

    def _start_template(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = [str(theirs.fileno()), str(self._scratch), json.dumps(dataclasses.asdict(self._settings))]
        with theirs:
            self._template = subprocess.Popen(
                [sys.executable, "-P", "-m", "task_builder.service.template", *arguments],
                env={name: value for name, value in os.environ.items() if name != SERVE_TOKEN},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the server, which then stops the rest in order.
            )

    def _revive(self) -> bool:
        if not self._is_closed and self._template.poll() is not None:
            self._control.close()
            self._start_template()
        return not self._is_closed

    def _is_warm(self, timeout: float | None) -> bool:
        """The template's one message is left unread, so that it can be asked about again."""
        with contextlib.suppress(ConnectionError):
            if select.select([self._control], [], [], timeout)[0]:
                return bool(self._control.recv(1, socket.MSG_PEEK))
        return False

    def _wait_for(self, job: Job) -> str:
        """Returns why the worker ended."""
        supervisor, theirs = socket.socketpair()
        try:
            with theirs, self._lock:
                if not self._revive():
                    raise BusyError
                self._supervisors.add(supervisor)
                socket.send_fds(self._control, [job.folder.name.encode()], [theirs.fileno()])
            ending = supervisor.recv(4096).decode()
        except ConnectionError:
            ending = ""
        finally:
            with self._lock:
                self._supervisors.discard(supervisor)
                supervisor.close()
        return ending or "its worker was lost"


def _answer(job: Job, ending: str) -> tuple[int, BuildTaskResponse]:
    stopped = failed(ErrorInfo.ARTIFACT_BUILDING_ERROR, f"the build was stopped: {ending}")
    status, response = job.read_answer() or (200, stopped)
    if response.HasField("error_info") and (record := read_record(job.journal)):
        response.error_info.error_message += f"\nWhat exists now: {record.what_exists()}."
        if record.tasks or record.unanswered:
            response.error_info.error_message += " Sending the request again creates new tasks."
    return status, response
