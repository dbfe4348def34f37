"""What every stored format shares: the check of its version, and frozen records as JSON."""

import dataclasses
import enum
import json
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class NewerFormatError(Exception):
    """A later release wrote the file. The message follows the file's name."""


def require_readable(version: int, newest: int) -> int:
    if version > newest:
        raise NewerFormatError(f"has format version {version}, and this task_builder reads up to {newest}")
    return version


def versioned(data: bytes, newest: int) -> dict[str, Any]:
    """A JSON object with a format_version. Raises NewerFormatError; or ValueError, KeyError or TypeError."""
    fields = json.loads(data)
    require_readable(fields["format_version"], newest)
    return fields


def to_plain(value: Any) -> Any:
    """For json.dumps. An enum's member goes by its name."""
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return [to_plain(each) for each in value]
    if isinstance(value, Mapping):
        return {name: to_plain(each) for name, each in value.items()}
    return value.name if isinstance(value, enum.Enum) else value


def from_plain(kind: type[T], value: Any) -> T:
    """The inverse, by the annotations. It passes over fields that a later release has added."""
    return _built(kind, value)


def _built(kind: Any, value: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # Only "X | None".
        return None if value is None else _built(parts[0], value)
    if origin is tuple:
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return tuple(_built(part, each) for part, each in zip(parts, value, strict=True))
    if origin is Mapping:
        return {name: _built(parts[1], each) for name, each in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _built(hints[name], each) for name, each in value.items() if name in hints})
    if isinstance(kind, enum.EnumType):
        return kind[value]
    if isinstance(kind, type) and issubclass(kind, tuple):  # A NamedTuple of plain values.
        return kind(*value)
    return value
