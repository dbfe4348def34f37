"""The `build_task` command. Each module in `commands` has `add_flags(parser)` and `run(flags, console)`.

This module imports next to nothing, since Ctrl-C gives a traceback until `main` has begun.
"""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence

COMMANDS = {
    "build": "Build a bundle and print its summary. This is the default command",
    "check": "Validate a spec and do its privacy accounting; needs no model",
    "init": "Write a commented starter spec that fits a model",
    "plan": "Find the separation and mechanism with the least noise; needs no model",
    "inspect": "Verify and show a bundle, show a run, or compare two bundles or two runs",
    "simulate": "Run a bundle's own artifacts on local data",
    "tune": "Search the learning rates and the clip norm in simulation",
    "rehearse": "Run a bundle's edge or nvflare job on a real local NVFlare",
    "audit": "Measure ε on a bundle's own graphs, with canaries and no data",
    "export": "Turn a server checkpoint back into a model",
    "approve": "At a site: check its data against a job, and allow exactly that job",
    "deploy": "Write a whole deployment: kits, settings, load balancer and services",
    "upload": "Submit a bundle's job to NVFlare, or create its tasks on an ODP server",
    "status": "Show a task's rounds, leaves, ε spent and metrics, or list a server's tasks",
    "watch": "Keep a server's uploaded tasks running, by submitting their jobs again",
    "stop": "End an uploaded task for good",
    "keyholder": "As the second party to secure aggregation: make keys, approve tasks, and serve",
    "serve": "Serve ODP's task builder HTTP API",
    "setup": "Fetch TensorFlow Federated ahead of time",
}


def main() -> None:
    """Never returns."""
    signal.signal(signal.SIGINT, _leave)  # While a command runs, its console takes this over.
    _reopen_closed_streams()
    if set(sys.argv[1:2]).isdisjoint(COMMANDS.keys() - {"build"}):
        # Importing TFF makes millions of objects that stay. Looking them over repeatedly takes a second of a build.
        gc.set_threshold(3_000_000)
    status = run(sys.argv[1:])
    # Taking TensorFlow's modules apart one by one would add most of a second.
    atexit._run_exitfuncs()
    os._exit(status)


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status: 0 when done, 2 when the user's input is at fault, and 1 otherwise."""
    from task_builder.cli.dispatch import dispatch

    return dispatch(arguments, COMMANDS)


def _leave(*_: object) -> None:
    try:
        os.write(2, b"build_task: interrupted\n")
    finally:
        os._exit(1)


def _reopen_closed_streams() -> None:
    """Or the next file to be opened would take a closed stream's number, and receive what is printed."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, stream := open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
