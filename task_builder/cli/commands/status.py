"""build_task status"""

import argparse
import dataclasses
import json

import task_builder
from task_builder.cli.commands.upload import add_nvflare_flags
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag
from task_builder.cli.run_display import for_json
from task_builder.support.diagnostics import InputError


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "bundle", metavar="BUNDLE", nargs="?", help="without one, list all the server's tasks"
    )
    add_nvflare_flags(parser, required=True)
    parser.flag("output", "fetch the current model, and write it as `export` would", metavar="MODEL")
    parser.flag("report", "the page to write (default: runs/<population_name>-status.html)", metavar="FILE")
    add_format_flag(parser)


def run(flags: argparse.Namespace, console: Console) -> None:
    console.after_interruption = "nothing was changed on the server"
    console.progress("Asking the server")
    if flags.bundle is None:
        return _list_tasks(flags, console)
    found = task_builder.status(
        flags.bundle, flags.nvflare, target=flags.target, output=flags.output, report=flags.report
    )
    for warning in found.warnings:
        console.tell(str(warning))
    if flags.format == "json":
        metrics = for_json(found.metrics)
        console.show(json.dumps(dataclasses.asdict(found) | {"metrics": metrics}, indent=2, default=str))
    else:
        model = f"\nModel: {flags.output}" if flags.output else ""
        console.show(f"{found.summary}\n\nReport: {found.report}{model}")


def _list_tasks(flags: argparse.Namespace, console: Console) -> None:
    for name in ("output", "report", "target"):
        if getattr(flags, name):
            raise InputError.of(f"--{name} needs a bundle", "give the task's bundle, or leave the flag out")
    found = task_builder.server_status(flags.nvflare)
    for warning in found.warnings:
        console.tell(str(warning))
    console.show_result(found, flags.format)
