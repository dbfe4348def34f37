"""Why a job, or one site's part in a round, cannot go on."""

import contextlib
import pathlib
import zipfile
from collections.abc import Iterator

from ..stored import NewerFormatError

MADE_WAY = "the job ended to make way for one that has every client; the next goes on from the ledger"
CUT_SHORT = "the job was stopped in the middle of a round; submit it again to go on"


class JobError(Exception):
    """Its message gives the cause and a way out. It never quotes a site's data, so any log may hold it."""


class Refused(JobError):
    """The ledger does not let the task go on, so submitting the same job again is of no use."""


class TaskOver(Refused):
    """It has run to its end, or was stopped for good."""


class PopulationBusy(JobError):
    pass


class TooFewParticipants(JobError):
    pass


class BadReply(Exception):
    """A site's reply cannot be used. The message is a clause to follow the site's name."""


def shown(value: object) -> str:
    """Text that another party chose, short and with no control characters."""
    return ascii(str(value)[:60])


@contextlib.contextmanager
def needing_scipy() -> Iterator[None]:
    try:
        yield
    except ImportError as cause:
        raise JobError(
            f"adding up several tasks needs SciPy; install scipy on this machine ({cause})"
        ) from cause


@contextlib.contextmanager
def reading_ledger(
    path: pathlib.Path, way_out: str = "restore it, since without it the budget could be spent again"
) -> Iterator[None]:
    """For a file that keeps a budget."""
    try:
        yield
    except NewerFormatError:
        raise JobError(f"a newer task_builder's job wrote {path}; build this job with that release") from None
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        EOFError,
        zipfile.BadZipFile,
    ) as cause:
        raise JobError(f"{path} is damaged; {way_out}") from cause
