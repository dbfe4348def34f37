"""Makes a copy of a spec with some fields changed. Text keeps its comments, its layout and its encoding."""

import dataclasses
import functools
import json
import os
import pathlib
import posixpath
import re
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf import json_format

from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.spec.text.reading import BINARY_EXTENSIONS
from task_builder.spec.text.schema import KEY_IN_HEX, all_fields, enclosing_paths, is_repeated, join
from task_builder.spec.text.source import NEWLINE, Problems, Source
from task_builder.spec.text.spec import Spec, format_spec
from task_builder.spec.text.syntax import Kind, tokenize
from task_builder.support.diagnostics import printable
from task_builder.support.user_files import folder_of

# By field path. An enum's value is its name, and None removes the field.
Changes = Mapping[str, Any]

# The last line of a copy, which is not true of a changed one.
SEAL = re.compile(r"^# build_task \w+ may replace this file, .*\n", re.MULTILINE)
# UTF-32's mark starts with UTF-16's.
_UNICODE = ("utf_8", "utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be")


def changed_config(config: TaskConfig, changes: Changes) -> TaskConfig:
    copy = TaskConfig.FromString(config.SerializeToString())
    for path, value in changes.items():
        *blocks, name = path.split(".")
        block: Any = functools.reduce(getattr, blocks, copy)
        if value is None:
            if block.ListFields():  # Clearing would add the blocks around it.
                block.ClearField(name)
        elif is_repeated(all_fields()[path]):
            getattr(block, name)[:] = value
        else:
            setattr(block, name, value)
    return copy


def is_text(name: str) -> bool:
    """Whether a spec of this name is in the text format."""
    return not name.lower().endswith((".json", *BINARY_EXTENSIONS))


@dataclasses.dataclass(frozen=True)
class TextForm:
    """How a file's text is stored. A comment's stray bytes come through `decode` and `encode` as they were."""

    encoding: str = "utf_8"
    mark: str = ""  # The byte-order mark, if there is one.
    newline: str = "\n"

    @classmethod
    def of(cls, data: bytes) -> "TextForm":
        marked = next((each for each in _UNICODE if data.startswith("\ufeff".encode(each))), None)
        encoding = marked or Source.decode(data, "").encoding
        endings = NEWLINE.findall(data.decode(encoding, "replace"))
        return cls(encoding, "\ufeff" if marked else "", statistics.mode(endings or ["\n"]))

    def decode(self, data: bytes) -> str:
        return NEWLINE.sub("\n", data.decode(self.encoding, "surrogateescape").removeprefix(self.mark))

    def encode(self, text: str) -> bytes:
        return (self.mark + text.replace("\n", self.newline)).encode(self.encoding, "surrogateescape")

    def escaped(self, text: str) -> str:
        """New text may have characters that a code page lacks."""
        return text.encode(self.encoding, "backslashreplace").decode(self.encoding)


def edited(
    spec: Spec, changes: Changes, destination: pathlib.Path, note: str, *, in_place: bool = False
) -> bytes:
    """The spec must have no problems. The destination's extension gives the format, and `note` heads a text."""
    if not in_place:
        changes = {**_moved_paths(spec, destination), **changes}
    config, source = changed_config(spec.config, changes), spec.source
    name = spec.name if in_place else destination.name  # A link may have another extension.
    if name.lower().endswith(BINARY_EXTENSIONS):
        return config.SerializeToString(deterministic=True)
    form = TextForm.of(source.data) if source and is_text(name) == is_text(spec.name) else TextForm()
    if not is_text(name):
        return form.encode(f"{json_format.MessageToJson(config, preserving_proto_field_name=True)}\n")
    if source is None or not is_text(spec.name):
        return format_spec(config, [note]).encode()
    heading = form.escaped(f"# {printable(note)}\n")
    # The spec may be an earlier result of the same command.
    text = SEAL.sub("", form.decode(source.data).removeprefix(heading))
    for path, value in changes.items():
        text = (
            _without(text, path) if value is None else _with(text, path, form.escaped(_written(config, path)))
        )
    return form.encode(heading + text)


def _moved_paths(spec: Spec, destination: pathlib.Path) -> Changes:
    """A relative path is taken from the spec's folder, so a copy elsewhere needs another."""
    here = folder_of(destination)

    def moved(path: str) -> str:
        if not path or path.startswith(("gs://", "~")) or os.path.isabs(path):
            return path
        if isinstance(spec.folder, str):
            return "gs://" + posixpath.normpath(posixpath.join(spec.folder.removeprefix("gs://"), path))
        origin = spec.folder.resolve()
        if here is None:
            return str(origin / path)
        return path if origin == here else os.path.relpath(origin / path, here)

    model, earlier = spec.config.model.path, list(spec.config.differential_privacy.earlier_tasks)
    key = spec.config.differential_privacy.secure_aggregation.keyholder_key
    paths = {
        "differential_privacy.secure_aggregation.keyholder_key": (
            key,
            key if KEY_IN_HEX.fullmatch(key) else moved(key),
        ),
        "model.path": (model, moved(model)),
        "data.statistics": (spec.config.data.statistics, moved(spec.config.data.statistics)),
        "differential_privacy.earlier_tasks": (earlier, [*map(moved, earlier)]),
    }
    return {field: new for field, (old, new) in paths.items() if new != old}


def _written(config: TaskConfig, path: str) -> str:
    field, value = all_fields()[path], functools.reduce(getattr, path.split("."), config)

    def one(item: Any) -> str:
        if isinstance(item, str):
            return json.dumps(item, ensure_ascii=False)
        return (
            field.enum_type.values_by_number[item].name if field.enum_type else repr(item).removesuffix(".0")
        )

    return f"[{', '.join(map(one, value))}]" if is_repeated(field) else one(value)  # type: ignore[call-overload]


@dataclasses.dataclass(frozen=True)
class _Span:
    """A field in the text. A block's span ends after its opening brace."""

    path: str
    start: int
    value: int
    end: int
    after: int  # Past the comma or semicolon that may follow.


_STRING = re.compile(r"""(["'])(?:(?!\1)[^\\\n]|\\.)*\1|.[^“”"«»‘’'\n]*.""")


def _spans(text: str) -> Iterator[_Span]:
    tokens = tokenize(Problems(Source("", text)))
    blocks, index = [""], 0
    while (name := tokens[index]).kind is not Kind.END:
        index += 1
        if name.kind is Kind.MARK:
            if name.is_mark("}>"):
                blocks.pop()
            continue
        path = join(blocks[-1], re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name.text))
        index += tokens[index].is_mark(":")
        first, depth = tokens[index], 0
        if first.is_mark("{<"):
            blocks.append(path)
        while depth := depth + tokens[index].is_mark("[") - tokens[index].is_mark("]"):
            index += 1
        while tokens[index].kind is tokens[index + 1].kind is Kind.STRING:
            index += 1
        last, following = tokens[index], tokens[index + 1]
        quoted = _STRING.match(text, last.offset) if last.kind is Kind.STRING else None
        end = quoted.end() if quoted else last.offset + len(last.text)
        yield _Span(
            path, name.offset, first.offset, end, following.offset + 1 if following.is_mark(",;") else end
        )
        index += 1


def _without(text: str, path: str, keep: int = 0) -> str:
    for span in reversed([span for span in _spans(text) if span.path == path][keep:]):
        # What follows moves up to the field's place. A comment between the field and its comma stays.
        before, between = text[: span.start], text[span.end : max(span.after - 1, span.end)]
        after = (between + text[span.after :]).lstrip(" \t")
        if after.startswith("\n"):
            before = before.rstrip(" \t")
            after = after[1:] if before.endswith("\n") else after
        text = before + after
    return text


def _with(text: str, path: str, value: str) -> str:
    text = _without(text, path, keep=1)
    spans = {span.path: span for span in _spans(text)}
    if path in spans:
        return text[: spans[path].value] + value + text[spans[path].end :]
    block = next(each for each in enclosing_paths(path) if not each or each in spans)
    *missing, name = path.removeprefix(block).lstrip(".").split(".")
    field = "".join(f"{each} {{ " for each in missing) + f"{name}: {value}" + " }" * len(missing)
    if not block:
        return f"{text.rstrip()}\n{field}\n"
    at = spans[block].end
    if rest := re.compile(r"([ \t]*(?:#.*)?\n)(?=\n*([ \t]*))").match(text, at):
        return f"{text[: rest.end()]}{rest[2]}{field}\n{text[rest.end() :]}"
    return f"{text[:at]} {field} {text[at:]}"
