"""Has pyarrow split CSV text and convert its numbers, a column at a time. It is left to guess nothing.

Every cell is read as text. A block in which pyarrow and the csv module could differ is not read here.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


class ArrowTexts(Sequence):
    """A column's cells, which become Python's strings only if something looks at them one by one."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        return ArrowTexts(self._array[index]) if isinstance(index, slice) else self.tolist()[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tolist())

    def tolist(self) -> list[str]:
        return self._strings

    @functools.cached_property
    def _strings(self) -> list[str]:
        return self._array.to_numpy(zero_copy_only=False).tolist()

    def joined(self) -> bytes:
        _, offsets, data = self._array.buffers()
        start, end = np.frombuffer(offsets, np.int32)[[self._array.offset, self._array.offset + len(self)]]
        return data[start:end].to_pybytes()

    def numbers(self, kind: type, *, has_commas: bool, has_spaces: bool) -> np.ndarray:
        """Raises ValueError for a cell that is not a number of this kind."""
        from pyarrow import compute

        array = compute.replace_substring(self._array, ",", ".") if has_commas else self._array
        array = compute.ascii_trim(array, " ") if has_spaces else array
        return array.cast("float64" if kind is float else "int64").to_numpy(
            zero_copy_only=False, writable=True
        )


def split_block(
    block: str, delimiter: str, width: int, columns: Sequence[int], last_name: str
) -> dict[int, ArrowTexts] | None:
    """Those columns of whole lines. None unless each row has `width` cells, and none is blank or repeats the header."""
    import pyarrow.csv
    from pyarrow import compute

    names = [str(column) for column in range(width)]
    try:
        data = block.encode()
        # pyarrow would drop a byte-order mark. Between spaces, only the csv module takes a run of them as one.
        if block[0] == "\ufeff" or delimiter == " " or not _has_plain_quotes(data, ord(delimiter)):
            return None
        table = pyarrow.csv.read_csv(
            pyarrow.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pyarrow.string()),
                include_columns=[names[column] for column in sorted({0, width - 1, *columns})],
                check_utf8=False,
            ),
        )
    except ValueError:  # A ragged row, or a byte that did not decode.
        return None
    first, last = (compute.utf8_trim_whitespace(table[name]) for name in (names[0], names[-1]))
    is_blank = compute.and_(compute.equal(first, ""), compute.equal(last, ""))
    if compute.any(compute.or_(is_blank, compute.equal(last, last_name.strip()))).as_py():
        return None
    arrays = (table[names[column]].combine_chunks() for column in columns)
    if " " in block:  # As the csv module skips those before a cell.
        arrays = (compute.ascii_ltrim(array, " ") for array in arrays)
    return dict(zip(columns, map(ArrowTexts, arrays), strict=True))


def _has_plain_quotes(data: bytes, delimiter: int) -> bool:
    """Whether each opens a cell, closes one, or is doubled inside one."""
    codes = np.frombuffer(b"\n" + data + b"\n", np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    outside = np.concatenate([codes[quotes[::2] - 1], codes[quotes[1::2] + 1]])
    return len(quotes) % 2 == 0 and bool(np.isin(outside, [delimiter, *b'"\r\n']).all())
