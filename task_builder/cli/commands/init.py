"""build_task init"""

import argparse
import contextlib
import dataclasses
import pathlib
import shlex

from task_builder.cli.console import Console
from task_builder.cli.flags import Parser
from task_builder.runtime.data_settings import locate
from task_builder.spec.catalog import LOSS_NAMES
from task_builder.support import toolchain
from task_builder.support.diagnostics import Diagnostic, InputError, has_errors, printable
from task_builder.support.user_files import Destination, folder_of, user_path

_MOST_CLIENTS = 10_000
_SITES_EPSILON = 2.0


def add_flags(parser: Parser) -> None:
    parser.flag(
        "saved_model", "the model that the spec is for (default: a new one, for --data)", metavar="MODEL"
    )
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
    parser.flag("ignore_columns", "with --data, those that are no input", default="", metavar="NAME,NAME")
    parser.flag(
        "class_names", "with --data and no model, the label's classes", default="", metavar="NAME,NAME"
    )
    parser.flag("encoding", "with --data, that of its text, such as cp1251", metavar="NAME")
    parser.switch(
        "public_data", "the table may be published, so copy its classes, categories and ranges into the spec"
    )
    parser.flag("clients", "size the task for a rehearsal with N clients", type=int, metavar="N")
    parser.flag("sites", "write a task for N sites, such as hospitals", type=int, metavar="N")
    parser.flag(
        "person_column", "with --sites, whose each row is, in place of a guess", default="", metavar="NAME"
    )
    parser.flag("epsilon", f"with --sites, the budget (default: {_SITES_EPSILON:g})", type=float, metavar="N")
    parser.flag(
        "outcome_share",
        "a public figure for the share of rows in class 1, such as 0.03",
        type=float,
        metavar="SHARE",
    )


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.spec.text.editing import is_text
    from task_builder.spec.text.reading import OTHER_LANGUAGES

    output = Destination.claim(flags.output, "--output", "spec", lambda _: "it exists already")
    if not is_text(output.path.name) or output.path.suffix.lower() in OTHER_LANGUAGES:
        message = "init writes protobuf's text format, since its comments say what to fill in"
        raise InputError.of(message, "give --output a name that ends in .textproto", at=output.path)
    if flags.clients is not None and not 2 <= flags.clients <= _MOST_CLIENTS:
        help = f"give a number from 2 to {_MOST_CLIENTS:,}, or leave it out for a task of real size"
        raise InputError.of(f"--clients is {flags.clients}", help)
    _check_site_flags(flags)
    if flags.data is None:
        if flags.saved_model is None:
            raise InputError.of("init needs a model or a table", "give --saved_model, --data or both")
        for name in (
            "label_column",
            "client_column",
            "ignore_columns",
            "class_names",
            "encoding",
            "public_data",
        ):
            if getattr(flags, name):
                raise InputError.of(f"--{name} needs --data", "add --data with the table to read")
    elif not (flags.data and locate(flags.data)[0].exists()):
        raise InputError.of(f"--data: there is nothing at '{printable(flags.data)}'", "give a table")
    if flags.class_names and flags.saved_model is not None:
        raise InputError.of(
            "--class_names sizes a new model", "leave it out, and state class_names in the spec"
        )
    new_model = None
    if flags.saved_model is None:
        name = "model.keras" if output.path.stem == "spec" else f"{output.path.stem}_model.keras"
        new_model = Destination.claim(
            output.path.with_name(name), "--output", "model", lambda _: "it exists already"
        )
    toolchain.ensure_tff(console.progress)
    console.progress("Reading the table" if new_model else "Loading the model")
    from task_builder.api.starter.sites import Study, with_people
    from task_builder.api.starter.spec import made_model, starter_spec
    from task_builder.api.starter.table import DataRequest

    ignored, classes = (
        [name for name in each.split(",") if name.strip()]
        for each in (flags.ignore_columns, flags.class_names)
    )
    data = flags.data and DataRequest(
        flags.data,
        flags.label_column,
        flags.client_column,
        flags.encoding,
        flags.public_data,
        ignored,
        classes,
        outcome_share=flags.outcome_share,
    )
    study = flags.sites and Study(flags.sites, flags.epsilon or _SITES_EPSILON, flags.person_column)
    if data and study:
        data = with_people(data, study)
    warnings: list[Diagnostic] = []
    with made_model(data, flags.loss) if new_model else contextlib.nullcontext() as made:
        text = starter_spec(
            new_model.path if new_model else user_path(flags.saved_model),
            spec_folder=folder_of(output.path),
            population_name=flags.population_name,
            loss=flags.loss,
            data=data,
            clients=flags.clients,
            warn=warnings.append,
            made=made,
            study=study,
            outcome_share=flags.outcome_share,
        )
        _refuse_bad_flags(text, output.path.parent, is_public=flags.public_data)
        if new_model and made:
            new_model.write(made[0].read_bytes())
    output.write(text.encode())
    console.show(text)
    for warning in warnings:
        console.tell(str(warning))
    written = f"{output.path} and {new_model.path}. Edit the spec" if new_model else f"{output.path}. Edit it"
    console.tell(f"Wrote {written}, then run: build_task --config {shlex.quote(str(output.path))}")


def _check_site_flags(flags: argparse.Namespace) -> None:
    from task_builder.spec.resolve.limits import RANGES

    if flags.outcome_share is not None and flags.outcome_share not in (shares := RANGES["outcome_share"]):
        raise InputError.of(
            f"--outcome_share is {flags.outcome_share:g}", f"give a share {shares}: {shares.note}"
        )
    if flags.sites is None:
        if flags.person_column or flags.epsilon is not None:
            name = "person_column" if flags.person_column else "epsilon"
            raise InputError.of(f"--{name} needs --sites", "add --sites with the number of sites")
    elif flags.clients is not None:
        raise InputError.of("--sites and --clients each size the task", "leave one of them out")
    elif not 1 <= flags.sites <= _MOST_CLIENTS:
        raise InputError.of(f"--sites is {flags.sites}", f"give a number from 1 to {_MOST_CLIENTS:,}")
    elif flags.epsilon is not None and flags.epsilon not in RANGES["dp_target_epsilon"]:
        raise InputError.of(f"--epsilon is {flags.epsilon:g}", "give a number above 0, such as 2")


def _refuse_bad_flags(text: str, folder: pathlib.Path, *, is_public: bool) -> None:
    from task_builder.spec.resolve.options import ResolveOptions
    from task_builder.spec.resolve.resolver import resolve
    from task_builder.spec.text.reading import parse_spec

    try:
        resolve(parse_spec(text.encode(), "spec.textproto", folder), ResolveOptions())
    except InputError as failure:
        # The class names and the columns' values are the author's to state. Any other fault has no file to point into.
        found = [each for each in failure.diagnostics if not each.field.endswith("class_names")]
        found = [each for each in found if is_public or not each.field.startswith("data.columns")]
        if has_errors(found):
            raise InputError(*(dataclasses.replace(each, location=None) for each in found)) from None
