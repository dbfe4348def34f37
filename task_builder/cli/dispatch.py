"""Runs one command, and turns whatever goes wrong into a message and an exit status."""

import argparse
import contextlib
import importlib
import io
import pathlib
import signal
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence

from task_builder.cli.console import Console, quiet_console
from task_builder.cli.flags import Parser
from task_builder.support import toolchain
from task_builder.support.diagnostics import InputError, TaskBuilderError, error
from task_builder.support.disk import explaining_full_disk

_RUN_ANYWHERE = ("check", "plan", "inspect", "keyholder")
# The service has a temporary folder of its own, and the other commands need none.
_USE_TEMPORARY_FILES = (
    "build",
    "init",
    "simulate",
    "tune",
    "rehearse",
    "export",
    "approve",
    "upload",
    "status",
    "deploy",
    "watch",
    "stop",
)


def dispatch(arguments: Sequence[str], commands: Mapping[str, str]) -> int:
    named = bool(arguments) and arguments[0] in commands
    name = arguments[0] if named else "build"
    command = importlib.import_module(f"{__package__}.commands.{name}")
    parser = Parser(
        f"build_task {name}" if named else "build_task", commands[name], None if named else commands
    )
    command.add_flags(parser)
    flags = _parse(parser, arguments[named:])
    if isinstance(flags, int):
        return flags

    with quiet_console(verbose=flags.verbose) as console:
        try:
            with console.catching(signal.SIGINT, signal.SIGTERM):
                if name not in _RUN_ANYWHERE:
                    toolchain.require_supported_platform()
                with _own_temporary_folder() if name in _USE_TEMPORARY_FILES else contextlib.nullcontext():
                    command.run(flags, console)
        except (Exception, KeyboardInterrupt) as failure:
            if flags.verbose:
                console.tell(traceback.format_exc())
            return _explain(failure, console)
    return 0


def _parse(parser: Parser, arguments: Sequence[str]) -> argparse.Namespace | int:
    """Returns the flags or else the exit status. What argparse prints goes through a console, like all else."""
    said = io.StringIO()
    try:
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            return parser.parse(arguments)
    except SystemExit as stop:
        status = int(stop.code or 0)
    with quiet_console(verbose=False) as console:
        try:
            (console.tell if status else console.show)(said.getvalue())
        except (TaskBuilderError, BrokenPipeError) as failure:
            return _explain(failure, console)
    return status


@contextlib.contextmanager
def _own_temporary_folder() -> Iterator[None]:
    """Keeps the libraries' temporary files together, so that the next command can clear up after a kill."""
    # Windows, which lacks its imports, has been turned away by now.
    from task_builder.runtime.files import scratch

    with contextlib.ExitStack() as stack:
        with explaining_full_disk():
            folder = stack.enter_context(scratch(pathlib.Path(tempfile.gettempdir()), "task_builder-tmp-"))
        stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        tempfile.tempdir = str(folder)
        yield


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
