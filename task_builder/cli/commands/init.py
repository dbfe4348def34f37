"""build_task init"""

import argparse
import pathlib
import shlex

from task_builder import toolchain
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser
from task_builder.diagnostics import InputError, Location, error
from task_builder.frontend.catalog import LOSS_NAMES


def add_flags(parser: Parser) -> None:
    parser.flag("saved_model", "the model that the spec is for", required=True, metavar="MODEL")
    parser.flag(
        "output", "the new spec (default: %(default)s)", "config", default="spec.textproto", metavar="SPEC"
    )
    parser.flag(
        "population_name", "the task's population (default: %(default)s)", default="my_task", metavar="NAME"
    )
    parser.flag("loss", "in place of the model's own, or of a guess", choices=LOSS_NAMES, metavar="LOSS")


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.frontend.resolve.options import ResolveOptions
    from task_builder.frontend.resolve.resolver import resolve
    from task_builder.frontend.spec.reading import parse_spec

    output = pathlib.Path(flags.output)

    def refusal(message: str) -> InputError:
        return InputError(error(message, "choose another --output", location=Location(flags.output)))

    if output.is_dir() or (output.is_file() and output.stat().st_size):
        raise refusal("it exists already, and will not be overwritten")
    toolchain.ensure_tff(console.progress)
    console.progress("Loading the model")
    from task_builder.models.starter import starter_spec

    model = pathlib.Path(flags.saved_model)
    text = starter_spec(
        model, spec_folder=output.parent, population_name=flags.population_name, loss=flags.loss
    )
    resolve(parse_spec(text.encode(), flags.output, output.parent), ResolveOptions())  # Checks the flags.
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    except OSError as failure:
        raise refusal(f"cannot write the spec: {failure.strerror}") from None
    console.show(text)
    console.tell(f"Wrote {output}. Edit it, then run: build_task --config {shlex.quote(flags.output)}")
