"""The user's terminal, kept free of what TensorFlow and its friends write to it."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import time
import unicodedata
from collections.abc import Iterator
from typing import Any, TextIO

from task_builder.support.diagnostics import TaskBuilderError

_CLEAR_LINE = "\r\x1b[K"


class Console:
    def __init__(self, out: TextIO, err: TextIO) -> None:
        self.out, self.err = out, err
        self.interrupted = False
        self.after_interruption = "nothing was changed"  # A command that leaves something behind says what.
        self._progress_shown = False

    def show(self, text: str) -> None:
        """Prints a result, on standard output."""
        try:
            self._write(self.out, text)
        except BrokenPipeError:  # The reader has had enough, which needs no message.
            raise
        except OSError as failure:
            raise TaskBuilderError.of(f"cannot write to standard output: {failure.strerror}") from None

    def show_result(self, result: Any, format_: str) -> None:
        """Prints a dataclass as JSON, or else its `summary`."""
        if format_ == "json":
            self.show(json.dumps(dataclasses.asdict(result), indent=2, default=str))
        else:
            self.show(result.summary)

    def tell(self, text: str) -> None:
        """Prints a diagnostic or a notice, on standard error. If it cannot, the work goes on."""
        with contextlib.suppress(OSError):
            self._write(self.err, text)

    def log(self, news: str) -> None:
        """Tells it with the time, for a command that runs until it is stopped."""
        self.tell(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {news}")

    def ask(self, question: str) -> bool:
        self.tell(question)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def progress(self, stage: str) -> None:
        if self.interrupted:  # A library swallowed the first one.
            raise KeyboardInterrupt
        if self.err.isatty():
            print(f"{_CLEAR_LINE}{_inert(stage)} …", end="", file=self.err, flush=True)
            self._progress_shown = True
        else:
            self.tell(f"{stage} …")

    def _write(self, stream: TextIO, text: str) -> None:
        if self._progress_shown:
            print(_CLEAR_LINE, end="", file=self.err, flush=True)
            self._progress_shown = False
        print(_inert(text.rstrip("\n")), file=stream, flush=True)

    @contextlib.contextmanager
    def catching(self, *signals: signal.Signals) -> Iterator[None]:
        """Makes each signal raise KeyboardInterrupt, so that clean-ups run."""

        def interrupt(*_: object) -> None:
            self.interrupted = True
            raise KeyboardInterrupt

        previous = {number: signal.signal(number, interrupt) for number in signals}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _inert(text: str) -> str:
    """Spells out what could steer a terminal, in JSON's way, so that JSON still means the same."""
    return "".join(
        char
        if char.isprintable() or char in "\n\t" or unicodedata.category(char) == "Zs"
        else json.dumps(char)[1:-1]
        for char in text
    )


@contextlib.contextmanager
def quiet_console(*, verbose: bool) -> Iterator[Console]:
    """Only the console reaches the user. All else goes nowhere or, when verbose, to standard error."""
    sys.stdout.flush()
    out, err = (os.dup(descriptor) for descriptor in (1, 2))
    sink = os.dup(2) if verbose else os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(sink, descriptor)
    os.close(sink)
    console = Console(*(open(d, "w", encoding="utf-8", errors="backslashreplace") for d in (out, err)))  # noqa: SIM115
    try:
        yield console
    finally:
        for stream, mine, descriptor in ((sys.stdout, console.out, 1), (sys.stderr, console.err, 2)):
            with contextlib.suppress(OSError):
                stream.flush()
                os.dup2(mine.fileno(), descriptor)
                mine.close()
