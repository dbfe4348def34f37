"""build_task export"""

import argparse

import task_builder
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser
from task_builder.support.user_files import user_path


def add_flags(parser: Parser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.flag("checkpoint", "a server checkpoint, gzipped or not", required=True, metavar="FILE")
    parser.flag(
        "output",
        "the kind of model that was built, or a .npz or .tflite file; for STATISTICS, a .json file",
        required=True,
        metavar="MODEL",
    )


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.api.export import companions

    console.progress("Exporting")
    for warning in task_builder.export(flags.bundle, flags.checkpoint, flags.output):
        console.tell(str(warning))
    bundle, output = task_builder.load_bundle(flags.bundle), user_path(flags.output)
    console.show(f"{'Statistics' if bundle.finds_statistics else 'Model'}: {flags.output}")
    if others := companions(bundle, output):
        console.show(f"Beside it: {', '.join(each.name for each in others)}")
