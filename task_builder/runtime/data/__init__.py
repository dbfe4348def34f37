"""Reads people's data files as the serialized tf.train.Examples that a device would hold."""

from task_builder.runtime.data.clients import Clients
from task_builder.runtime.data.errors import DataError
from task_builder.runtime.data.examples import encode_examples
from task_builder.runtime.data.records import write_records
from task_builder.runtime.data.sources import open_clients, read_examples
from task_builder.runtime.data.split import Split
from task_builder.runtime.data_settings import DataSettings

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
