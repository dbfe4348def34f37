"""A round as plain TensorFlow graphs, and how it is stored.

    state ─prepare→ broadcast ─client→ uploads ─(added up outside)→ sums ─result→ next state, metrics

A value has the same port name in every graph that makes or takes it, and in every checkpoint.
"""

import dataclasses
import json
import pathlib
from collections.abc import Sequence
from typing import TypeVar

from .schema import ExampleSchema, Feature

# The prefixes of port names.
STATE = "server/"
WEIGHTS = "server/global_model_weights/"
BROADCAST = "broadcast/"
UPLOAD = "upload/"
METRIC = "metric/"
RAW_UPDATE = "raw_update/"

# The client graph's port for serialized tf.train.Examples, and the one node that reads it.
EXAMPLES = "examples"
EXAMPLES_DATASET = "examples_dataset"

_INDEX = "round.json"

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Port:
    name: str
    tensor: str
    dtype: str
    shape: tuple[int | None, ...]

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """For a port that has one: only the examples, and a tree's state, change in size."""
        sizes = tuple(size for size in self.shape if size is not None)
        if sizes != self.shape:
            raise ValueError(f"{self.name} has no fixed size")
        return sizes


@dataclasses.dataclass(frozen=True)
class Graph:
    graph_def: bytes
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


@dataclasses.dataclass(frozen=True)
class Round:
    schema: ExampleSchema
    initialize: Graph  # Makes the initial state, less the model's weights.
    prepare: Graph
    client: Graph
    result: Graph
    # The tail of `client`, for training: it screens and clips an update that was computed elsewhere.
    protect: Graph | None

    @property
    def state(self) -> tuple[Port, ...]:
        return tuple(port for port in self.result.outputs if port.name.startswith(STATE))

    @property
    def metrics(self) -> tuple[Port, ...]:
        return tuple(port for port in self.result.outputs if port.name.startswith(METRIC))


_GRAPHS = ("initialize", "prepare", "client", "result", "protect")


def named_weights(trainable: Sequence[T], non_trainable: Sequence[T]) -> dict[str, T]:
    """A model's weights under the names that they have in the state."""
    kinds = {"trainable": trainable, "non_trainable": non_trainable}
    return {
        f"{WEIGHTS}{kind}/{i}": weight for kind, weights in kinds.items() for i, weight in enumerate(weights)
    }


def save_round(round_: Round, folder: pathlib.Path) -> None:
    folder.mkdir(parents=True)
    index = {"schema": dataclasses.asdict(round_.schema)}
    for name in _GRAPHS:
        if graph := getattr(round_, name):
            (folder / f"{name}.pb").write_bytes(graph.graph_def)
            index[name] = {
                side: [vars(port) for port in getattr(graph, side)] for side in ("inputs", "outputs")
            }
    (folder / _INDEX).write_text(json.dumps(index), encoding="utf-8")


def load_round(folder: pathlib.Path) -> Round:
    def with_tuple_shape(fields: dict) -> dict:
        return {**fields, "shape": tuple(fields["shape"])} if "shape" in fields else fields

    index = json.loads((folder / _INDEX).read_text(encoding="utf-8"), object_hook=with_tuple_shape)

    def graph(name: str) -> Graph:
        inputs, outputs = (
            tuple(Port(**port) for port in index[name][side]) for side in ("inputs", "outputs")
        )
        return Graph((folder / f"{name}.pb").read_bytes(), inputs, outputs)

    features = index["schema"]
    return Round(
        schema=ExampleSchema(tuple(Feature(**f) for f in features["inputs"]), Feature(**features["label"])),
        initialize=graph("initialize"),
        prepare=graph("prepare"),
        client=graph("client"),
        result=graph("result"),
        protect=graph("protect") if "protect" in index else None,
    )
