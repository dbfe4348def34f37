"""The tokens of a spec, and the tree that both parsers make of them."""

import dataclasses
import enum
import re

from task_builder.spec.text.source import Problems
from task_builder.support.diagnostics import InputError, shortened


class Kind(enum.Enum):
    WORD = enum.auto()  # A name, a number, or anything else without quotes.
    STRING = enum.auto()
    BROKEN = enum.auto()  # Already reported.
    MARK = enum.auto()
    END = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True)
class Token:
    kind: Kind
    text: str
    offset: int

    def is_mark(self, marks: str) -> bool:
        return self.kind is Kind.MARK and self.text in marks


_SPACES = r"\s\u200b-\u200f\u2060\ufeff\x1a"
_QUOTES = "\"'“”„‘’‚«»"
_TOKEN = re.compile(
    rf"""
      (?P<blank>    [{_SPACES}]+ | \#.* )
    | (?P<comment>  //.* | /\*(?s:.*?)(?:\*/|\Z) )
    | (?P<string>   "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+'
                  | [“”„«»](?:[^“”"«»\\\n]|\\.)*+[“”"«»] | [‘’‚](?:[^‘’'\\\n]|\\.)*+[‘’']
                  | "[^"”\n]*+” | '[^'’\n]*+’ )
    | (?P<unclosed> [{_QUOTES}][^}}\n]* )
    | (?P<mark>     [{{}}<>\[\]:,;=] )
    # "0,1", "1 000" and "gs://a" stay whole, so that each gets one message that names its cause.
    | (?P<word>     (?: ://+ | (?<=\d)[,'’\ \u00a0\u202f](?=\d)
                      | (?!//|/\*)[^{_SPACES}{_QUOTES}\#{{}}<>\[\]:,;=] )++ )
    """,
    re.VERBOSE,
)
_ESCAPE = re.compile(rb"\\([0-7]{1,3}|[xX][0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_NAMED_ESCAPES = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))


def tokenize(problems: Problems) -> list[Token]:
    """The source's tokens, then END twice, so that looking one ahead is always safe."""
    text = problems.source.text
    tokens = []
    depth = 0
    for match in _TOKEN.finditer(text):
        group, written, offset = match.lastgroup, match.group(), match.start()
        if group == "blank":
            continue
        if group == "comment":
            problems.add(offset, f"{written[:2]} does not start a comment in a spec", "use # instead")
        elif "\ufffd" in written:
            raise problems.not_text(offset + written.index("\ufffd"))
        elif group == "unclosed":
            problems.add(offset, "this string has no closing quote", "close it on the same line")
            tokens.append(Token(Kind.BROKEN, written, offset))
        elif group == "string":
            tokens.append(_string(written[1:-1], offset, problems))
        else:
            tokens.append(Token(Kind.MARK if group == "mark" else Kind.WORD, written, offset))
            depth += tokens[-1].is_mark("{<[") - tokens[-1].is_mark("}>]")
            if depth > MAX_DEPTH:
                raise too_deep(problems, offset)
    return [*tokens, *[Token(Kind.END, "", len(text.rstrip()))] * 2]


def _string(content: str, offset: int, problems: Problems) -> Token:
    try:
        return Token(Kind.STRING, _ESCAPE.sub(_unescape, content.encode()).decode(), offset)
    except (KeyError, ValueError, OverflowError):
        problems.add(
            offset,
            f'"{shortened(content)}" has a backslash that starts no valid escape',
            "write \\\\ for a backslash; in a path, use /",
        )
        return Token(Kind.BROKEN, content, offset)


def _unescape(match: re.Match[bytes]) -> bytes:
    escape = match[1]
    if escape[:1] in b"01234567":
        return bytes([int(escape, 8)])
    if len(escape) == 1:
        return bytes([_NAMED_ESCAPES[escape[0]]])
    code = int(escape[1:], 16)
    return bytes([code]) if escape[:1] in b"xX" else chr(code).encode()


MAX_DEPTH = 16


@dataclasses.dataclass(frozen=True)
class Scalar:
    text: str  # For a string, its content with the escapes undone.
    is_string: bool


@dataclasses.dataclass(frozen=True)
class Entry:
    """One field as written. A list gives one entry per item."""

    name: str
    offset: int
    value: "Scalar | list[Entry] | None"  # None when it could not be read, which has been reported.
    in_list: bool = False
    is_null: bool = False  # In protobuf JSON, null leaves a field unset.


def too_deep(problems: Problems, offset: int) -> InputError:
    return problems.fatal(
        offset, f"nesting is deeper than the limit of {MAX_DEPTH} levels", "no spec needs more than 5"
    )
