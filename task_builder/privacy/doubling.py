"""Repeats a stretch of rounds in logarithmic time."""

from collections.abc import Callable
from typing import TypeVar

Stretch = TypeVar("Stretch")


def repeat(join: Callable[[Stretch, Stretch], Stretch], stretch: Stretch, times: int) -> Stretch:
    """`times` ≥ 1 copies of `stretch`, put end to end by the associative `join`."""
    result = stretch
    for digit in f"{times:b}"[1:]:
        result = join(result, result)
        if digit == "1":
            result = join(result, stretch)
    return result
