"""A data file's bytes, as text."""

import codecs
import contextlib
import functools
import io
import pathlib
import re
from collections.abc import Generator, Iterator

from ..text_encoding import guess_encoding, is_misread_utf8, is_unicode, why_no_encoding
from . import files
from .errors import DataError, LeftOut, refuse_row

STATE_ENCODING = "state its encoding with --encoding, or at a site with TASK_BUILDER_SITE_ENCODING"
LONGEST_LINE = 32 << 20  # In characters.
_BLOCK = 1 << 19  # Characters.
_GUESSED_FROM = 4 << 20  # Bytes. The whole file may not fit in memory.
_UNDECODED = re.compile("[\ud800-\udfff]")
# Unlike surrogateescape, it takes any bytes, as a broken character of UTF-16 needs.
_MARK_UNDECODED = "task_builder.mark_undecoded"
codecs.register_error(_MARK_UNDECODED, lambda fault: ("\udcff", fault.end))  # type: ignore[attr-defined]


class TextFile:
    """Bytes that do not decode are kept as surrogates, since they do no harm in a column that is not used."""

    def __init__(self, path: pathlib.Path, stated: str | None, *, never_fails: bool = False) -> None:
        if stated and (problem := why_no_encoding(stated)):
            raise DataError(problem)
        self.path = path
        self._errors = _MARK_UNDECODED if never_fails else "surrogateescape"
        self.encoding = stated or _guessed(path)
        self.is_doubtful = not stated and not is_unicode(self.encoding)

    @contextlib.contextmanager
    def open(self) -> Iterator[io.TextIOWrapper]:
        with io.TextIOWrapper(files.open_bytes(self.path), self.encoding, self._errors, newline="") as text:
            try:
                if text.read(1) != "\ufeff":
                    text.seek(0)
                yield text
            except UnicodeError:
                raise DataError(
                    f"{self.path} is cut short, or is not {self.encoding} text; {STATE_ENCODING}"
                ) from None

    def lines(self, left_out: LeftOut | None = None) -> Generator[str, None, None]:
        with contextlib.closing(self.blocks(left_out)) as blocks:
            for block in blocks:
                yield from io.StringIO(block, newline="")

    def blocks(self, left_out: LeftOut | None = None) -> Generator[str, None, None]:
        """Of whole lines. No more of a line than the limit is ever in memory. At a site, a longer one is left out."""
        with self.open() as text:
            before = 0
            while block := text.read(min(_BLOCK, LONGEST_LINE)):
                whole = max(block.rfind("\n"), block.rfind("\r")) + 1
                block += text.readline(LONGEST_LINE - (len(block) - whole))
                if len(block) - whole == LONGEST_LINE and block[-1] not in "\r\n":
                    yield block[:whole]
                    refuse_row(
                        f"{self.path}: line {before + _count_lines(block) + 1} is longer than the limit of "
                        f"{LONGEST_LINE:,} characters; write each example on a line of its own, "
                        "or save the table as Parquet",
                        left_out,
                    )
                    pieces = iter(functools.partial(text.readline, LONGEST_LINE), "")
                    next((piece for piece in pieces if piece[-1] in "\r\n"), None)
                    before, block = before + _count_lines(block), "\n"
                before += _count_lines(block)
                yield block

    def start(self) -> str:
        with self.open() as text:
            return text.read(4096)

    def why_garbled(self, value: str) -> str:
        """Completes "the value ...", or is empty if nothing shows that the value was decoded wrongly."""
        if _UNDECODED.search(value):
            return (
                f"is not {self.encoding} text, so the file is in another encoding or mixes two encodings; "
                f"save all of it as UTF-8, or {STATE_ENCODING}"
            )
        if self.is_doubtful and is_misread_utf8(value, self.encoding):
            return (
                "is UTF-8, and other text in the file is not: it mixes two encodings; save all of it as UTF-8"
            )
        return ""


def _count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def _guessed(path: pathlib.Path) -> str:
    with files.open_bytes(path) as file:
        start = file.read(
            _GUESSED_FROM
        )  # It ends between two characters of UTF-16, but UTF-8 needs a line's end.
        return guess_encoding(start if b"\0" in start else start + file.readline(_GUESSED_FROM))
