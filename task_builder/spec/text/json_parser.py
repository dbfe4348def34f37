"""Parses protobuf JSON. The standard library checks the syntax; this walks the text to find the positions."""

import json
import re
from collections.abc import Iterator

from task_builder.spec.text.source import Problems
from task_builder.spec.text.syntax import MAX_DEPTH, Entry, Scalar, too_deep

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_TOKEN = re.compile(rf'{_STRING}|[{{}}\[\]]|[^\s{{}}\[\]:,"]+')
_PASTED = re.compile(rf'({_STRING})|[“”]([^“”"\n]*+)[“”]|[^\S\n]|[\u200b\ufeff]')
_CAUSES = {
    r"\s*(//|/\*|#)": "JSON has no comments: remove it, or use text format (.textproto), which has",
    r"(?<=\d,)\d": "a comma cannot be part of a number: write 0.5 or 1000",
    r",?\s*[}\]]": "JSON allows no comma after the last item",
    "```": "remove the Markdown fence round it",
    r"'": "JSON strings take double quotes",
    r"\A\s*\w+\s*[:{]": "this looks like text format: rename the file to end in .textproto",
}

Tokens = Iterator[re.Match[str]]


def parse_json(problems: Problems) -> list[Entry]:
    # Each pasted character is swapped for one plain character, so that positions still hold.
    text = _PASTED.sub(_plain, problems.source.text)
    if "\ufffd" in text:
        raise problems.not_text(text.index("\ufffd"))
    if not text.strip():
        return []
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth > MAX_DEPTH:
            raise too_deep(problems, token.start())
    try:
        document = json.loads(text, parse_int=str)
    except json.JSONDecodeError as failure:
        causes = (help for pattern, help in _CAUSES.items() if re.compile(pattern).match(text, failure.pos))
        help = next(causes, "check the commas, quotes and brackets up to here")
        raise problems.fatal(failure.pos, f"this is not valid JSON: {failure.msg}", help) from None
    if not isinstance(document, dict):
        raise problems.fatal(0, "a JSON spec must be one object", 'write {"population_name": ...}')
    tokens = _TOKEN.finditer(text)
    next(tokens)
    return _members(tokens, problems)


def _plain(match: re.Match[str]) -> str:
    return match[1] or (" " if match[2] is None else f'"{match[2]}"')


def _members(tokens: Tokens, problems: Problems) -> list[Entry]:
    entries: list[Entry] = []
    while (key := next(tokens))[0] != "}":
        name, first = _string(key[0]), next(tokens)
        if first[0] == "[":
            while (item := next(tokens))[0] != "]":
                entries.append(Entry(name, item.start(), _value(item, tokens, problems), in_list=True))
        else:
            entries.append(
                Entry(name, key.start(), _value(first, tokens, problems), is_null=first[0] == "null")
            )
    return entries


def _value(first: re.Match[str], tokens: Tokens, problems: Problems) -> Scalar | list[Entry]:
    if first[0] == "[":
        raise problems.fatal(first.start(), "a list cannot hold a list", "remove the inner brackets")
    if first[0] == "{":
        return _members(tokens, problems)
    is_string = first[0].startswith('"')
    return Scalar(_string(first[0]) if is_string else first[0], is_string)


def _string(literal: str) -> str:
    """Half a surrogate pair is valid JSON but not text; as NUL it is refused with the control characters."""
    return re.sub("[\ud800-\udfff]", "\0", json.loads(literal))
