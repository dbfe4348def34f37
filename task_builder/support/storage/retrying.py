"""Tries again after a fault that may pass."""

from collections.abc import Callable
from typing import TypeVar

import tenacity

from task_builder.support.diagnostics import TaskBuilderError

Result = TypeVar("Result")

ATTEMPTS = 5
FIRST_PAUSE = 0.5  # Seconds. Each further pause is twice as long.
TIMEOUT = (10.0, 30.0)  # Seconds to connect, and to wait for each next byte.
PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})


class PassingError(TaskBuilderError):
    """The same call may well succeed in a moment, and repeating it does no harm."""


def with_retries(call: Callable[[], Result]) -> Result:
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(PassingError),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(FIRST_PAUSE) + tenacity.wait_random(0, FIRST_PAUSE / 2),
        reraise=True,
    )(call)


def root_cause(failure: BaseException) -> str:
    """The few words, such as "Connection refused", at the bottom of an HTTP library's chain of errors."""
    while deeper := failure.__cause__ or failure.__context__:
        failure = deeper
    return getattr(failure, "strerror", None) or str(failure)[:200] or type(failure).__name__
