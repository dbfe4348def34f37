"""How diagnostics quote the user's text and guess at what was meant."""

import difflib
from collections.abc import Iterable, Sequence

_LONGEST_QUOTE = 60
_MOST_PHRASES = 10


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
