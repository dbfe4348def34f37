"""One block of a spec while it is being resolved."""

import dataclasses
from typing import Any, TypeVar

from task_builder.spec.resolve.limits import RANGES, shown
from task_builder.spec.text.schema import enclosing_paths, is_repeated, join
from task_builder.spec.text.spec import Spec
from task_builder.support.diagnostics import Diagnostic, error, warning

Value = TypeVar("Value", int, float, str)


@dataclasses.dataclass
class Findings:
    """What has been found so far in one spec."""

    spec: Spec
    diagnostics: list[Diagnostic]
    faulty: set[str]  # The paths of fields with an error. A check that rests on one would only add noise.


@dataclasses.dataclass(frozen=True)
class Section:
    """Reads a block of the resolver's own copy of the spec, and turns it into the resolved spec as it goes.

    A default is written in when it is read, and an ignored field is cleared, so the resolved spec and the
    Task cannot disagree.
    """

    message: Any
    path: str
    findings: Findings

    def __getitem__(self, path: str) -> "Section":
        section = self
        for name in path.split("."):
            section = Section(getattr(section.message, name), section.path_of(name), self.findings)
        return section

    def items(self, name: str) -> list["Section"]:
        messages = enumerate(getattr(self.message, name))
        return [Section(item, f"{self.path_of(name)}[{index}]", self.findings) for index, item in messages]

    def path_of(self, name: str) -> str:
        return join(self.path, name)

    def has(self, name: str) -> bool:
        """Whether the field holds a value, or is a block with one somewhere inside."""
        field = self.message.DESCRIPTOR.fields_by_name[name]
        if field.message_type and not is_repeated(field):
            return any(self[name].has(inner.name) for inner in field.message_type.fields)
        return self.message.HasField(name) if field.has_presence else bool(getattr(self.message, name))

    def is_sound(self, *names: str) -> bool:
        """Whether these fields, and all inside them, are free of errors."""
        faulty = self.findings.faulty
        return not any(
            not faulty.isdisjoint(enclosing_paths(path))
            or any(path in enclosing_paths(bad) for bad in faulty)
            for path in map(self.path_of, names)
        )

    def get(self, name: str, default: Value, *, zero_help: str = "") -> Value:
        if not self.has(name):
            if not isinstance(default, str) and default and self.is_written_as_zero(name):
                message = f"is 0, which means unset, so it becomes {shown(default)}"
                self.warn(name, message, zero_help or "remove it, or give the value that you want")
            setattr(self.message, name, default)
        return getattr(self.message, name)

    def choice(self, name: str, default: str) -> str:
        """The name of an enum field's value."""
        enum = self.message.DESCRIPTOR.fields_by_name[name].enum_type
        if not self.has(name):
            setattr(self.message, name, enum.values_by_name[default].number)
        return enum.values_by_number[getattr(self.message, name)].name

    def require(self, name: str, help: str, needed_by: str = "") -> Any:
        """The field's value. If there is none, that is an error, and the zero returned is only a stand-in."""
        if not self.has(name):
            found = "is missing"
            if self.is_written_as_zero(name):
                found = "is 0" if name in RANGES else "is empty"
            self.error(name, found + (f", but {needed_by} needs it" if needed_by else ""), help)
        return getattr(self.message, name)

    def ignore(self, names: list[str], reason: str, help: str = "remove it") -> None:
        for name in names:
            if self.has(name):
                self.warn(name, f"is ignored: {reason}", help)
            self.message.ClearField(name)

    def is_written_as_zero(self, name: str) -> bool:
        written = self.path_of(name) in self.findings.spec.offsets
        return written and not self.has(name) and self.is_sound(name)

    def error(self, name: str, message: str, help: str) -> None:
        """Reports the field's first error; `message` follows its path."""
        if self.is_sound(name):
            path = self.path_of(name)
            self.findings.diagnostics.append(error(f"{path} {message}", help, field=path))
            self.findings.faulty.add(path)

    def warn(self, name: str, message: str, help: str) -> None:
        if self.is_sound(name):
            path = self.path_of(name)
            self.findings.diagnostics.append(warning(f"{path} {message}", help, field=path))
