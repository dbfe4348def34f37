"""Shows a report as --format asks."""

from typing import TYPE_CHECKING

from task_builder.cli.console import Console
from task_builder.cli.flags import Parser
from task_builder.diagnostics import Diagnostic, Location, Severity

if TYPE_CHECKING:
    from task_builder.proto.report_pb2 import TaskReport


def add_format_flag(parser: Parser) -> None:
    parser.flag("format", "json prints the report and nothing else", choices=("text", "json"), default="text")


def show_report(report: "TaskReport", format_: str, console: Console) -> None:
    """Warnings go to standard error, and the report to standard output."""
    from task_builder.report.assembling import to_json
    from task_builder.report.terminal import render_summary

    for entry in report.diagnostics:
        place = Location(entry.file, entry.line, entry.column, entry.source_line) if entry.file else None
        console.tell(str(Diagnostic(Severity(entry.severity), entry.message, entry.help, entry.field, place)))
    console.show(to_json(report) if format_ == "json" else render_summary(report))
