"""build_task stop"""

import argparse

import task_builder
from task_builder.cli.commands.upload import add_nvflare_flags
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag


def add_flags(parser: Parser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    add_nvflare_flags(parser, required=True)
    add_format_flag(parser)


def run(flags: argparse.Namespace, console: Console) -> None:
    console.after_interruption = "run the same command again to be sure that the task is stopped"
    done = task_builder.stop(flags.bundle, flags.nvflare, target=flags.target, progress=console.progress)
    console.show_result(done, flags.format)
