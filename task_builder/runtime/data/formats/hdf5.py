"""TFF's HDF5 layout: a data set examples/<client>/<feature>, with a row for each example."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import DataError, listed, quoted
from ..examples import require_equal_lengths
from ..table import Chunk, Source, Table, sliced


class Hdf5Table(Table):
    noun = "array"
    of_arrays = groups_clients = True

    def __init__(self, source: Source) -> None:
        self.path = source.path
        with self._explained(), contextlib.closing(self._clients()) as clients:
            self.names = next((list(map(str, group)) for _, group in clients), [])
        self.lists = range(len(self.names))

    def chunks(self, columns: Sequence[int], size: int) -> Iterator[Chunk]:
        with self._explained():
            for client, group in self._clients():
                place = f"{self.path}: client {quoted(client)}"
                arrays = {column: group.get(self.names[column]) for column in columns}
                for column, array in arrays.items():
                    if not getattr(array, "shape", None):
                        raise DataError(f"{place} has no array {quoted(self.names[column])} with rows")
                total = require_equal_lengths({self.names[i]: len(each) for i, each in arrays.items()}, place)
                yield from sliced(arrays, total, size, client)

    def _clients(self) -> Any:
        import h5py

        with self.path.open("rb") as raw, h5py.File(raw) as file:
            clients = file.get("examples")
            if not isinstance(clients, h5py.Group) or not len(clients):
                raise DataError(
                    f"{self.path} is an HDF5 file, but has no group examples/<client> as TFF's have, only "
                    f"{listed(list(map(str, file)))}; save its arrays with np.savez"
                )
            for client in clients:
                if not isinstance(group := clients[client], h5py.Group):
                    raise DataError(f"{self.path}: examples/{quoted(str(client))} is not a group of arrays")
                yield str(client), group

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        # h5py maps the library's failures to all of these.
        except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as problem:
            raise DataError(
                f"{self.path} is a damaged HDF5 file, or is cut short ({problem}); copy or write it again"
            ) from None
