"""build_task rehearse"""

import argparse
import contextlib
import dataclasses
import json
import math

from task_builder.bundle import layout
from task_builder.cli.commands.simulate import add_data_flags
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser
from task_builder.cli.run_display import RoundDisplay, show_run
from task_builder.simulation.rehearsal.options import RehearsalOptions
from task_builder.simulation.run_folder import Simulation
from task_builder.targets.nvflare.admin.job_folder import JOB_TARGETS


def add_flags(parser: Parser) -> None:
    add_data_flags(parser)
    flag = parser.flag
    flag("target", "the job to run, if the bundle has both", choices=JOB_TARGETS)
    flag("browsers", "wait for N browser tabs, which each play a client", type=int, default=0, metavar="N")
    flag("format", "json prints the result and nothing else", choices=("text", "json"), default="text")


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.simulation.rehearsal.rehearse import rehearse

    console.after_interruption = "run the same command again to resume"
    options = RehearsalOptions(
        **{f.name: getattr(flags, f.name) for f in dataclasses.fields(RehearsalOptions)}
    )
    console.progress("Loading the bundle and the data")
    with contextlib.closing(RoundDisplay(console)) as display:
        rehearsal = rehearse(
            flags.bundle,
            flags.data,
            options,
            notify=display.note,
            on_round=display.show_round,
            warn=display.warn,
        )
    for warning in rehearsal.warnings:
        display.warn(warning)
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
        "metrics": {
            name: [[number, value if math.isfinite(value) else None] for number, value in curve]
            for name, curve in rehearsal.metrics.items()
        },
        "caveats": rehearsal.caveats,
        "warnings": [warning.message for warning in rehearsal.warnings],
    }
    return json.dumps(fields, indent=2)
