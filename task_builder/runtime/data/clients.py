"""What a simulation asks of its data."""

from collections.abc import Sequence
from typing import Protocol

from .findings import Findings


class Clients(Protocol):
    """Clients by index. Any thread may call it. count() and examples() may raise DataError."""

    ids: Sequence[str]  # In an order that depends on the data alone.
    fingerprint: str  # Changes when the data, or the way it is split, does.
    findings: Findings  # Empty for a folder of TFRecord files, which is read a client at a time.

    def count(self, index: int) -> int: ...

    def examples(self, index: int) -> list[bytes]:
        """Serialized tf.train.Examples that fit the schema."""

    def close(self) -> None:
        """Frees any temporary file now, rather than when the process ends."""
