"""build_task init"""

import argparse
import dataclasses
import shlex

from task_builder.cli.console import Console
from task_builder.cli.flags import Parser
from task_builder.runtime.data_settings import locate
from task_builder.spec.catalog import LOSS_NAMES
from task_builder.support import toolchain
from task_builder.support.diagnostics import Diagnostic, InputError, has_errors, printable
from task_builder.support.user_files import Destination, folder_of, user_path

_MOST_CLIENTS = 10_000


def add_flags(parser: Parser) -> None:
    parser.flag("saved_model", "the model that the spec is for", required=True, metavar="MODEL")
    parser.flag(
        "output", "the new spec (default: %(default)s)", "config", default="spec.textproto", metavar="SPEC"
    )
    parser.flag(
        "population_name", "the task's population (default: %(default)s)", default="my_task", metavar="NAME"
    )
    parser.flag("loss", "in place of the model's own, or of a guess", choices=LOSS_NAMES, metavar="LOSS")
    parser.flag("data", "a table, or a folder of them, to write the data block for", metavar="DATA")
    parser.flag("label_column", "with --data, in place of a guess", default="", metavar="NAME")
    parser.flag("client_column", "with --data, in place of a guess", default="", metavar="NAME")
    parser.flag("encoding", "with --data, that of its text, such as cp1251", metavar="NAME")
    parser.switch(
        "public_data", "the table may be published, so copy its class names and means into the spec"
    )
    parser.flag("clients", "size the task for a rehearsal with N clients", type=int, metavar="N")


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.spec.resolve.options import ResolveOptions
    from task_builder.spec.resolve.resolver import resolve
    from task_builder.spec.text.editing import is_text
    from task_builder.spec.text.reading import OTHER_LANGUAGES, parse_spec

    output = Destination.claim(flags.output, "--output", "spec", lambda _: "it exists already")
    if not is_text(output.path.name) or output.path.suffix.lower() in OTHER_LANGUAGES:
        message = "init writes protobuf's text format, since its comments say what to fill in"
        raise InputError.of(message, "give --output a name that ends in .textproto", at=output.path)
    if flags.clients is not None and not 2 <= flags.clients <= _MOST_CLIENTS:
        help = f"give a number from 2 to {_MOST_CLIENTS:,}, or leave it out for a task of real size"
        raise InputError.of(f"--clients is {flags.clients}", help)
    if flags.data is None:
        for name in ("label_column", "client_column", "encoding", "public_data"):
            if getattr(flags, name):
                raise InputError.of(f"--{name} needs --data", "add --data with the table to read")
    elif not (flags.data and locate(flags.data)[0].exists()):
        raise InputError.of(f"--data: there is nothing at '{printable(flags.data)}'", "give a table")
    toolchain.ensure_tff(console.progress)
    console.progress("Loading the model")
    from task_builder.api.starter import starter_spec
    from task_builder.api.starter_data import DataRequest

    model = user_path(flags.saved_model)
    data = flags.data and DataRequest(
        flags.data, flags.label_column, flags.client_column, flags.encoding, flags.public_data
    )
    warnings: list[Diagnostic] = []
    text = starter_spec(
        model,
        spec_folder=folder_of(output.path),
        population_name=flags.population_name,
        loss=flags.loss,
        data=data,
        clients=flags.clients,
        warn=warnings.append,
    )
    try:
        resolve(parse_spec(text.encode(), "spec.textproto", output.path.parent), ResolveOptions())
    except InputError as failure:
        # The class names are the author's to state. Any other fault is a flag's, with no file to point into.
        found = [each for each in failure.diagnostics if not each.field.endswith("class_names")]
        if has_errors(found):
            raise InputError(*(dataclasses.replace(each, location=None) for each in found)) from None
    output.write(text.encode())
    console.show(text)
    for warning in warnings:
        console.tell(str(warning))
    console.tell(
        f"Wrote {output.path}. Edit it, then run: build_task --config {shlex.quote(str(output.path))}"
    )
