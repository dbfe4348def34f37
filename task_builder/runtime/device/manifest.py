"""program.json: all that an app must know to call a device program. README.md describes each field."""

import contextlib
import dataclasses
import enum
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..raw_columns import Column
from ..stored import NewerFormatError, from_plain, to_plain, versioned
from .encodings import Codec, Masked
from .vocabulary import Vocabulary

FORMAT_VERSION = 3  # 1 has no vocabularies, and 2 no raw columns.
PROGRAM, MANIFEST, FIRST_BROADCAST = "program.tflite", "program.json", "first_broadcast.bin"
PREDICTION = "prediction"  # The folder of the program that predicts, beside those of the phases.

# The signatures, their inputs beside the features, and their outputs.
BEGIN, STEP, FINISH = "begin", "step", "finish"
BROADCAST, STATE, COUNT, DRAWS, TICKET = "broadcast", "state", "count", "draws", "ticket"
NEXT_STATE, UPLOAD, ECHO = "next_state", "upload", "echo"


class Encoding(enum.Enum):
    """Of an upload, on its way to the sum."""

    FLOAT32 = Codec()
    MASKED_INT32 = Masked()


class DeviceError(Exception):
    """The program, the broadcast or the examples are at fault, so there is nothing to upload."""


class VocabularyError(DeviceError):
    """An example has a value that a vocabulary cannot take."""


@contextlib.contextmanager
def reading(name: str, other_cause: str) -> Iterator[None]:
    """For a JSON file that a device is given. `other_cause` is what it may be, if it is not damaged."""
    try:
        yield
    except NewerFormatError as failure:
        raise DeviceError(f"{name} {failure}; upgrade it") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as cause:
        raise DeviceError(f"{name} is damaged, or is {other_cause}") from cause


@dataclasses.dataclass(frozen=True)
class Part:
    """One tensor of a flat float32 vector."""

    name: str  # Of its port in the round.
    shape: tuple[int, ...]
    offset: int


@dataclasses.dataclass(frozen=True)
class Layout:
    size: int
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, shapes: Iterable[tuple[str, tuple[int, ...]]]) -> "Layout":
        parts, size = [], 0
        for name, shape in shapes:
            parts.append(Part(name, shape, size))
            size += math.prod(shape)
        return cls(size, tuple(parts))

    def pack(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([np.ravel(values[part.name]) for part in self.parts], dtype=np.float32)

    def unpack(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        return {p.name: vector[p.offset : p.offset + math.prod(p.shape)].reshape(p.shape) for p in self.parts}


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    input: str  # Of `step`.
    dtype: str  # "float32" or "int32".
    shape: tuple[int, ...]  # Of one example.
    minimum: float
    maximum: float
    is_label: bool
    ignored: int | None = None  # The label that marks padding. It may lie outside the range.
    # Makes the values above of what the app holds. Several features may then have one name.
    vocabulary: Vocabulary | None = None
    columns: tuple[Column, ...] = ()  # The app then holds these, by their own names, and not the feature.


@dataclasses.dataclass(frozen=True)
class Manifest:
    population_name: str
    phase: str
    program_sha256: str
    batch_size: int
    epochs: int
    max_batches: int | None  # Over all the epochs.
    min_example_count: int
    features: tuple[Feature, ...]
    class_names: tuple[str, ...]
    state_size: int
    draws_size: int  # 0 if `step` has no such input.
    broadcast: Layout
    upload: Layout
    upload_encoding: Encoding = Encoding.FLOAT32

    def to_json(self) -> str:
        # Apps that are already shipped can run any task without raw columns.
        version = FORMAT_VERSION if any(each.columns for each in self.features) else 2
        return manifest_json(to_plain(self), version)

    @classmethod
    def from_json(cls, data: bytes) -> "Manifest":
        with reading(MANIFEST, "not a device program's"):
            return from_plain(cls, versioned(data, FORMAT_VERSION))


def manifest_json(fields: dict[str, Any], version: int) -> str:
    """A feature has a vocabulary or columns only if it uses them. Indenting would double those in size."""
    optional = ("vocabulary", "columns")
    features = [
        {name: value for name, value in each.items() if value or name not in optional}
        for each in fields["features"]
    ]
    indent = None if any(name in each for each in features for name in optional) else 2
    return json.dumps({"format_version": version, **fields, "features": features}, indent=indent) + "\n"
