"""Reads people's data files as the serialized tf.train.Examples that a device would hold."""

from ..data_settings import DataSettings
from .clients import Clients
from .errors import DataError
from .examples import encode_examples
from .records import write_records
from .sources import open_clients, read_examples
from .split import Split

__all__ = [
    "Clients",
    "DataError",
    "DataSettings",
    "Split",
    "encode_examples",
    "open_clients",
    "read_examples",
    "write_records",
]
