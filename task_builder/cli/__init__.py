"""The `build_task` command. Each module in `commands` has `add_flags(parser)` and `run(flags, console)`."""

import atexit
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from task_builder import toolchain
from task_builder.cli.console import Console, quiet_console
from task_builder.cli.flags import Parser
from task_builder.diagnostics import InputError, TaskBuilderError, error

COMMANDS = {
    "build": "Build a bundle and print its summary. This is the default command",
    "check": "Validate a spec and do its privacy accounting; needs no model",
    "init": "Write a commented starter spec that fits a model",
    "inspect": "Verify a bundle and show its report, or what differs between two",
    "simulate": "Run a bundle's own artifacts on local data",
    "export": "Turn a server checkpoint back into a model",
    "upload": "Create a bundle's tasks on a server and upload their artifacts",
    "serve": "Serve ODP's task builder HTTP API",
    "setup": "Fetch TensorFlow Federated ahead of time",
}


def main() -> NoReturn:
    status = run(sys.argv[1:])
    # Taking TensorFlow's modules apart one by one would add most of a second.
    atexit._run_exitfuncs()
    os._exit(status)


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status: 0 when done, 2 when the user's input is at fault, and 1 otherwise."""
    named = bool(arguments) and arguments[0] in COMMANDS
    name = arguments[0] if named else "build"
    command = importlib.import_module(f"{__name__}.commands.{name}")
    parser = Parser(
        f"build_task {name}" if named else "build_task", COMMANDS[name], None if named else COMMANDS
    )
    command.add_flags(parser)
    try:
        flags = parser.parse(arguments[named:])
    except SystemExit as stop:
        sys.stdout.flush()
        return int(stop.code or 0)

    with quiet_console(verbose=flags.verbose) as console:
        try:
            with console.catching(signal.SIGINT, signal.SIGTERM):
                toolchain.require_supported_platform()
                command.run(flags, console)
        except (Exception, KeyboardInterrupt) as failure:
            if flags.verbose:
                console.tell(traceback.format_exc())
            return _explain(failure, console)
    return 0


def _explain(failure: BaseException, console: Console) -> int:
    # Libraries turn an interruption into errors of their own, most of all while they are being imported.
    if console.interrupted or isinstance(failure, KeyboardInterrupt):
        console.tell(f"build_task: interrupted; {console.after_interruption}")
    elif isinstance(failure, TaskBuilderError):
        console.tell(str(failure))
        return 2 if isinstance(failure, InputError) else 1
    elif isinstance(failure, MemoryError):
        console.tell(str(error("out of memory")))
    elif not isinstance(failure, BrokenPipeError):
        reason = " ".join(str(failure).split())[:500]
        help = "this is a fault in task_builder; --verbose shows where"
        console.tell(str(error(f"unexpected {type(failure).__name__}: {reason}", help)))
    return 1
