"""build_task check, whose flags and output a build shares."""

import argparse
import os
from typing import TYPE_CHECKING

import task_builder
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag, from_flags
from task_builder.support.diagnostics import Diagnostic, Location, Severity
from task_builder.targets import DEFAULT_TARGETS, TARGETS


def add_spec_flags(parser: Parser) -> None:
    parser.flag("config", "the spec: a path or gs:// URL", "task_config", required=True, metavar="SPEC")
    parser.flag("saved_model", "the model to build, in place of the spec's model.path", metavar="MODEL")
    parser.flag(
        "targets", f"some of {','.join(TARGETS)} (default: the spec's, or {','.join(DEFAULT_TARGETS)})"
    )


def add_flags(parser: Parser) -> None:
    """These are the build's flags too, so that `check` can be put in front of them."""
    add_spec_flags(parser)
    parser.flag("population_name", "used in place of the spec's", metavar="NAME")
    add_format_flag(parser)
    parser.switch("strict", "treat warnings as errors")
    parser.switch("skip_dp_check", "allow noise that overspends the budget; the report gives the real ε")
    parser.switch("skip_dp_aggregator", "neither clip nor add noise; the report claims no guarantee")
    parser.switch("skip_flex_ops_check", "allow ops that a stock Android phone lacks")
    parser.switch("build_artifact_only", "require the spec's artifact_building URLs")


def options_from(flags: argparse.Namespace) -> "task_builder.Options":
    return from_flags(task_builder.Options, flags)


def use_one_thread() -> None:
    """Call this before NumPy is imported. The accountants' matrices are so small that threads only cost time."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def run(flags: argparse.Namespace, console: Console) -> None:
    use_one_thread()
    report = task_builder.check(flags.config, options_from(flags), model=flags.saved_model)
    show_report(report, flags.format, console)


if TYPE_CHECKING:
    from task_builder.proto.report_pb2 import TaskReport


def show_report(report: "TaskReport", format_: str, console: Console) -> None:
    """Warnings go to standard error, and the report to standard output."""
    from task_builder.report.render.terminal import render_summary
    from task_builder.report.statement.assembling import to_json

    for entry in report.diagnostics:
        place = Location(entry.file, entry.line, entry.column, entry.source_line) if entry.file else None
        console.tell(str(Diagnostic(Severity(entry.severity), entry.message, entry.help, entry.field, place)))
    console.show(to_json(report) if format_ == "json" else render_summary(report))
