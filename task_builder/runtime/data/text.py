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
_BLOCK = 1 << 16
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
        self.encoding = stated or guess_encoding(_sample(path))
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
        """No more of a line than the limit is ever in memory. At a site, one that is too long comes as a blank line."""
        with self.open() as text:
            pieces = iter(functools.partial(text.readline, LONGEST_LINE), "")
            for number, line in enumerate(pieces, 1):
                if len(line) == LONGEST_LINE and line[-1] not in "\r\n":
                    refuse_row(
                        f"{self.path}: line {number} is longer than the limit of {LONGEST_LINE:,} characters; "
                        "write each example on a line of its own, or save the table as Parquet",
                        left_out,
                    )
                    next((piece for piece in pieces if piece[-1] in "\r\n"), None)
                    line = "\n"
                yield line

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


def _sample(path: pathlib.Path) -> bytes:
    """The file's first block, and its first block that is not ASCII. The whole file may not fit in memory."""
    with files.open_bytes(path) as file:

        def block() -> bytes:
            data = bytearray(file.read(_BLOCK))
            # So as not to end inside a character.
            while not data[-2:].isascii() and len(data) < 16 * _BLOCK and (more := file.read(4)):
                data += more
            return bytes(data)

        first = block()
        return first + next((each for each in iter(block, b"") if not each.isascii()), b"")
