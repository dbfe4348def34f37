"""Keeps a request to the places that the operator allows, and the server's own paths out of the answer."""

import os
import pathlib
import sys
from collections.abc import Mapping, Sequence

from google.protobuf.message import Message

import task_builder
from task_builder.diagnostics import InputError, error
from task_builder.diagnostics.wording import printable
from task_builder.storage.places import Place, is_under, parse_place


def allowed_place(what: str, url: str, prefixes: Sequence[str]) -> Place:
    """The refusal is the same whether or not the path exists."""
    if "://" in url or os.path.isabs(url):
        place = parse_place(url)
        if is_under(place, tuple(map(parse_place, prefixes))):
            return place
    raise InputError(
        error(
            f'{what} "{printable(url[:500])}" is outside the places that this server allows',
            "give a full gs:// URL or absolute path, with no {storage_path}, under a prefix that its operator allows",
        )
    )


class Disguise:
    """Replaces the server's paths and addresses in text that goes to a client."""

    def __init__(self, names: Mapping[str, str]) -> None:
        installed = (pathlib.Path(task_builder.__file__).parent, sys.prefix, sys.base_prefix)
        self._names = {f"{folder}/": "" for folder in installed if len(str(folder)) > 1} | dict(names)

    def add(self, secret: object, shown: str) -> None:
        self._names[str(secret)] = shown

    def text(self, text: str) -> str:
        for secret in sorted(self._names, key=len, reverse=True):
            text = text.replace(secret, self._names[secret])
        return text.encode(errors="replace").decode()

    def message(self, message: Message) -> None:
        for field, value in message.ListFields():
            if isinstance(value, str):
                setattr(message, field.name, self.text(value))
            elif field.message_type:
                for part in [value] if isinstance(value, Message) else value:
                    self.message(part)
