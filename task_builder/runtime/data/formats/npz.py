"""NumPy's .npz archives, read a few rows at a time. np.load would hold each whole array."""

import contextlib
import math
import shutil
import tempfile
import tokenize
import zipfile
from collections.abc import Iterator, Sequence

import numpy as np

from ..errors import DataError
from ..examples import require_equal_lengths
from ..table import Chunk, Source, Table


class NpzTable(Table):
    noun = "array"
    of_arrays = True

    def __init__(self, source: Source) -> None:
        self.path = source.path
        with zipfile.ZipFile(self.path) as archive:
            members = archive.namelist()
        self.names = [name.removesuffix(".npy") for name in members if name.endswith(".npy")]
        self.lists = range(len(self.names))
        if "xl/workbook.bin" in members or "content.xml" in members:
            raise DataError(f"{self.path} is a spreadsheet's workbook; save the sheet as CSV or .xlsx")
        if not self.names:
            raise DataError(
                f"{self.path} is a zip file that holds no NumPy array, nor just one table; unzip it"
            )

    def chunks(self, columns: Sequence[int], size: int) -> Iterator[Chunk]:
        with zipfile.ZipFile(self.path) as archive, contextlib.ExitStack() as stack:
            try:
                arrays = {column: _Array(archive, self.names[column], stack) for column in columns}
            except DataError as problem:
                raise DataError(f"{self.path}: {problem}") from None
            lengths = {self.names[column]: array.shape[0] for column, array in arrays.items()}
            total = require_equal_lengths(lengths, str(self.path))
            for start in range(0, total, size):
                rows = range(start, min(start + size, total))
                yield Chunk(rows, {column: array.read(start, len(rows)) for column, array in arrays.items()})


class _Array:
    def __init__(self, archive: zipfile.ZipFile, name: str, stack: contextlib.ExitStack) -> None:
        try:
            self._file = stack.enter_context(archive.open(f"{name}.npy"))
            old = np.lib.format.read_magic(self._file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            self.shape, self._by_column, self._dtype = read_header(self._file)
        except (ValueError, tokenize.TokenError, RuntimeError) as problem:  # The last is for a password.
            raise DataError(
                f"cannot read the array {name!r} ({problem}); save it again with np.savez"
            ) from None
        if self._dtype.hasobject:
            raise DataError(
                f"the array {name!r} holds Python objects, which are not safe to load; "
                "convert it with .astype(str) or .astype(float) before saving"
            )
        stored = archive.getinfo(f"{name}.npy").file_size - self._file.tell()
        if not self.shape or not stored or stored != math.prod(self.shape) * self._dtype.itemsize:
            raise DataError(f"the array {name!r}, of shape {self.shape}, is empty, cut short or has no rows")
        self._row_bytes = stored // self.shape[0]
        if self._by_column:  # As pandas often gives. A row's values lie far apart, so unpack the array first.
            packed, self._file = self._file, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(packed, self._file)
            self._file.flush()

    def read(self, start: int, rows: int) -> np.ndarray:
        """Call it for consecutive rows."""
        shape = (rows, *self.shape[1:])
        if not self._by_column:
            return np.frombuffer(self._file.read(rows * self._row_bytes), self._dtype).reshape(shape)
        parts = []
        for column in range(math.prod(shape[1:])):
            self._file.seek((column * self.shape[0] + start) * self._dtype.itemsize)
            parts.append(self._file.read(rows * self._dtype.itemsize))
        return np.frombuffer(b"".join(parts), self._dtype).reshape(shape, order="F")
