"""The lines that a starter spec gets for a table, whether its model is given or new.

A spec is published with its task. So unless the table is public, the spec gets only its columns' names.
"""

import dataclasses
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from task_builder.api.starter.table import DataRequest, person_index
from task_builder.runtime.data.errors import spec_string
from task_builder.runtime.data.survey import Survey
from task_builder.support.diagnostics import Diagnostic

OR_PUBLIC = "or, if the table may be published, run init again with --public_data"
GUESS = "  # A guess: check it."
CLASSES_FROM_DATA = (
    "# In the order of the model's outputs. They are from your data, and are published with the task."
)
CLASSES_TO_STATE = "# State the label of each class, in the order of the model's outputs. They are published."


@dataclasses.dataclass(frozen=True)
class DataLines:
    # For its block in `model`.
    by_output: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    block: str = ""
    to_state: Sequence[Diagnostic] = ()  # What the table needs, and the spec may not take from it.
    # For a label that is a number, in place of the usual ones.
    learning_rate: float | None = None
    metrics_cap: float | None = None  # It fits only the loss, so the spec then asks for no other metric.
    client_column: str | None = None  # Empty if each file is a client.
    label_column: str = ""
    columns: int = 0  # The raw ones of a starter model.
    outcome_share: float | None = None


def client_lines(
    table: Survey, request: DataRequest, client: int | None, likely: str = "NAME"
) -> Iterator[str]:
    """The client decides whose privacy is protected, so a column that is merely `likely` stays a comment."""
    if client is not None:
        name = spec_string(table.columns[client].name)
        yield f"client_column: {name}{'' if request.client_column else GUESS}"
    elif not table.has_own_clients:
        yield "# Name the column that says whose example a row is, or simulate with --split."
        yield f"# client_column: {spec_string(likely)}"


def person_lines(table: Survey, request: DataRequest) -> Iterator[str]:
    if (index := person_index(table, request)) is not None:
        name = spec_string(table.columns[index].name)
        yield f"person_column: {name}{GUESS if request.is_person_guessed else ''}"


def data_block(lines: Iterable[str]) -> str:
    body = textwrap.indent("\n".join(lines), "  ")
    return f"\n# How a table becomes examples.\ndata {{\n{body}\n}}\n"


def listing(field: str, names: Iterable[str]) -> Iterator[str]:
    """On one line if they fit. A name is never broken."""
    rows = [""]
    for name in names:
        if rows[-1] and len(rows[-1]) + len(name) > 90:
            rows.append("")
        rows[-1] += f"{name}, "
    rows[-1] = rows[-1].removesuffix(", ")
    yield from (
        [f"{field}: [{rows[0]}]"]
        if len(rows) == 1
        else [f"{field}: [", *(f"  {row.rstrip()}" for row in rows), "]"]
    )
