"""The server's side of the workers: the queue, each request's folder, and the fork server."""

import atexit
import concurrent.futures
import contextlib
import multiprocessing
import os
import pathlib
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any

from task_builder.proto.service_pb2 import BuildTaskResponse, ErrorInfo
from task_builder.runtime.files import locked
from task_builder.support.diagnostics import TaskBuilderError
from task_builder.support.storage.credentials import SERVE_TOKEN
from task_builder.targets.odp.service import supervisor
from task_builder.targets.odp.service.jobs import (
    CLIENT_HAS_GONE,
    SCRATCH_VARIABLE,
    Job,
    Route,
    Settings,
    failed,
)
from task_builder.targets.odp.upload.journal import read_entry

_READY_SECONDS = 1.0
_POLL_SECONDS = 0.1
_UNTIL_EXIT = contextlib.ExitStack()


class BusyError(Exception):
    """The queue is full, or the server is stopping. Nothing was done."""


class Pool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._scratch = pathlib.Path(tempfile.mkdtemp(prefix="task_builder-serve-")).resolve()
        self._admitted = threading.Semaphore(settings.workers + settings.queue_size)
        self._builders = concurrent.futures.ThreadPoolExecutor(settings.workers)
        self._lock = threading.Lock()  # Guards the next three.
        self._supervisors: set[socket.socket] = set()
        self._is_closed = False
        self._probe: concurrent.futures.Future[str] | None = None
        self._prober = concurrent.futures.ThreadPoolExecutor(1)

        atexit.register(shutil.rmtree, self._scratch, ignore_errors=True)
        # Keeps systemd from clearing the folder out.
        descriptor = _UNTIL_EXIT.enter_context(locked(self._scratch))
        # The fork server's socket goes in the temporary folder, and a socket's path must be short.
        tempfile.tempdir = f"/proc/{os.getpid()}/fd/{descriptor}"
        os.environ.pop(SERVE_TOKEN, None)
        os.environ.update({SCRATCH_VARIABLE: str(self._scratch), "PYTHONSAFEPATH": "1"})
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([supervisor.TEMPLATE])

    def wait_until_warm(self) -> None:
        if self._wait_for(supervisor.report_ready) != supervisor.READY:
            raise TaskBuilderError.of("the workers could not load TensorFlow", "--verbose shows why")

    def is_ready(self) -> bool:
        """Asking starts the fork server again if it has died."""
        with self._lock:
            if not self._probe or self._probe.done():
                self._probe = self._prober.submit(self._wait_for, supervisor.report_ready)
            probe = self._probe
        with contextlib.suppress(TimeoutError, BusyError):
            return probe.result(_READY_SECONDS) == supervisor.READY
        return False

    def run(
        self, route: Route, body: IO[bytes], has_gone: Callable[[], bool]
    ) -> tuple[int, BuildTaskResponse]:
        """A client that gives up usually asks again, so a request is dropped when its client `has_gone`."""
        if self._is_closed or not self._admitted.acquire(blocking=False):
            raise BusyError
        try:
            with tempfile.TemporaryDirectory(prefix=f"{route}.", dir=self._scratch) as folder:
                job = Job(pathlib.Path(folder))
                build = self._builders.submit(self._build, job, body)
                while not concurrent.futures.wait([build], _POLL_SECONDS).done:
                    if has_gone():
                        if build.cancel():
                            return _answer(job, CLIENT_HAS_GONE)
                        job.abandoned.touch()  # Only the worker knows whether it is too late to stop.
                return _answer(job, build.result())
        finally:
            self._admitted.release()

    def _build(self, job: Job, body: IO[bytes]) -> str:
        with job.request.open("wb") as file:
            shutil.copyfileobj(body, file)
        return self._wait_for(supervisor.run, job, self._settings)

    def close(self) -> None:
        """Kills the builds under way, and waits until their requests have been given an answer."""
        with self._lock:
            self._is_closed = True
            for channel in self._supervisors:
                with contextlib.suppress(OSError):
                    channel.shutdown(socket.SHUT_WR)
        for _ in range(self._settings.workers + self._settings.queue_size):
            self._admitted.acquire()

    def _wait_for(self, target: Callable[..., None], *arguments: Any) -> str:
        """Runs `target` in a warm process, with a socket as its last argument. Returns what it says there."""
        channel, theirs = socket.socketpair()
        try:
            with theirs:
                with self._lock:
                    if self._is_closed:
                        raise BusyError
                    self._supervisors.add(channel)
                self._context.Process(target=target, args=(*arguments, theirs)).start()
            ending = channel.recv(4096).decode()
        except (ConnectionError, EOFError):
            ending = ""
        finally:
            with self._lock:
                self._supervisors.discard(channel)
                channel.close()
        return ending or "its worker was lost"


def _answer(job: Job, ending: str) -> tuple[int, BuildTaskResponse]:
    stopped = failed(ErrorInfo.ARTIFACT_BUILDING_ERROR, f"the build was stopped: {ending}")
    status, response = job.read_answer() or (200, stopped)
    if response.HasField("error_info") and (record := read_entry(job.journal)):
        response.error_info.error_message += f"\nWhat exists now: {record.what_exists()}."
        if record.tasks or record.unanswered:
            response.error_info.error_message += " Sending the request again does not finish these tasks."
    return status, response
