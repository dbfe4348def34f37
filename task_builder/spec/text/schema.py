"""Questions about the spec's messages, answered from their descriptors."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from task_builder.proto import spec_pb2

KEY_IN_HEX = re.compile(r"[0-9a-f]{64}")  # A keyholder_key that is not a path.


def descriptor_of(message: Message) -> Descriptor:
    return cast(Descriptor, message.DESCRIPTOR)  # The C implementation's class has the same interface.


ROOT = descriptor_of(spec_pb2.TaskConfig())


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def enclosing_paths(path: str) -> Iterator[str]:
    """The path itself, then each block round it, ending with "" for the whole spec."""
    while path:
        yield path
        path = path[: max(path.rfind("."), path.rfind("["), 0)]
    yield ""


def is_repeated(field: FieldDescriptor) -> bool:
    """Protobuf 4 has no `is_repeated`, and protobuf 7 has no `label`."""
    return isinstance(field.default_value, list)


@functools.cache
def all_fields() -> Mapping[str, FieldDescriptor]:
    """Every field that a spec can hold, by its path."""

    def walk(message: Descriptor, path: str) -> Iterator[tuple[str, FieldDescriptor]]:
        for field in message.fields:
            yield join(path, field.name), field
            if field.message_type:
                yield from walk(field.message_type, join(path, field.name))

    return dict(walk(ROOT, ""))


def blocks(message: Message, path: str = "") -> Iterator[tuple[str, Message]]:
    """The message and every message set inside it, each with its path."""
    yield path, message
    for field, value in message.ListFields():
        if field.message_type and is_repeated(field):
            for index, item in enumerate(value):
                yield from blocks(item, f"{join(path, field.name)}[{index}]")
        elif field.message_type:
            yield from blocks(value, join(path, field.name))
