"""build_task rehearse"""

import argparse
import json

from task_builder.bundle import layout
from task_builder.cli.commands.simulate import add_data_flags
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag, from_flags
from task_builder.cli.run_display import for_json, played, show_run
from task_builder.local.runs.options import RehearsalOptions
from task_builder.local.runs.run_folder import Simulation
from task_builder.targets.nvflare.admin.job_folder import JOB_TARGETS


def add_flags(parser: Parser) -> None:
    add_data_flags(parser)
    flag = parser.flag
    flag("target", "the job to run, if the bundle has both", choices=JOB_TARGETS)
    flag("browsers", "wait for N browser tabs, which each play a client", type=int, default=0, metavar="N")
    flag("app", "serve this built web app, and let each browser join as one more device", metavar="FOLDER")
    add_format_flag(parser)


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.api.rehearse import rehearse

    options = from_flags(RehearsalOptions, flags)
    try:
        rehearsal = played(rehearse, flags, options, console)
    finally:
        if options.app and not options.run_dir:
            console.after_interruption = "the same command starts a new trial"
    if flags.format == "json":
        console.show(_as_json(rehearsal))
    else:
        show_run(f"Rehearsed {rehearsal.rounds:,} round{'s' * (rehearsal.rounds > 1)}.", rehearsal, console)


def _as_json(rehearsal: Simulation) -> str:
    fields = {
        "run_dir": str(rehearsal.path),
        "checkpoint": str(rehearsal.checkpoint),
        "report": str(rehearsal.path / layout.REPORT_HTML),
        "rounds": rehearsal.rounds,
        "metrics": for_json(rehearsal.metrics),
        "caveats": rehearsal.caveats,
        "warnings": [warning.message for warning in rehearsal.warnings],
    }
    if rehearsal.statistics:
        fields["statistics"] = str(rehearsal.statistics)
    return json.dumps(fields, indent=2)
