"""build_task audit BUNDLE"""

import argparse
import dataclasses
import json
import os

from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag
from task_builder.support.diagnostics import TaskBuilderError, printable


def add_flags(parser: Parser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a folder that a build wrote")
    parser.flag("output", "the page to write (default: the bundle's name and -audit.html)", metavar="FILE")
    parser.flag("seed", "make the audit repeatable", type=int, metavar="N")
    add_format_flag(parser)


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.api.audit import audit
    from task_builder.report.render.blocks import Facts, Paragraph, Section
    from task_builder.report.render.terminal import render_sections
    from task_builder.report.sections import canaries

    output = (
        flags.output or f"{os.path.basename(os.path.abspath(os.path.expanduser(flags.bundle)))}-audit.html"
    )
    as_json = flags.format == "json"
    found = audit(flags.bundle, output, seed=flags.seed, notify=None if as_json else console.progress)
    if as_json:
        console.show(json.dumps({"passed": found.passed, **dataclasses.asdict(found)}, indent=2, default=str))
    else:
        verdict = canaries.verdict(found)
        figures = Facts([(figure.label, figure.value) for figure in verdict.figures])
        outcome = Section(verdict.headline, [Paragraph(verdict.summary), figures])
        text = render_sections([outcome, canaries.section(found)])
        console.show(f"{text}\n\nThe report page, with a chart: {printable(str(found.page))}")
    if not found.passed:
        help = "do not train on people's data with this bundle; build it again, and audit that"
        raise TaskBuilderError.of(f"the audit failed: {found.failures[0].detail}", help)
