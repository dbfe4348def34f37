"""Fills a TaskConfig from the parsed tree, noting where each field stands and which could not be read."""

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from task_builder.proto import spec_pb2
from task_builder.spec.text import scalars
from task_builder.spec.text.schema import ROOT, all_fields, descriptor_of, enclosing_paths, is_repeated, join
from task_builder.spec.text.source import Problems
from task_builder.spec.text.syntax import Entry, Scalar
from task_builder.support.diagnostics import closest, quoted, shortened


class Binder:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self.config = spec_pb2.TaskConfig()
        self.offsets: dict[str, int] = {}
        self.unreadable: set[str] = set()
        self.nulls: dict[str, int] = {}

    def bind(self, entries: list[Entry]) -> None:
        if entries and not any(_find(ROOT, entry.name) for entry in entries):
            entries = self._explain_wrong_root(entries)
        self._fill(self.config, "", entries)

    def _explain_wrong_root(self, entries: list[Entry]) -> list[Entry]:
        """Names the cause when the file holds a part of a TaskConfig, or a TaskConfig inside a wrapper."""
        first = entries[0]
        if len(entries) == 1 and isinstance(first.value, list) and _holds(ROOT, first.value):
            message = f"the spec is wrapped in {shortened(first.name)} {{ }}"
            self._problems.add(first.offset, message, "remove the wrapper: the file itself is the TaskConfig")
            return first.value
        for path, field in all_fields().items():
            if field.message_type and _holds(field.message_type, entries):
                names = path.split(".")
                wrapper = "".join(f"{name} {{ " for name in names) + "..." + " }" * len(names)
                raise self._problems.fatal(
                    first.offset,
                    f"this is a bare {field.message_type.name}, with no TaskConfig round it",
                    f"put it inside {wrapper}, and add population_name and the other required fields",
                )
        return entries

    def _fill(self, message: Message, path: str, entries: list[Entry]) -> None:
        guessed = []
        for entry in entries:
            field = _find(descriptor_of(message), entry.name)
            if entry.is_null:
                if field:
                    self.nulls[join(path, field.name)] = entry.offset
            elif field:
                self._set(message, field, join(path, field.name), entry)
            elif field := self._report_unknown(descriptor_of(message), path, entry):
                guessed.append((field, entry))
        # A misspelt block is read as the one it resembles, so that the mistakes inside it show in this run.
        for field, entry in guessed:
            target = join(path, field.name)
            if target in self.offsets and not is_repeated(field):
                continue
            if field.message_type and isinstance(entry.value, list):
                self._set(message, field, target, entry)
            else:
                self.unreadable.add(target)

    def _set(self, message: Message, field: FieldDescriptor, path: str, entry: Entry) -> None:
        if is_repeated(field):
            self.offsets.setdefault(path, entry.offset)
            path += f"[{len(getattr(message, field.name))}]"
        elif entry.in_list:
            if path not in self.unreadable:
                self._refuse(path, entry, f"{path} is a list, but takes one value", "remove the brackets")
            return
        elif path in self.offsets:
            line = self._problems.source.line_number(self.offsets[path])
            help = "merge the two blocks" if field.message_type else "keep one of them"
            self._problems.add(entry.offset, f"{path} is already set on line {line}", help, path)
            if not field.message_type:
                self.unreadable.add(path)
                return
        self.offsets.setdefault(path, entry.offset)
        if field.message_type:
            self._set_block(message, field, path, entry)
        elif entry.value is None:
            self.unreadable.add(path)
        elif isinstance(entry.value, list):
            self._refuse(path, entry, f"{path} takes a value, not a block", f"write {field.name}: value")
        else:
            try:
                value = scalars.convert(entry.value, field)
                if is_repeated(field):
                    getattr(message, field.name).append(value)
                else:
                    setattr(message, field.name, value)
            except scalars.ScalarError as failure:
                found = f"{path} is {_shown(entry.value)}, which {failure.reason}"
                self._refuse(path, entry, found, failure.help)

    def _set_block(self, message: Message, field: FieldDescriptor, path: str, entry: Entry) -> None:
        holder = getattr(message, field.name)
        block = holder.add() if is_repeated(field) else holder
        block.SetInParent()
        if isinstance(entry.value, list):
            self._fill(block, path, entry.value)
        elif entry.value is None:
            self.unreadable.add(path)
        else:
            found = f"{path} is {_shown(entry.value)}, but takes a block"
            self._refuse(
                path, entry, found, f"write {field.name} {{ {descriptor_of(block).fields[0].name}: ... }}"
            )

    def _report_unknown(self, message: Descriptor, path: str, entry: Entry) -> FieldDescriptor | None:
        """Reports a name that this block lacks, and returns the field that was probably meant."""
        homes = _homes(entry.name, path)
        guess = None if homes else _guess(message, entry)
        if guess:
            help = f"did you mean {guess.name}?"
        elif homes:
            blocks = [home.rpartition(".")[0] for home in homes]
            help = "it belongs " + " or ".join(
                f"in {block}" if block else "at the top level" for block in blocks
            )
        elif name := closest(entry.name, (field.name for field in all_fields().values())):
            homes = _homes(name, path)
            help = f"did you mean {' or '.join(homes)}?"
        else:
            help = f"its fields are {', '.join(field.name for field in message.fields)}"
        self.unreadable.update(homes)
        found = f"{path or message.name} has no field {quoted(entry.name)}"
        self._problems.add(entry.offset, found, help, join(path, shortened(entry.name)))
        return guess

    def _refuse(self, path: str, entry: Entry, message: str, help: str) -> None:
        self.unreadable.add(path)
        self._problems.add(entry.offset, message, help, path)


def _find(message: Descriptor, name: str) -> FieldDescriptor | None:
    return next((field for field in message.fields if name in (field.name, field.json_name)), None)


def _holds(message: Descriptor, entries: list[Entry]) -> bool:
    """Whether most of the entries are fields of this message. The first few are enough to tell."""
    sample = entries[:50]
    return 2 * sum(_find(message, entry.name) is not None for entry in sample) > len(sample)


def _guess(message: Descriptor, entry: Entry) -> FieldDescriptor | None:
    if name := closest(entry.name, (field.name for field in message.fields)):
        return message.fields_by_name[name]
    if not isinstance(entry.value, list):
        return None
    for field in message.fields:
        if field.message_type and _holds(field.message_type, entry.value):
            return field
    return None


def _homes(name: str, near: str) -> list[str]:
    """The paths of the fields with this name: those that have the most in common with `near`."""
    shared = {
        path: len(set(enclosing_paths(near)).intersection(enclosing_paths(path)))
        for path, field in all_fields().items()
        if name in (field.name, field.json_name)
    }
    return [path for path, count in shared.items() if count == max(shared.values())]


def _shown(scalar: Scalar) -> str:
    return quoted(scalar.text) if scalar.is_string else shortened(scalar.text)
