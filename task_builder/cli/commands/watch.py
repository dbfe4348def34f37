"""build_task watch"""

import argparse

import task_builder
from task_builder.cli.commands.upload import add_kit_flag
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser


def add_flags(parser: Parser) -> None:
    add_kit_flag(parser, required=True)
    parser.flag(
        "metrics_port", "serve /metrics and /healthz on this port of 127.0.0.1", type=int, metavar="N"
    )


def run(flags: argparse.Namespace, console: Console) -> None:
    console.after_interruption = "the jobs go on, and none that fails is submitted again"
    task_builder.watch(flags.nvflare, metrics_port=flags.metrics_port, notify=console.log)
