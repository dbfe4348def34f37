"""The report as text for a terminal. A bundle may come from anyone, so no control character gets through."""

import contextlib
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig, TaskMode
from task_builder.report.render.blocks import (
    Block,
    Bullets,
    Facts,
    Heading,
    Notice,
    Paragraph,
    Section,
    Table,
)
from task_builder.report.sections import guarantee, task_facts, traffic
from task_builder.report.sections.answers import answers
from task_builder.report.sections.model_noise import too_much_noise
from task_builder.report.statement.verdict import Tone, judge
from task_builder.support.diagnostics import printable

_NARROWEST, _WIDEST = 40, 100
_LEAST_ROOM = 32  # For a value beside its label. With less, it goes on the next line.
_INDENT = "  "
_LABELS = {Tone.PASS: "PASS", Tone.CAUTION: "CAUTION", Tone.FAIL: "FAIL", Tone.NONE: "NOT PRIVATE"}
_NO_BREAK = "\N{NO-BREAK SPACE}"


def render_summary(report: TaskReport) -> str:
    """One screen. The warnings go to standard error, and the report has the assumptions in full."""
    figures = ", ".join(f"{each.label} {each.value}" for each in judge(report).figures)
    facts = Facts.known(
        ("Figures", figures),
        *task_facts.task_facts(report, brief=True),
        ("Metrics' noise", guarantee.metrics_noise_line(report)),
        *traffic.totals(report),
    )
    details = [guarantee.all_tasks(report), Section("The task", [facts]), too_much_noise(report)]
    if report.task.mode == TaskMode.STATISTICS:
        details.append(task_facts.columns(report))
    return render_sections([*_opening(report), *details])


def render_report(report: TaskReport, config: TaskConfig) -> str:
    return render_sections(
        [
            *_opening(report),
            *_for_the_expert(report),
            guarantee.warnings(report),
            too_much_noise(report),
            task_facts.task(report, config),
            task_facts.columns(report),
            guarantee.statement(report),
            guarantee.all_tasks(report),
            guarantee.noised_metrics(report),
            guarantee.spending(report),
            guarantee.comparison(report),
            traffic.traffic(report),
            task_facts.example_schema(report),
            task_facts.android(report),
        ]
    )


def render_sections(sections: Iterable[Section]) -> str:
    width = _width()
    paragraphs = []
    for section in (section for section in sections if section.blocks):
        lines = _wrapped(section.title, width)
        for index, block in enumerate(section.blocks):
            if index and isinstance(block, Heading | Notice):
                lines.append("")
            lines += (_INDENT + line for line in _lines(block, width - len(_INDENT)))
        paragraphs.append("\n".join(line.rstrip() for line in lines))
    return "\n\n".join(paragraphs)


def _opening(report: TaskReport) -> list[Section]:
    verdict = judge(report)
    title = f"[{_LABELS[verdict.tone]}] {verdict.headline}"
    if not (
        rows := [(each.question, " ".join([each.text, *each.points]).strip()) for each in answers(report)]
    ):
        return [
            Section(title, [Paragraph(verdict.caution), Paragraph(verdict.summary)]),
            *guarantee.conditions(report),
        ]
    return [Section(title, [Paragraph(verdict.caution), Facts(rows)])]


def _for_the_expert(report: TaskReport) -> list[Section]:
    verdict = judge(report)
    blocks = [Paragraph(verdict.summary), Facts([(each.label, each.value) for each in verdict.figures])]
    return [Section("For the expert", blocks), *guarantee.conditions(report)] if answers(report) else []


def _width() -> int:
    columns = _WIDEST
    # While a command runs, its standard output is not the terminal; its standard input still is.
    with contextlib.suppress(OSError):
        columns = os.get_terminal_size(0).columns or columns
    with contextlib.suppress(KeyError, ValueError):
        columns = int(os.environ["COLUMNS"])
    return min(max(columns, _NARROWEST), _WIDEST)


def _lines(block: Block, width: int) -> Iterator[str]:
    match block:
        case Heading(text) | Paragraph(text):
            yield from _wrapped(text, width)
        case Bullets(items):
            for item in items:
                yield from _wrapped(item, width, "- ")
        case Notice(message, help, place):
            yield from _wrapped(f"{place}: {message}" if place else message, width, "! ")
            yield from _wrapped(help, width, "  help: ")
        case Facts(rows):
            yield from _facts(rows, width)
        case Table():
            yield from _table(block, width)


def _wrapped(text: str, width: int, lead: str = "") -> list[str]:
    lines = textwrap.wrap(
        printable(text).replace(" = ", f"{_NO_BREAK}={_NO_BREAK}"),
        width,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,  # A name or a path can then be copied whole.
        break_on_hyphens=False,
    )
    return [line.replace(_NO_BREAK, " ") for line in lines]


def _facts(rows: Sequence[tuple[str, str]], width: int) -> Iterator[str]:
    labels = [printable(label) for label, _ in rows]
    column = max((len(label) for label in labels if len(label) <= width - _LEAST_ROOM), default=0)
    for label, (_, value) in zip(labels, rows, strict=True):
        if len(label) > column:
            yield label
        yield from _wrapped(value, width, (label if len(label) <= column else "").ljust(column + 2))


def _table(table: Table, width: int) -> Iterator[str]:
    header, *rows = ([printable(cell) for cell in row] for row in (table.header, *table.rows))
    sizes = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    if sum(sizes) + 2 * len(sizes) <= width:
        for row in (header, ["-" * size for size in sizes], *rows):
            cells = enumerate(zip(row, sizes, strict=True))
            yield "".join(f"  {cell:{'>' if i in table.numeric else '<'}{size}}" for i, (cell, size) in cells)
        return
    for name, *values in rows:
        yield from _wrapped(name, width, "  ")
        labelled = (f"{label}: {cell}" for label, cell in zip(header[1:], values, strict=True))
        yield from _wrapped("; ".join(labelled), width, "    ")
