"""build_task export"""

import argparse

import task_builder
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser


def add_flags(parser: Parser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.flag("checkpoint", "a server checkpoint, gzipped or not", required=True, metavar="FILE")
    parser.flag(
        "output",
        "the kind of model that was built, or a .npz or .tflite file",
        required=True,
        metavar="MODEL",
    )


def run(flags: argparse.Namespace, console: Console) -> None:
    console.progress("Exporting")
    for warning in task_builder.export(flags.bundle, flags.checkpoint, flags.output):
        console.tell(str(warning))
    console.show(f"Model: {flags.output}")
