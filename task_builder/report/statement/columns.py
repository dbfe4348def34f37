"""What the report says of data.columns: what is made of each, or found out about it."""

import itertools
from collections.abc import Iterator

from task_builder.privacy.plan import PrivacyPlan, Unit
from task_builder.proto.report_pb2 import TaskReport
from task_builder.report.render.blocks import counted
from task_builder.runtime.raw_columns import CATEGORY, NUMBER, Column
from task_builder.spec.tally import Part, Tally
from task_builder.spec.task import Task
from task_builder.support.diagnostics import quoted

_MOST_LISTED = 10
PUBLIC = (
    "What the spec states of its columns, such as ranges and categories, is not from private data. Every participant "
    "can read it, and whatever data.statistics adds."
)


def column_entries(task: Task) -> Iterator[TaskReport.Column]:
    for name, parts in itertools.groupby(
        task.tally.parts if task.tally else (), lambda part: part.column.name
    ):
        finds_words = any(tree.column.name == name for tree in (task.tally.trees if task.tally else ()))
        yield TaskReport.Column(name=name, use=" ".join(map(_found, parts)), finds_words=finds_words)
    for column in () if task.tally else task.data.columns:
        yield TaskReport.Column(name=column.name, use=_made(column))


def _made(column: Column) -> str:
    if column.kind == NUMBER:
        return (
            f"Clamped to {column.minimum:g} to {column.maximum:g}, less {column.center:g}, over {column.scale:g}. "
            f"A missing value is {column.fill:g}, and is flagged."
        )
    if column.kind == CATEGORY:
        return f"One-hot, with places for {_listed(column)}any other value, and a missing one."
    label = " Each word is the label of those before it." if column.starts else ""
    return f"Ids for its first {counted(column.length, 'word')}, from a vocabulary of {len(column.tokens):,}.{label}"


def _found(part: Part) -> str:
    column = part.column
    if column.kind == NUMBER:
        return (
            f"The share missing, mean, deviation, quantiles and {counted(part.bins, 'bin')} of its values, "
            f"clamped to {column.minimum:g} to {column.maximum:g}."
        )
    if column.kind == CATEGORY:
        return f"The rows with {_listed(column)}any other value, and a missing one."
    what = "words" if column.splits else "unlisted categories"
    return f"Its {part.most_words:,} most used {what} of up to {counted(column.longest, 'letter')}."


def _listed(column: Column) -> str:
    rest = len(column.tokens) - _MOST_LISTED
    return "".join(f"{quoted(token)}, " for token in column.tokens[:_MOST_LISTED]) + (
        f"{rest:,} more, " if rest > 0 else ""
    )


def noise(tally: Tally, plan: PrivacyPlan) -> str:
    sentences = []
    if tally.summed:
        counted_in = "people" if plan.request.unit is Unit.PERSON else "rows"
        sentences.append(
            f"A bin or a category has a standard error of {_rounded(tally.count_error(plan))} {counted_in}."
        )
    if tally.trees:
        needed, who = tally.holders_needed(plan), plan.request.unit.plural
        has_words = any(part.column.splits for part in tally.trees)
        sentences.append(
            f"To be found nine times in ten, {'a word' if has_words else 'an unlisted category'} needs about "
            f"{_rounded(needed)} {who} that hold no other"
            + (f", or {_rounded(5 * needed)} that each hold 25." if has_words else ".")
        )
    return " ".join(sentences)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
