"""Reads a spec from a file, from bytes or from a message.

A problem that reading can get past goes into `Spec.problems`, to be reported with those that validation
finds. Any other raises InputError.
"""

import hashlib
import os
import pathlib
import re

from google.protobuf import unknown_fields
from google.protobuf.message import DecodeError

from task_builder.proto import spec_pb2
from task_builder.spec.text.binding import Binder
from task_builder.spec.text.json_parser import parse_json
from task_builder.spec.text.schema import blocks, join
from task_builder.spec.text.source import MAX_PROBLEMS, Problems, Source
from task_builder.spec.text.spec import Spec
from task_builder.spec.text.text_parser import parse_text
from task_builder.support.diagnostics import InputError, Location, error, printable

MAX_BYTES = 1 << 20
BINARY_EXTENSIONS = (".binpb", ".pb", ".bin")
OTHER_LANGUAGES = (".yaml", ".yml", ".toml")
_FORMATS = "a spec is protobuf text (.textproto), protobuf JSON (.json) or a binary TaskConfig (.binpb)"


def read_spec(path: str | os.PathLike[str]) -> Spec:
    name = os.path.expanduser(path)
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as failure:
        reason = getattr(failure, "strerror", None) or failure
        raise InputError.of(
            f"cannot read the spec: {reason}", "give the path of a spec file", at=name
        ) from None
    return parse_spec(data, name, pathlib.Path(name).absolute().parent)


def parse_spec(data: bytes, name: str, folder: pathlib.Path | str) -> Spec:
    """The extension of `name` gives the format. `folder` is what the model's path is relative to."""
    name = printable(name)
    extension = pathlib.PurePath(name).suffix.lower()
    _check_size(data, name)
    if extension in BINARY_EXTENSIONS:
        return _parse_binary(data, name, folder)
    if extension in OTHER_LANGUAGES:
        raise InputError.of(f"a spec cannot be written in {extension[1:].upper()}", _FORMATS, at=name)

    source = Source.decode(data, name)
    problems = Problems(source)
    if _has_control_bytes(source.text[:16].partition(":")[0]):
        raise InputError.of("the file is not text", _FORMATS, at=name)
    if "\0" in source.text:
        raise problems.fatal(
            source.text.index("\0"), "the file holds a NUL byte, so it is not text", _FORMATS
        )
    if extension != ".json" and re.match(r'\s*\{\s*"', source.text):
        raise InputError.of(
            "this looks like JSON, not text format", "rename the file to end in .json", at=name
        )
    entries = parse_json(problems) if extension == ".json" else parse_text(problems)
    has_syntax_errors = bool(problems.found)
    if not entries:
        raise InputError(*problems.found) if has_syntax_errors else _empty(name)
    binder = Binder(problems)
    binder.bind(entries)
    return Spec(
        config=binder.config,
        name=name,
        folder=folder,
        sha256=hashlib.sha256(data).hexdigest(),
        problems=tuple(problems.found),
        has_syntax_errors=has_syntax_errors,
        unreadable=frozenset(binder.unreadable),
        source=source,
        offsets=binder.offsets,
        nulls={path: source.location(at) for path, at in binder.nulls.items() if path not in binder.offsets},
    )


def spec_from_message(config: spec_pb2.TaskConfig) -> Spec:
    """Copies the message. A relative model path is taken from the working directory."""
    data = config.SerializeToString(deterministic=True)
    _check_size(data, "TaskConfig")
    return _parse_binary(data, "TaskConfig", pathlib.Path.cwd())


def _check_size(data: bytes, name: str) -> None:
    if len(data) > MAX_BYTES:
        raise InputError.of(f"the spec is larger than the limit of {MAX_BYTES >> 20} MiB", _FORMATS, at=name)


def _parse_binary(data: bytes, name: str, folder: pathlib.Path | str) -> Spec:
    if not data:
        raise _empty(name)
    try:
        config = spec_pb2.TaskConfig.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        config = spec_pb2.TaskConfig()
    if not config.ListFields():
        is_text = not _has_control_bytes(Source.decode(data[:1024], name).text)
        help = "it looks like text: rename it to end in .textproto or .json" if is_text else _FORMATS
        raise InputError.of("the file is not a binary TaskConfig, or is cut short", help, at=name)

    # Protobuf keeps quiet about a field that it does not know, but it could be one that the privacy rests on.
    problems, unreadable = {}, set()
    for path, block in blocks(config):
        for unknown in unknown_fields.UnknownFieldSet(block):  # type: ignore[attr-defined]
            if field := block.DESCRIPTOR.fields_by_number.get(unknown.field_number):
                unreadable.add(join(path, field.name))
                message = f"{join(path, field.name)} is encoded as the wrong type"
            else:
                message = f"{path or 'TaskConfig'} has no field number {unknown.field_number}"
            help = "the message was written with another schema; remove the field, or upgrade task_builder"
            problems[message] = error(message, help, field=path, location=Location(name))
    sha256 = hashlib.sha256(data).hexdigest()
    found = tuple(problems.values())[:MAX_PROBLEMS]
    return Spec(config, name, folder, sha256, found, unreadable=frozenset(unreadable))


def _has_control_bytes(text: str) -> bool:
    """Whether the text has characters that protobuf's tags and lengths make, and that people do not type."""
    return re.search(r"[\x00-\x08\x0e-\x19]", text) is not None


def _empty(name: str) -> InputError:
    return InputError.of(
        "the spec is empty", "`build_task init --saved_model MODEL` writes one to start from", at=name
    )
