"""Parses protobuf text format. Unlike protobuf's own parser it keeps positions and goes on after an error."""

import re

from google.protobuf.descriptor import Descriptor

from task_builder.spec.text.schema import ROOT
from task_builder.spec.text.source import Problems
from task_builder.spec.text.syntax import MAX_DEPTH, Entry, Kind, Scalar, Token, tokenize, too_deep
from task_builder.support.diagnostics import quoted, shortened

_NAME = re.compile(r"[^\W\d][\w.-]*")
_CLOSER = {"{": "}", "<": ">"}

# The message types of the open blocks, outermost first; None for a block that the schema does not know.
Scope = tuple[Descriptor | None, ...]


def parse_text(problems: Problems) -> list[Entry]:
    return _Parser(problems).entries((ROOT,), None, "")


class _Parser:
    """Recursive descent. When the braces do not balance, the schema says where one is missing or spare."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._tokens = tokenize(problems)
        self._index = 0
        self._path: list[str] = []  # The names of the field being read and of the blocks round it.
        self._suspect: Token | None = None  # A block whose closing brace is indented as if it were another's.
        self._unclosed = sum(token.is_mark("{<") - token.is_mark("}>") for token in self._tokens)

    def entries(self, scope: Scope, owner: Token | None, closer: str) -> list[Entry]:
        """The fields of the block named `owner`, or of the whole file."""
        if len(scope) > MAX_DEPTH + 1:  # Recovery can nest deeper than the braces do.
            raise too_deep(self._problems, self._next.offset)
        entries: list[Entry] = []
        while True:
            token = self._next
            if token.kind is Kind.END or (self._unclosed > 0 and _belongs_outside(token, scope)):
                if owner:
                    self._report_unclosed(owner, closer)
                return entries
            if token.is_mark("}>"):
                self._take()
                if owner and not (self._unclosed < 0 and _belongs_only_inside(self._next, scope)):
                    if token.text != closer:
                        self._report(token, f"{token.text} cannot close this block", f"use {closer}")
                    if self._unclosed > 0 and not self._suspect and self._is_outdented(token, owner):
                        self._suspect = owner
                    return entries
                self._unclosed += 1
                self._report(token, f"this {token.text} closes nothing", "remove it")
            elif token.kind is Kind.WORD and _NAME.fullmatch(token.text):
                self._path.append(shortened(token.text))
                entries += self._field(self._take(), scope)
                self._path.pop()
                self._accept(",;")
            else:
                self._report(token, f"expected a field name, found {_shown(token)}", "write name: value")
                self._skip_line(token, scope)

    def _field(self, name: Token, scope: Scope) -> list[Entry]:
        field = scope[-1].fields_by_name.get(name.text) if scope[-1] else None
        inner = (*scope, field.message_type if field else None)
        label, path = self._path[-1], ".".join(self._path)
        if self._next.is_mark("="):
            self._report(self._next, f"{path} is followed by =", f"write {label}: value")
        has_colon = self._accept(":=")
        if self._next.is_mark("{<"):
            return [Entry(name.text, name.offset, self._block(name, inner))]
        if self._accept("["):
            return self._list(name, inner)
        if inner[-1] and self._unclosed < 0:
            self._unclosed += 1
            self._report(name, f"{path} has no opening brace", f"write {label} {{")
            return [Entry(name.text, name.offset, self.entries(inner, name, "}"))]
        if not self._at_value() or not (has_colon or self._same_line(name, self._next)):
            if field or has_colon:
                form = f"{label} {{ ... }}" if inner[-1] else f"{label}: value"
                self._report(name, f"{path} has no value", f"write {form}, or remove it")
                return [Entry(name.text, name.offset, None)]
        elif has_colon or field:
            if not has_colon:
                self._report(name, f"{path} needs a colon before its value", f"write {label}: value")
            return [Entry(name.text, name.offset, self._scalar())]
        self._report(name, f"{quoted(name.text)} is not a field with a value", "start a comment with #")
        self._skip_line(name, scope)
        return []

    def _block(self, name: Token, scope: Scope) -> list[Entry]:
        return self.entries(scope, name, _CLOSER[self._take().text])

    def _list(self, name: Token, scope: Scope) -> list[Entry]:
        items: list[Entry] = []
        while not self._accept("]"):
            offset = self._next.offset
            if self._next.is_mark("{<"):
                items.append(Entry(name.text, offset, self._block(name, scope), in_list=True))
            elif self._at_value():
                items.append(Entry(name.text, offset, self._scalar(), in_list=True))
            else:
                self._report(name, f"the list of {shortened(name.text)} is never closed", "end it with ]")
                return items
            self._accept(",")
        return items

    def _at_value(self) -> bool:
        """Whether a scalar comes next, rather than the name of the following field."""
        if self._next.kind is Kind.WORD:
            return not (_NAME.fullmatch(self._next.text) and self._tokens[self._index + 1].is_mark(":{<"))
        return self._next.kind in (Kind.STRING, Kind.BROKEN)

    def _scalar(self) -> Scalar | None:
        parts = [self._take()]
        if parts[0].kind is Kind.WORD:
            return Scalar(parts[0].text, is_string=False)
        while self._next.kind in (Kind.STRING, Kind.BROKEN):
            parts.append(self._take())
        if any(part.kind is Kind.BROKEN for part in parts):
            return None
        return Scalar("".join(part.text for part in parts), is_string=True)

    def _skip_line(self, start: Token, scope: Scope) -> None:
        """Drops the rest of a line that makes no sense, and any block that it opens."""
        while self._next.kind is not Kind.END and self._same_line(start, self._next):
            if self._next.is_mark("}>") or (self._next is not start and _is_field(self._next, scope[-1])):
                return
            if self._next.is_mark("{<"):
                self._block(start, (*scope, None))
            else:
                self._take()

    def _report_unclosed(self, owner: Token, closer: str) -> None:
        self._unclosed -= 1
        line = self._problems.source.line_number(self._next.offset)
        place = "at the end" if self._next.kind is Kind.END else f"before {self._next.text}, on line {line}"
        if self._suspect:
            owner, place, self._suspect = self._suspect, "after its last field", None
        self._report(owner, f"the block {shortened(owner.text)} is never closed", f"add {closer} {place}")

    def _is_outdented(self, brace: Token, owner: Token) -> bool:
        indentation = self._problems.source.indentation
        return not self._same_line(brace, owner) and indentation(brace.offset) < indentation(owner.offset)

    def _report(self, token: Token, message: str, help: str) -> None:
        if token.kind is not Kind.BROKEN:
            self._problems.add(token.offset, message, help, ".".join(self._path))

    def _same_line(self, first: Token, second: Token) -> bool:
        line_number = self._problems.source.line_number
        return line_number(first.offset) == line_number(second.offset)

    @property
    def _next(self) -> Token:
        return self._tokens[self._index]

    def _take(self) -> Token:
        self._index += 1
        return self._tokens[self._index - 1]

    def _accept(self, marks: str) -> bool:
        found = self._next.is_mark(marks)
        self._index += found
        return found


def _is_field(token: Token, message: Descriptor | None) -> bool:
    return token.kind is Kind.WORD and message is not None and token.text in message.fields_by_name


def _belongs_outside(token: Token, scope: Scope) -> bool:
    return not _is_field(token, scope[-1]) and any(_is_field(token, outer) for outer in scope[:-1])


def _belongs_only_inside(token: Token, scope: Scope) -> bool:
    return _is_field(token, scope[-1]) and not _is_field(token, scope[-2])


def _shown(token: Token) -> str:
    return f"the string {quoted(token.text)}" if token.kind is Kind.STRING else quoted(token.text)
