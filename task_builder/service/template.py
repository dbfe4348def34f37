"""The process that every worker is forked from: `python -m task_builder.service.template SOCKET FOLDER SETTINGS`.

It imports all that a build needs and runs none of it, since TensorFlow's thread pools would not survive a fork.
It ends when the server hangs up or dies, and takes the server's folder with it.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import pathlib
import shutil
import signal
import socket
import sys

from task_builder import toolchain
from task_builder.service import supervisor
from task_builder.service.jobs import Job
from task_builder.service.settings import Settings

READY = b"ready"
_BUILD_MODULES = (
    "task_builder.compiling",
    "task_builder.privacy.planner",
    "task_builder.targets.odp.emitting",
)


def main(control: socket.socket, scratch: pathlib.Path, settings: Settings) -> None:
    toolchain.ensure_tff(lambda message: None)
    for name in _BUILD_MODULES:
        importlib.import_module(name)
    with contextlib.suppress(ImportError):
        importlib.import_module("google.cloud.storage")
    from task_builder.service.worker import answer

    def run(job: Job, server: socket.socket) -> None:
        control.close()
        supervisor.supervise(job, settings, server, functools.partial(answer, job, settings))

    gc.freeze()  # Workers then neither scan the imported objects nor copy their pages.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody need wait for a supervisor.
    with contextlib.suppress(ConnectionError):
        control.sendall(READY)
        while (message := socket.recv_fds(control, 4096, 1))[1]:
            with socket.socket(fileno=message[1][0]) as server:
                supervisor.fork(functools.partial(run, Job(scratch / message[0].decode()), server))
    with contextlib.suppress(ChildProcessError):
        os.wait()  # With SIGCHLD ignored, this waits for every child.
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(
        socket.socket(fileno=int(sys.argv[1])), pathlib.Path(sys.argv[2]), Settings(**json.loads(sys.argv[3]))
    )
    os._exit(0)  # Taking TensorFlow's modules apart is slow.
