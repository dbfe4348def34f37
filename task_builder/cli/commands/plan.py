"""build_task plan"""

import argparse
import dataclasses
import json
import pathlib
from typing import TYPE_CHECKING

import task_builder
from task_builder.cli.commands.check import use_one_thread
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag

if TYPE_CHECKING:
    from task_builder.report.sections.planning import Planning


def add_flags(parser: Parser) -> None:
    flag = parser.flag
    flag("config", "the spec: a path or gs:// URL", required=True, metavar="SPEC")
    flag("targets", "used in place of the spec's")
    flag(
        "available",
        "the share of the population that every round can count on, such as 0.2 (default: all of it)",
        type=float,
        default=1.0,
        metavar="SHARE",
    )
    flag(
        "dropouts",
        "the share of those invited that send nothing; it sets over_selection_rate (default: the spec's stays)",
        type=float,
        metavar="SHARE",
    )
    flag("output", "write the spec with the best choice here; it may be the spec itself", metavar="SPEC")
    flag("report", "where the page goes (default: under runs/)", metavar="PAGE.html")
    add_format_flag(parser)


def run(flags: argparse.Namespace, console: Console) -> None:
    use_one_thread()
    from task_builder.api.check import load_spec
    from task_builder.api.plan import plan_spec
    from task_builder.report.render.page import PageOutput, render_plain_page
    from task_builder.report.render.terminal import render_sections
    from task_builder.report.sections import planning as plan_sections
    from task_builder.spec.text.writing import SpecOutput

    page = None if flags.report is None else PageOutput.claim(flags.report, "plan", "--report")
    spec = load_spec(flags.config)
    output = None if flags.output is None else SpecOutput.claim(flags.output, spec, flags.config, "plan")
    planning = plan_spec(spec, task_builder.Options(targets=flags.targets), flags.available, flags.dropouts)
    changes = dict(planning.choices[0].changes)
    page = page or PageOutput.claim(f"runs/{planning.name}-plan.html", "plan", "--report")
    chosen = "batch size and the steps" if planning.choices[0].steps else "mechanism and the separation"
    outline, sections = f"A plan for the {chosen}", plan_sections.sections(planning)
    drawn = render_plain_page(planning.name, outline, plan_sections.opening(planning), sections)
    page.write(drawn)
    if output:
        output.write(changes, f"The {chosen} are from build_task plan.")
    for found in planning.warnings:
        console.tell(str(found))
    if flags.format == "json":
        console.show(_as_json(planning, page.path))
        return
    text = render_sections([plan_sections.summary(planning), *sections])
    written = (
        f"Spec: {output.path}" if output else "To write the spec with the best choice, add --output SPEC."
    )
    console.show(f"{text}\n\nReport: {page.path}\n{written}")


def _as_json(planning: "Planning", page: pathlib.Path) -> str:
    fields = {
        "choices": [dataclasses.asdict(each) for each in planning.choices],
        "variations": [dataclasses.asdict(each) for each in planning.variations],
        "notes": planning.notes,
        "report": str(page),
    }
    return json.dumps(fields, indent=2)
