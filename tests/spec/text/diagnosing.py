"""Runs the front end as the command does, for the tests of the reader and the resolver."""

import pathlib

from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.resolver import resolve
from task_builder.spec.text.reading import parse_spec
from task_builder.support.diagnostics import InputError

FOLDER = pathlib.Path(__file__).parent
CLEAN = (FOLDER / "clean.textproto").read_text()


def resolved(data, name="spec.textproto", **options):
    data = data.encode() if isinstance(data, str) else data
    return resolve(parse_spec(data, name, FOLDER), ResolveOptions(**options))


def diagnostics_of(data, name="spec.textproto", **options):
    try:
        return resolved(data, name, **options).warnings
    except InputError as failure:
        return failure.diagnostics


def diagnose(path):
    return "".join(f"{diagnostic}\n" for diagnostic in diagnostics_of(path.read_bytes(), path.name))


def edited(*changes):
    """The clean spec, with each (old, new) pair applied."""
    text = CLEAN
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return text
