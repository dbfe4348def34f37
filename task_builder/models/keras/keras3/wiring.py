"""A Keras 3 model as a list of calls, in the order in which Keras 3 makes them.

The order matters: one call can change the mask of a tensor, or the training flag, for the calls after it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.models import features
from task_builder.models.keras.keras3 import values
from task_builder.models.keras.keras3.values import TensorName

Item = Mapping[str, Any]  # A serialized layer, model or operation.
CallName = tuple[str, int]  # A member's name, and which of its calls.


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | None, ...]  # With the batch.
    dtype: str


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    index: int
    kind: str  # The member's class in Keras 3.
    member: Any  # A Keras 2 layer, a Network, or the function of an operation.
    # These two hold a TensorName in the place of each tensor.
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Network:
    name: str
    inputs: Any  # A structure of Inputs.
    calls: Sequence[Call]
    outputs: Any  # A structure of TensorNames.


def read_input(config: Item) -> Input:
    config = values.decode(config)
    for key in ("sparse", "ragged"):
        if config.get(key):
            raise values.unsupported(config["name"], f"is a {key} input")
    return Input(config["name"], (None, *config["batch_shape"][1:]), values.policy_name(config.get("dtype")))


def sequential(item: Item, members: Sequence[Any]) -> Network:
    """members has what was made of each entry of the model's layers."""
    pairs = list(zip(item["config"]["layers"], members, strict=True))
    if pairs and isinstance(members[0], Input):
        start = pairs.pop(0)[1]
    elif shape := values.decode(item.get("build_config") or {}).get("input_shape"):
        start = Input("", (None, *shape[1:]), "float32")
    else:
        raise features.unknown_inputs_refusal()
    calls: list[Call] = []
    last = TensorName(start.name, 0, 0)
    for index, (entry, member) in enumerate(pairs):
        calls.append(Call(entry["config"]["name"], index + 1, entry["class_name"], member, [last], {}))
        last = TensorName(calls[-1].name, calls[-1].index, 0)
    return Network(item["config"]["name"], start, calls, last)


def functional(item: Item, members: Sequence[Any]) -> Network:
    config = item["config"]
    by_name = {entry["name"]: member for entry, member in zip(config["layers"], members, strict=True)}
    kinds = {entry["name"]: entry["class_name"] for entry in config["layers"]}
    calls = {
        (name, index): Call(
            name,
            index,
            kinds[name],
            by_name[name],
            values.decode(node["args"]),
            values.decode(node["kwargs"]),
        )
        for name, entry in zip(by_name, config["layers"], strict=True)
        for index, node in enumerate(entry["inbound_nodes"])
    }

    def ends(listed: Any) -> Any:
        if isinstance(listed, Mapping):
            return {key: ends(end) for key, end in listed.items()}
        if not isinstance(listed[0], str):
            return [ends(end) for end in listed]
        name, call, output = listed
        # Here, and only here, a nested functional model's calls are counted from 1.
        return TensorName(name, max(call - (kinds[name] == "Functional"), 0), output)

    inputs, outputs = (ends(values.decode(config[key])) for key in ("input_layers", "output_layers"))
    return Network(
        config["name"],
        tf.nest.map_structure(lambda tensor: by_name[tensor.layer], _alone(inputs)),
        _in_order(calls, outputs),
        _alone(outputs),
    )


def _alone(structure: Any) -> Any:
    return structure[0] if isinstance(structure, list) and len(structure) == 1 else structure


def _sources(structure: Any) -> list[CallName]:
    return [(leaf.layer, leaf.call) for leaf in tf.nest.flatten(structure) if isinstance(leaf, TensorName)]


def _in_order(calls: Mapping[CallName, Call], outputs: Any) -> list[Call]:
    """Keras runs the calls that are farthest from the outputs first. Ties go by a walk back from the outputs."""
    sources = {name: _sources([call.arguments, call.keywords]) for name, call in calls.items()}
    walked: list[CallName] = []
    seen: set[CallName] = set()
    pending = [(name, False) for name in reversed(_sources(outputs))]
    while pending:
        name, has_its_sources = pending.pop()
        if has_its_sources:
            walked.append(name)
        elif name in calls and name not in seen:
            seen.add(name)
            pending += [(name, True), *((source, False) for source in reversed(sources[name]))]
    distances: dict[CallName, int] = {}
    farthest: dict[str, int] = {}  # No call of a shared layer is nearer than its later calls.
    for name in reversed(walked):
        distances[name] = farthest[name[0]] = max(distances.get(name, 0), farthest.get(name[0], 0))
        for source in sources[name]:
            distances[source] = max(distances.get(source, 0), distances[name] + 1)
    return [calls[name] for name in sorted(distances, key=lambda name: -distances[name]) if name in calls]
