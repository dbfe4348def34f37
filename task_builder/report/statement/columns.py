"""What the report says of data.columns: what is made of each, or found out about it."""

import math
import statistics
from collections.abc import Iterator

from task_builder.privacy.plan import PrivacyPlan
from task_builder.proto.report_pb2 import TaskReport
from task_builder.report.render.blocks import counted
from task_builder.runtime.raw_columns import CATEGORY, NUMBER, Column
from task_builder.spec.tally import THRESHOLD, Part, Tally
from task_builder.spec.task import Task
from task_builder.support.diagnostics import first_few, quoted

PUBLIC = (
    "What the spec states of its columns, such as ranges and categories, is not from private data. Every participant "
    "can read it, and whatever data.statistics adds."
)


def column_entries(task: Task) -> Iterator[TaskReport.Column]:
    for part in task.tally.parts if task.tally else ():
        yield TaskReport.Column(name=part.column.name, use=_found(part))
    for column in () if task.tally else task.data.columns:
        yield TaskReport.Column(name=column.name, use=_made(column))


def _made(column: Column) -> str:
    if column.kind == NUMBER:
        return (
            f"Clamped to {column.minimum:g} to {column.maximum:g}, less {column.center:g}, over {column.scale:g}. "
            f"A missing value is {column.fill:g}, and is flagged."
        )
    if column.kind == CATEGORY:
        return f"One of {_listed(column)}; or any other, or missing."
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
        return (
            f"The rows that are {f'{_listed(column)}, any other' if column.tokens else 'there'}, or missing."
        )
    what = "words" if column.splits else "unlisted categories"
    return f"Its {part.most_words:,} most used {what} of up to {counted(column.longest, 'letter')}."


def _listed(column: Column) -> str:
    return first_few([quoted(token) for token in column.tokens])


def noise(tally: Tally, plan: PrivacyPlan) -> str:
    request = plan.request
    stddev = plan.noise_multiplier * tally.bound * math.sqrt(request.report_goal if request.records else 1)
    sentences = []
    if tally.summed:
        error = stddev * (tally.most_rows or 1) / math.sqrt(request.rounds)
        sentences.append(f"A bin or a category has a standard error of {_rounded(error)} rows.")
    if tally.trees:
        who = "records" if request.records else "participants"
        # It must pass the threshold in each round, up to its end.
        needed = stddev * (THRESHOLD + statistics.NormalDist().inv_cdf(0.9 ** (1 / tally.fewest_rounds)))
        others = "" if request.records else f", or {_rounded(5 * needed)} that each hold 25"
        sentences.append(
            f"To be found nine times in ten, a word needs about {_rounded(needed)} {who} that hold no other{others}."
        )
    return " ".join(sentences)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
