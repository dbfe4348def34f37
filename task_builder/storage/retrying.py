"""Tries again after a fault that may pass."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from task_builder.diagnostics import TaskBuilderError

Result = TypeVar("Result")

PAUSES = (0.5, 1.0, 2.0, 4.0)  # Seconds before each further attempt, give or take a quarter.
TIMEOUT = (10.0, 30.0)  # Seconds to connect, and to wait for each next byte.
PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})


class PassingError(TaskBuilderError):
    """The same call may well succeed in a moment, and repeating it does no harm."""


def with_retries(call: Callable[[], Result]) -> Result:
    for pause in PAUSES:
        try:
            return call()
        except PassingError:
            time.sleep(pause * random.uniform(0.75, 1.25))
    return call()


def root_cause(failure: BaseException) -> str:
    """The few words, such as "Connection refused", at the bottom of an HTTP library's chain of errors."""
    while deeper := failure.__cause__ or failure.__context__:
        failure = deeper
    return getattr(failure, "strerror", None) or str(failure)[:200] or type(failure).__name__
