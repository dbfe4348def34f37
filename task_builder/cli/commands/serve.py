"""build_task serve"""

import argparse

from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, comma_separated, from_flags
from task_builder.targets.odp.service.jobs import Settings

_NUMBERS = {
    "port": "0 takes any free one",
    "workers": "builds that run at once",
    "queue_size": "requests that may wait; more are answered with 503",
    "max_seconds": "for one build and its upload",
    "max_memory_mib": "for one build",
    "max_request_mib": "for a request's body",
}
_PREFIXES = {"model_prefixes": "models may be read from", "artifact_prefixes": "artifacts may be written to"}


def add_flags(parser: Parser) -> None:
    parser.flag("task_management_server", "where build-task-group creates tasks", metavar="URL")
    for name, use in _PREFIXES.items():
        help = f"the folders and gs:// prefixes that {use}, with commas between (default: none)"
        parser.flag(name, help, action="extend", type=comma_separated, default=[], metavar="PLACES")
    help = "any but a loopback address needs a token in TASK_BUILDER_SERVE_TOKEN (default: %(default)s)"
    parser.flag("host", help, default=Settings.host)
    for name, meaning in _NUMBERS.items():
        parser.flag(
            name, f"{meaning} (default: %(default)s)", type=int, default=getattr(Settings, name), metavar="N"
        )


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.targets.odp.service.serving import serve

    console.after_interruption = "the server has stopped"
    serve(from_flags(Settings, flags), console.tell)
