"""A bundle's model/ folder: the initial weights, and what export needs to give the user's kind of model back."""

import collections
import dataclasses
import json
import pathlib
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.models.formats import FORMATS, Format
from task_builder.models.model import Model
from task_builder.support.diagnostics import Diagnostic

DESCRIPTION_FILE = "model.json"
INFERENCE_FILE = "inference.pb"
WEIGHTS_FILE = "weights.npz"


@dataclasses.dataclass(frozen=True)
class Origin:
    format: Format
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # What that format's writer needs.
    warnings: tuple[Diagnostic, ...] = ()

    @property
    def kind(self) -> str:
        return FORMATS[self.format].kind


def source_files(
    origin: Origin, inference: PureGraph, batch_spec: Any, outputs: Sequence[str] = ()
) -> dict[str, bytes]:
    """`outputs` names the first results of `inference`."""
    description = {"format": origin.format, "batch_spec": _encode_spec(batch_spec)}
    if len(outputs) > 1:
        description["outputs"] = outputs
    return {
        DESCRIPTION_FILE: json.dumps(description).encode(),
        INFERENCE_FILE: graph_bytes(inference),
        **origin.files,
    }


def graph_bytes(graph: PureGraph) -> bytes:
    return graph.graph_def.SerializeToString(deterministic=True)


def save_model(model: Model, folder: pathlib.Path) -> None:
    """Writes the folder. The same model always gives the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in model.source_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    write_weights(folder / WEIGHTS_FILE, model.trainable, model.non_trainable)


def write_weights(
    path: pathlib.Path | IO[bytes], trainable: Sequence[np.ndarray], non_trainable: Sequence[np.ndarray]
) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for group, arrays in (("trainable", trainable), ("non_trainable", non_trainable)):
            for index, array in enumerate(arrays):
                # A ZipInfo of our own carries a fixed date.
                with archive.open(zipfile.ZipInfo(f"{group}/{index}.npy"), "w") as member:
                    np.lib.format.write_array(member, np.asarray(array, order="C"), allow_pickle=False)


def read_weights(path: pathlib.Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns the trainable and the non-trainable weights."""
    with np.load(path) as arrays:
        counts = collections.Counter(key.partition("/")[0] for key in arrays)
        trainable, non_trainable = (
            [arrays[f"{group}/{index}"] for index in range(counts[group])]
            for group in ("trainable", "non_trainable")
        )
    return trainable, non_trainable


def read_description(folder: pathlib.Path) -> tuple[Format, Any]:
    """Returns the model's format and its batch spec."""
    description = json.loads((folder / DESCRIPTION_FILE).read_bytes())
    return Format(description["format"]), _decode_spec(description["batch_spec"])


def read_output_names(folder: pathlib.Path) -> list[str]:
    """Empty for a model with one output."""
    return json.loads((folder / DESCRIPTION_FILE).read_bytes()).get("outputs", [])


def read_graph(path: pathlib.Path) -> PureGraph:
    return PureGraph(tf.compat.v1.GraphDef.FromString(path.read_bytes()))


def _encode_spec(spec: Any) -> Any:
    if isinstance(spec, tf.TensorSpec):
        return {"dtype": spec.dtype.name, "shape": spec.shape.as_list()}
    if isinstance(spec, Mapping):
        return {"named": {name: _encode_spec(value) for name, value in spec.items()}}
    return [_encode_spec(value) for value in spec]


def _decode_spec(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return tuple(map(_decode_spec, encoded))
    if "named" in encoded:
        return collections.OrderedDict(
            (name, _decode_spec(value)) for name, value in encoded["named"].items()
        )
    return tf.TensorSpec(encoded["shape"], encoded["dtype"])
