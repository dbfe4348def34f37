"""The pieces that a report is laid out from. The page and the terminal each draw them their own way.

Every string here is plain text. Whoever draws it does the escaping.
"""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Block:
    @property
    def kind(self) -> str:
        return type(self).__name__


@dataclasses.dataclass(frozen=True)
class Heading(Block):
    text: str


@dataclasses.dataclass(frozen=True)
class Paragraph(Block):
    text: str


@dataclasses.dataclass(frozen=True)
class Bullets(Block):
    items: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Facts(Block):
    rows: Sequence[tuple[str, str]]  # A label and its value.

    @classmethod
    def known(cls, *rows: tuple[str, str]) -> "Facts":
        """Leaves out the rows that have no value."""
        return cls([(label, value) for label, value in rows if value])


@dataclasses.dataclass(frozen=True)
class Table(Block):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()  # Columns of figures.
    code: Sequence[int] = ()  # Columns of identifiers.
    flagged: Sequence[int] = ()  # Rows that a reviewer should stop at.
    starts: Sequence[int] = ()  # Rows that begin a group.


@dataclasses.dataclass(frozen=True)
class Notice(Block):
    message: str
    help: str = ""
    place: str = ""


@dataclasses.dataclass(frozen=True)
class Folded(Block):
    """Detail that the page shows on request, and the terminal leaves out."""

    title: str
    blocks: Sequence[Block]


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]  # A section without any is left out.


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def tensor_type(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]" if shape else dtype
