"""NumPy's .npz archives, read a few rows at a time. np.load would hold each whole array."""

import contextlib
import itertools
import math
import pathlib
import shutil
import tempfile
import tokenize
import zipfile
from collections.abc import Iterator

import numpy as np

from ..schema import ExampleSchema
from .columns import ClientColumn, Names
from .errors import DataError
from .examples import chunk_rows, encode_examples, require_equal_lengths


def npz_rows(path: pathlib.Path, schema: ExampleSchema, client: ClientColumn) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as stack:
        try:
            names, client_name = _find_arrays(archive, schema, client)
            arrays = {name: _Array(archive, name, stack) for name in [*names.values(), client_name] if name}
            require_equal_lengths({name: array.shape[0] for name, array in arrays.items()})
            total, step = arrays[names[schema.label.name]].shape[0], chunk_rows(schema)
            for start in range(0, total, step):
                chunk = {name: array.read(start, min(step, total - start)) for name, array in arrays.items()}
                examples = encode_examples(
                    schema, {key: chunk[name] for key, name in names.items()}, first_row=start
                )
                ids = _ids(client_name, chunk[client_name], start) if client_name else itertools.repeat("")
                yield from zip(ids, examples, strict=False)
        except DataError as problem:
            raise DataError(f"{path}: {problem}") from None


def _find_arrays(
    archive: zipfile.ZipFile, schema: ExampleSchema, client: ClientColumn
) -> tuple[dict[str, str], str]:
    """Each feature's array, and the client's if it is needed."""
    found = Names(
        [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")], "array"
    )
    if not found.names:
        raise DataError(
            "this zip file or spreadsheet holds no NumPy array; unzip it, or save the sheet as CSV"
        )
    names = {}
    for feature in schema.features:
        index = found.find_feature(feature, schema)
        if index is None:
            raise DataError(f"{found.lacks(feature.name)}; save it with np.savez(file, {feature.name}=...)")
        names[feature.name] = found.names[index]
    index = found.find_client(client) if client.required else None
    return names, "" if index is None else found.names[index]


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


def _ids(name: str, values: np.ndarray, start: int) -> Iterator[str]:
    if values.size != len(values):
        raise DataError(f"each row of {name!r} has shape {values.shape[1:]}, but must be one client's id")
    for row, value in enumerate(values.ravel().tolist(), start):
        if isinstance(value, bytes):
            value = value.decode(errors="backslashreplace")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, int | str) or value == "":
            raise DataError(f"{name}[{row}] is {value!r}, but a client's id must be text or a whole number")
        yield str(value)
