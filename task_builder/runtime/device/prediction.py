"""The program that predicts: its program.json, and the call. README.md describes each field."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from ..stored import from_plain, to_plain, versioned
from .client import Call, checked_columns
from .manifest import ECHO, MANIFEST, TICKET, DeviceError, Feature, manifest_json, reading

FORMAT_VERSION = 1
PREDICT, WEIGHTS = "predict", "weights"  # The signature, and its input beside the features and the ticket.

# What an output gives along its last axis. The singular ones are one unit, for two classes.
LOGITS, PROBABILITIES, LOGIT, PROBABILITY = "logits", "probabilities", "logit", "probability"
VALUES = "values"


@dataclasses.dataclass(frozen=True)
class ModelOutput:
    name: str  # Empty if the model has no other.
    tensor: str  # Of `predict`.
    shape: tuple[int, ...]  # Of one example.
    class_names: tuple[str, ...]
    gives: str


@dataclasses.dataclass(frozen=True)
class PredictionManifest:
    population_name: str
    program_sha256: str
    weights_size: int
    features: tuple[Feature, ...]
    outputs: tuple[ModelOutput, ...]

    def to_json(self) -> str:
        return manifest_json(to_plain(self), FORMAT_VERSION)

    @classmethod
    def from_json(cls, data: bytes) -> "PredictionManifest":
        with reading(f"the model's {MANIFEST}", "another program's"):
            return from_plain(cls, versioned(data, FORMAT_VERSION))


def output_values(
    manifest: PredictionManifest, call: Call, weights: np.ndarray, examples: Mapping[str, ArrayLike]
) -> list[np.ndarray]:
    """Each of the model's outputs, with a row for each example. Raises DeviceError if an example does not fit."""
    columns, count = checked_columns(manifest, examples)
    values = [np.empty((count, *each.shape), np.float32) for each in manifest.outputs]
    for row in range(count):
        inputs = {name: column[row : row + 1] for name, column in columns.items()}
        results = call(PREDICT, {**inputs, WEIGHTS: weights, TICKET: np.array([row + 1], np.int32)})
        if results[ECHO][0] != row + 1:
            raise DeviceError(f"the program's {PREDICT} stopped before its end")
        for array, output in zip(values, manifest.outputs, strict=True):
            array[row] = results[output.tensor].reshape(output.shape)
    return values
