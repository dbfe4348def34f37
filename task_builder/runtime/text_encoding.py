"""The one place where the encoding of a spec or a data file is guessed."""

import json
import math

import charset_normalizer


def guess_encoding(sample: bytes) -> str:
    """The name of a Unicode encoding if the sample is valid in one, and otherwise of a Western code page.

    A few names among numbers are too little to tell code pages apart. So the library is offered only these, and
    is shown one character to judge the language by, which leaves it the first encoding that decodes the sample.
    """
    offered = [json.detect_encoding(sample).removesuffix("-sig"), "cp1252", "latin_1"]
    matches = charset_normalizer.from_bytes(
        sample, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=offered, preemptive_behaviour=False
    )
    return matches[0].encoding


def is_unicode(encoding: str) -> bool:
    """Takes a name that guess_encoding gave."""
    return encoding.startswith("utf")


def is_misread_utf8(text: str, code_page: str) -> bool:
    """Whether text that was read in a code page has the marks of UTF-8, as "JosÃ©" has."""
    try:
        return text.encode(code_page).decode() != text
    except UnicodeError:
        return False


def why_no_encoding(name: str) -> str:
    """Empty if Python has a text encoding of this name."""
    try:
        "a".encode(name)
    except (LookupError, ValueError, TypeError):
        return f"there is no text encoding {name!r}; give a name such as utf-8, cp1251 or shift_jis"
    return ""
