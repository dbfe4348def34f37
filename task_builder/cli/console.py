"""The user's terminal, kept free of what TensorFlow and its friends write to it."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import TextIO

_CLEAR_LINE = "\r\x1b[K"


class Console:
    def __init__(self, out: TextIO, err: TextIO) -> None:
        self.out, self.err = out, err
        self.interrupted = False
        self.after_interruption = "nothing was changed"  # A command that leaves something behind says what.
        self._progress_shown = False

    def show(self, text: str) -> None:
        """Prints a result, on standard output."""
        self._write(self.out, text)

    def tell(self, text: str) -> None:
        """Prints a diagnostic or a notice, on standard error."""
        self._write(self.err, text)

    def progress(self, stage: str) -> None:
        if self.interrupted:  # A library swallowed the first one.
            raise KeyboardInterrupt
        if self.err.isatty():
            print(f"{_CLEAR_LINE}{stage} …", end="", file=self.err, flush=True)
            self._progress_shown = True
        else:
            self.tell(f"{stage} …")

    def _write(self, stream: TextIO, text: str) -> None:
        if self._progress_shown:
            print(_CLEAR_LINE, end="", file=self.err, flush=True)
            self._progress_shown = False
        print(text.rstrip("\n"), file=stream, flush=True)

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
