"""The tree that the text and JSON parsers both produce, before it is checked against the schema."""

import dataclasses

from task_builder.diagnostics import InputError
from task_builder.spec.source import Problems

MAX_DEPTH = 16


@dataclasses.dataclass(frozen=True)
class Scalar:
    text: str  # For a string, its content with the escapes undone.
    is_string: bool


@dataclasses.dataclass(frozen=True)
class Entry:
    """One field as written. A list gives one entry per item."""

    name: str
    offset: int
    value: "Scalar | list[Entry] | None"  # None when it could not be read, which has been reported.
    in_list: bool = False


def too_deep(problems: Problems, offset: int) -> InputError:
    return problems.fatal(
        offset, f"nesting is deeper than the limit of {MAX_DEPTH} levels", "no spec needs more than 5"
    )
