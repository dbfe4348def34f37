"""build_task keyholder"""

import argparse
import json
import sys

from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag
from task_builder.support.diagnostics import InputError

_ACTIONS = {
    "init": ("total_epsilon", "delta"),
    "show": ("task",),
    "approve": ("task", "yes"),
    "serve": ("operator", "host", "port"),
}


def add_flags(parser: Parser) -> None:
    help = "make the keys; show a task's terms, or the approved tasks; approve a task; or answer the operator's root"
    parser.add_argument("action", choices=_ACTIONS, help=help)
    parser.add_argument(
        "task", metavar="BUNDLE", nargs="?", help="for show and approve: a bundle, or its terms.json"
    )
    parser.flag(
        "dir", "the keyholder's private folder (default: %(default)s)", default="keyholder", metavar="DIR"
    )
    parser.flag(
        "total_epsilon",
        "init: the most that all tasks may cost a device (default: 10)",
        type=float,
        metavar="E",
    )
    parser.flag("delta", "init: the δ of that total (default: 1e-6)", type=float, metavar="D")
    parser.switch("yes", "approve: do not ask")
    parser.flag("operator", "serve: the root's certificate (default: operator.crt in --dir)", metavar="FILE")
    parser.flag("host", "serve: where to listen (default: 127.0.0.1)")
    parser.flag("port", "serve: (default: 8350)", type=int, metavar="N")
    add_format_flag(parser)


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.api.keyholder import Keyholder, KeyholderReport

    names = {name for each in _ACTIONS.values() for name in each}
    given = {
        name: value for name in names if (value := getattr(flags, name)) is not None and value is not False
    }
    if unused := sorted(given.keys() - _ACTIONS[flags.action]):
        what = "a bundle" if unused[0] == "task" else f"--{unused[0]}"
        raise InputError.of(f"{flags.action} does not take {what}", "leave it out")

    def agree(report: KeyholderReport) -> bool:
        if flags.yes:
            return True
        console.tell(f"{report.summary}\n")
        if not sys.stdin.isatty():
            raise InputError.of("nothing was approved, since there is no terminal to ask on", "add --yes")
        return console.ask("Approve this task? That cannot be undone. [y/N]")

    if flags.action == "init":
        public = Keyholder.init(flags.dir, **given).public_keys
        text = f"Give {public} to whoever builds tasks, runs the servers or writes the app. Keep the rest to yourself."
        return console.show(json.dumps({"public_keys": str(public)}) if flags.format == "json" else text)
    keyholder = Keyholder(flags.dir)
    if flags.action == "serve":
        console.after_interruption = "rounds wait until the keyholder serves again"
        return keyholder.serve(**given, notify=console.log)
    if flags.action == "approve" and not flags.task:
        raise InputError.of("approve needs a bundle, or its terms.json")
    report = (
        keyholder.approve(flags.task, agree=agree)
        if flags.action == "approve"
        else keyholder.show(flags.task)
    )
    console.show_result(report, flags.format)
