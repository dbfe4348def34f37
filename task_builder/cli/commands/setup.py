"""build_task setup"""

import argparse

from task_builder.cli.console import Console
from task_builder.cli.flags import Parser
from task_builder.support import toolchain


def add_flags(parser: Parser) -> None:
    """It has none of its own."""


def run(flags: argparse.Namespace, console: Console) -> None:
    toolchain.ensure_tff(console.tell)
    console.show("TensorFlow Federated is ready.")
