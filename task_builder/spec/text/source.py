"""A spec's text, and the places in it."""

import bisect
import dataclasses
import functools
import re

from task_builder.runtime.text_encoding import guess_encoding
from task_builder.support.diagnostics import Diagnostic, InputError, Location, error

MAX_PROBLEMS = 50
NEWLINE = re.compile(r"\r\r?\n|\r|\n")
_EXCERPT_WIDTH = 120
# At the start, or after a blank or UTF-8's byte-order mark. In UTF-16, a NUL lies beside each #.
_COMMENT = re.compile(rb"(?<![^\s\xbf])#(?!\0)[^\r\n]*")


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    text: str  # Lines end in "\n" alone.
    encoding: str = "utf_8"
    data: bytes = dataclasses.field(default=b"", repr=False)  # As it was read.

    @classmethod
    def decode(cls, data: bytes, name: str) -> "Source":
        """A comment may hold any bytes, so it has no say in the encoding. A stray byte becomes U+FFFD."""
        encoding = guess_encoding(_COMMENT.sub(lambda comment: b" " * len(comment[0]), data))
        text = data.decode(encoding, errors="replace").removeprefix("\ufeff")
        return cls(name, NEWLINE.sub("\n", text), encoding, data)

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text)), len(self.text) + 1]

    def line_number(self, offset: int) -> int:
        return bisect.bisect_right(self._line_starts, offset)

    def indentation(self, offset: int) -> int:
        """The width of the blanks that start this offset's line."""
        start = self._line_starts[self.line_number(offset) - 1]
        line = self.text[start : min(offset, start + _EXCERPT_WIDTH)].expandtabs()
        return len(line) - len(line.lstrip())

    def location(self, offset: int) -> Location:
        number = self.line_number(offset)
        start, end = self._line_starts[number - 1], self._line_starts[number] - 1
        first = start if offset - start < _EXCERPT_WIDTH - 20 else offset - _EXCERPT_WIDTH // 2
        last = min(first + _EXCERPT_WIDTH, end)
        excerpt = "…" * (first > start) + "".join(map(_visible, self.text[first:last])) + "…" * (last < end)
        caret = 0 if first == start else offset - first + 2
        return Location(self.name, number, offset - start + 1, excerpt.rstrip(), caret)


def _visible(char: str) -> str:
    """One character for one, so that the caret stays in line."""
    return char if char.isprintable() else " " if char.isspace() else "\ufffd"


class Problems:
    """The errors found while reading one source. A file that is no spec at all must not flood the screen."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.found: list[Diagnostic] = []

    def add(self, offset: int, message: str, help: str, field: str = "") -> None:
        if len(self.found) == MAX_PROBLEMS:
            raise self.fatal(offset, f"stopped after {MAX_PROBLEMS} problems", "is this file a task spec?")
        self.found.append(error(message, help, field=field, location=self.source.location(offset)))

    def fatal(self, offset: int, message: str, help: str) -> InputError:
        """The error to raise when reading cannot go on."""
        last = error(message, help, location=self.source.location(offset))
        return InputError(*sorted(self.found, key=file_order), last)

    def not_text(self, offset: int) -> InputError:
        return self.fatal(offset, "the file is not UTF-8 or UTF-16 text", "save it again as UTF-8")


def file_order(diagnostic: Diagnostic) -> tuple[int, int]:
    place = diagnostic.location or Location("")
    return place.line, place.column
