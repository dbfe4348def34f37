"""What the compiler tells its user about their input, and how that quotes their text."""

import dataclasses
import difflib
import enum
import os
from collections.abc import Iterable, Sequence
from typing import Self

_LONGEST_QUOTE = 60
_MOST_PHRASES = 10


class Severity(enum.StrEnum):
    ERROR = "error"
    WARNING = "warning"


@dataclasses.dataclass(frozen=True)
class Location:
    """A place in a file. Lines and columns count from 1; 0 means the file as a whole."""

    file: str
    line: int = 0
    column: int = 0
    source_line: str = ""
    caret: int = 0  # The column within source_line, where that is only an excerpt of a long line.

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line}:{self.column}" if self.line else self.file)


@dataclasses.dataclass(frozen=True)
class Diagnostic:
    """One problem: what was found, where, and a way out."""

    severity: Severity
    message: str
    help: str = ""
    field: str = ""  # The spec's field path, such as "federated_learning.learning_process.metrics[0].name".
    location: Location | None = None

    def __str__(self) -> str:
        place = self.location
        lines = [f"{place or 'build_task'}: {self.severity}: {self.message}"]
        if place and place.source_line:
            gutter = f"{place.line:>5}"
            lines.append(f"{gutter} | {place.source_line}")
            lines.append(f"{' ' * len(gutter)} | {' ' * ((place.caret or place.column) - 1)}^")
        if self.help:
            lines.append(f"  help: {self.help}")
        return "\n".join(lines)


def error(message: str, help: str = "", *, field: str = "", location: Location | None = None) -> Diagnostic:
    return Diagnostic(Severity.ERROR, message, help, field, location)


def warning(message: str, help: str = "", *, field: str = "", location: Location | None = None) -> Diagnostic:
    return Diagnostic(Severity.WARNING, message, help, field, location)


def has_errors(diagnostics: Iterable[Diagnostic]) -> bool:
    return any(diagnostic.severity is Severity.ERROR for diagnostic in diagnostics)


class TaskBuilderError(Exception):
    """A failure that its diagnostics explain in full. The command line exits with status 1."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    @classmethod
    def of(
        cls, message: str, help: str = "", *, field: str = "", at: str | os.PathLike[str] | None = None
    ) -> Self:
        """With one error, in a spec's field or at a path."""
        return cls(
            error(
                message,
                help,
                field=field,
                location=None if at is None else Location(printable(os.fspath(at))),
            )
        )

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class InputError(TaskBuilderError):
    """The user's input is at fault. The command line exits with status 2."""


def printable(text: str) -> str:
    """Spells out every character that could steer a terminal or hide from the reader."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shortened(text: str) -> str:
    return printable(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…")


def quoted(text: str) -> str:
    return f'"{shortened(text)}"'


def first_few(phrases: Sequence[str]) -> str:
    rest = len(phrases) - _MOST_PHRASES
    return "; ".join(phrases[:_MOST_PHRASES]) + (f"; and {rest:,} more" if rest > 0 else "")


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is probably a misspelling, or else the only abbreviation, of."""
    by_letters = {_letters(choice): choice for choice in choices}
    letters = _letters(word[: 2 * _LONGEST_QUOTE])
    matches = difflib.get_close_matches(letters, by_letters, n=1, cutoff=0.72)
    if not matches and len(letters) > 3:
        matches = [choice for choice in by_letters if letters in choice]
    return by_letters[matches[0]] if len(matches) == 1 else None


def choice_help(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    guess = closest(word, choices)
    return f"did you mean {guess}?" if guess else f"use one of {', '.join(choices)}"


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word.lower()))
