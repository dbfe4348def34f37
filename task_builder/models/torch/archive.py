"""Reads the archive that torch.export.save writes: a JSON graph, and raw weights.

Nothing in it is run: no pickle is loaded, and no expression is evaluated. Its example rows are never opened.
"""

import dataclasses
import json
import math
import pathlib
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from task_builder.models import containers, weights
from task_builder.support.diagnostics import InputError

MODEL = "models/model.json"
# The folder of each kind of stored tensor, and its list.
WEIGHTS, CONSTANTS = "data/weights", "data/constants"
CONFIGS = {
    WEIGHTS: f"{WEIGHTS}/model_weights_config.json",
    CONSTANTS: f"{CONSTANTS}/model_constants_config.json",
}
HOW_TO_EXPORT = (
    'in PyTorch 2.9 or later, run: batch = torch.export.Dim("batch"); torch.export.save(torch.export.export(model, '
    '(x,), dynamic_shapes=[{0: batch}]), "model.pt2"). Here x is two or more made-up rows'
)
# By their numbers in the archive.
DTYPES: Mapping[int, Any] = {
    **dict(
        enumerate((np.uint8, np.int8, np.int16, np.int32, np.int64, np.float16, np.float32, np.float64), 1)
    ),
    12: np.bool_,
    13: ml_dtypes.bfloat16,
}
_SCHEMA, _OLDEST_MINOR = 8, 14
_MOST_NODES, _DEEPEST, MOST_VALUES = 50_000, 8, 1 << 28
_SYMBOL = re.compile(r"Symbol\('(\w+)'")
_PLAIN = {"as_int": int, "as_float": float, "as_bool": bool, "as_string": str}


@dataclasses.dataclass(frozen=True)
class Name:
    """Of a tensor, or of a size that depends on the batch."""

    text: str


@dataclasses.dataclass(frozen=True)
class Recorded:
    """What the export saw of a tensor."""

    dtype: Any
    shape: tuple[int | None, ...]  # None where it depends on the batch.


@dataclasses.dataclass(frozen=True)
class Node:
    op: str  # Without its overload, such as "linear" or "add_".
    arguments: Sequence[tuple[str, Any]]
    results: Sequence[Any]  # Each is a Name, a list of them, or None.
    module: str
    has_own_backward: bool


@dataclasses.dataclass(frozen=True)
class Graph:
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    nodes: Sequence[Node]
    recorded: Mapping[str, Recorded]

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for _, argument in node.arguments:
                if isinstance(argument, Graph):
                    yield from argument.all_nodes()


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a tensor's values lie. Tied weights have the same."""

    file: str
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def end(self) -> int:
        """In values."""
        last = self.offset + sum(
            (size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)
        )
        return last + 1 if all(self.shape) else 0

    def within(self, storage: np.ndarray) -> np.ndarray:
        if self.end > len(storage):
            raise ValueError(f"{self.file} is too short for its tensor")
        strides = [step * storage.itemsize for step in self.strides]
        return np.lib.stride_tricks.as_strided(storage[self.offset :], self.shape, strides)


@dataclasses.dataclass(frozen=True)
class Stored:
    place: Place
    is_parameter: bool
    is_trained: bool
    in_state_dict: bool


@dataclasses.dataclass(frozen=True)
class Program:
    graph: Graph
    stored: Mapping[str, Stored]  # By their names in the module.
    values: Mapping[Place, np.ndarray]
    bound: Mapping[str, str]  # The graph's inputs that are stored tensors, with those names.
    inputs: Sequence[str]  # The graph's other inputs that are tensors.
    output_names: Sequence[str]  # For each of the graph's outputs.
    documents: Mapping[str, Any]  # The archive's JSON files, with no path or code of the user's.


def root_of(names: Sequence[str]) -> str | None:
    """The folder that holds all of a .pt2 archive's members, with its slash."""
    marks = (name.removesuffix("archive_format") for name in names if name.endswith("/archive_format"))
    return next(marks, None)


def is_pt2(path: pathlib.Path) -> bool:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return root_of(archive.namelist()) is not None


def read_program(path: pathlib.Path) -> Program:
    """A damaged file may raise anything."""
    with zipfile.ZipFile(path) as archive:
        root = root_of(names := archive.namelist()) or ""
        if not all(root + name in names for name in (MODEL, *CONFIGS.values())):
            message = "this .pt2 file is compiled, holds several models, or is from a PyTorch before 2.9"
            raise InputError.of(message, HOW_TO_EXPORT)
        if any(
            each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            for each in archive.infolist()
        ):
            raise ValueError("it is compressed in a way that PyTorch does not read")
        documents = {name: containers.read_json(path, root + name) for name in (MODEL, *CONFIGS.values())}
        _require_known_format(documents[MODEL], containers.read_member(path, f"{root}byteorder"))
        stored = stored_tensors(documents)
        places = dict.fromkeys(each.place for each in stored.values())
        weights.refuse_oversized(sum(4 * math.prod(place.shape) for place in places))
        _refuse_overlaps(stored)
        files = {file: _read(archive, root + file) for file in {place.file for place in places}}
    values = {place: place.within(np.frombuffer(files[place.file], place.dtype)).copy() for place in places}
    module = documents[MODEL]["graph_module"]
    bound, inputs = _inputs(module["signature"])
    recorded = module["graph"]["tensor_values"]
    batch = {symbol for name in inputs for size in recorded[name]["sizes"][:1] for symbol in _symbols(size)}
    graph = _graph(module["graph"], batch, 0)
    if sum(1 for _ in graph.all_nodes()) > _MOST_NODES:
        raise InputError.of(f"the model has more than {_MOST_NODES:,} ops", "use a smaller model")
    _forget_paths(module["graph"])
    documents[MODEL]["guards_code"], module["metadata"] = [], {}
    return Program(graph, stored, values, bound, inputs, _output_names(module), documents)


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    """It unpacks no more than the size that the archive states, which has been checked."""
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)


def _require_known_format(model: Mapping[str, Any], byte_order: bytes) -> None:
    major, minor = (int(model["schema_version"][part]) for part in ("major", "minor"))
    if major != _SCHEMA or minor < _OLDEST_MINOR or byte_order != b"little":
        raise InputError.of(
            f"this .pt2 file has schema {major}.{minor}, and only little-endian files of {_SCHEMA}.{_OLDEST_MINOR} "
            f"to {_SCHEMA}.x are read",
            "export it with a PyTorch from 2.9 to 2.14, or upgrade task_builder",
        )


def stored_tensors(documents: Mapping[str, Any]) -> dict[str, Stored]:
    found = {}
    for folder, config in CONFIGS.items():
        for name, entry in documents[config]["config"].items():
            if entry["use_pickle"] or not entry["tensor_meta"]:
                help = "use plain tensors: no quantized, sparse or other tensor subclass"
                raise InputError.of(f"{name!r} is stored as a pickle, which is never loaded", help)
            meta = entry["tensor_meta"]
            shape, strides = (
                tuple(int(each["as_int"]) for each in meta[key]) for key in ("sizes", "strides")
            )
            offset, file = int(meta["storage_offset"]["as_int"]), f"{folder}/{entry['path_name']}"
            if min((offset, *shape, *strides)) < 0 or not re.fullmatch(r"\w+", entry["path_name"], re.ASCII):
                raise ValueError(f"{name!r} has no sound place")
            place, is_parameter = (
                Place(file, _dtype(meta["dtype"]), shape, strides, offset),
                bool(entry["is_param"]),
            )
            found[name] = Stored(
                place, is_parameter, is_parameter and bool(meta["requires_grad"]), folder == WEIGHTS
            )
    return found


def _refuse_overlaps(stored: Mapping[str, Stored]) -> None:
    """Training one would have to change the other."""
    names = {each.place: name for name, each in stored.items()}
    trained = {each.place for each in stored.values() if each.is_trained}
    furthest: dict[str, Place] = {}
    for place in sorted(names, key=lambda each: each.offset):
        earlier = furthest.setdefault(place.file, place)
        if earlier != place and place.offset < earlier.end and trained & {earlier, place}:
            raise InputError.of(
                f"{names[earlier]!r} and {names[place]!r} are different views of the same values",
                "give each values of its own with clone(), or tie them as one Parameter",
            )
        furthest[place.file] = max(earlier, place, key=lambda each: each.end)


def _dtype(number: int) -> Any:
    if number not in DTYPES:
        raise InputError.of(
            "the model has complex or 8-bit floating-point tensors", "use real numbers of 16 bits or more"
        )
    return DTYPES[number]


def _inputs(signature: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    bound, inputs = {}, []
    for ((kind, spec),) in (each.items() for each in signature["input_specs"]):
        if kind in ("parameter", "buffer", "tensor_constant"):
            bound[spec["arg"]["name"]] = spec[f"{kind}_name"]
        elif kind == "user_input" and "as_tensor" in spec["arg"]:
            inputs.append(spec["arg"]["as_tensor"]["name"])
    if any("user_output" not in each for each in signature["output_specs"]):
        help = "save what torch.export.export gives, without run_decompositions(), after model.eval()"
        raise InputError.of("the model changes its buffers or its inputs, or computes gradients itself", help)
    return bound, inputs


def _output_names(module: Mapping[str, Any]) -> list[str]:
    """A dict's keys, or output_1, output_2 and so on."""

    def paths(tree: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
        if tree["type"] is None:
            yield ()
        keys = json.loads(tree["context"]) if str(tree["context"]).startswith("[") else None
        for index, child in enumerate(tree["children_spec"]):
            yield from ((str(keys[index] if keys else index + 1), *rest) for rest in paths(child))

    found = map("_".join, paths(json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]))
    return [f"output_{name}" if name[:1].isdecimal() else name for name in found]


def _symbols(size: Mapping[str, Any]) -> list[str]:
    return _SYMBOL.findall(size["as_expr"]["expr_str"]) if "as_expr" in size else []


def _recorded(meta: Mapping[str, Any], batch: set[str]) -> Recorded:
    """Any other dimension that was left dynamic gets its size in the example."""
    shape = []
    for size in meta["sizes"]:
        known = size if "as_int" in size else size["as_expr"]["hint"]
        shape.append(int(known["as_int"]) if known and batch.isdisjoint(_symbols(size)) else None)
    if not 0 <= math.prod(filter(None, shape)) <= MOST_VALUES:
        raise InputError.of(
            f"a tensor has more than {MOST_VALUES:,} values for one example", "use a smaller model"
        )
    return Recorded(_dtype(meta["dtype"]), tuple(shape))


def _graph(graph: Mapping[str, Any], batch: set[str], depth: int) -> Graph:
    if depth > _DEEPEST:
        raise ValueError("its graphs are nested too deeply")

    def argument(given: Mapping[str, Any]) -> Any:
        ((kind, value),) = given.items()
        if kind in _PLAIN or kind.removesuffix("s") in _PLAIN:
            return _PLAIN[kind](value) if kind in _PLAIN else [_PLAIN[kind[:-1]](each) for each in value]
        match kind:
            case "as_tensor":
                return Name(str(value["name"]))
            case "as_name":
                return Name(str(value))
            case "as_tensors":
                return [Name(str(each["name"])) for each in value]
            case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
                return argument(value)
            case "as_sym_ints" | "as_optional_tensors":
                return [argument(each) for each in value]
            case "as_scalar_type":
                return _dtype(value)
            case "as_graph":
                return _graph(value["graph"], batch, depth + 1)
            case "as_none" | "as_device" | "as_layout" | "as_memory_format":
                return None
        return NotImplemented

    def node(given: Mapping[str, Any]) -> Node:
        target, notes = (
            re.sub(r"^(torch\.ops\.(aten\.|higher_order\.)?|torch\.)", "", given["target"]),
            given["metadata"],
        )
        modules = [each.split(",") for each in notes.get("nn_module_stack", "").split(";")]
        return Node(
            op=target if target.startswith("_operator.") else target.rsplit(".", 1)[0],
            arguments=[(str(each["name"]), argument(each["arg"])) for each in given["inputs"]],
            results=[argument(each) for each in given["outputs"]],
            module=next((each[1] for each in reversed(modules) if each[1:]), ""),
            has_own_backward=_is_in_autograd_function(given, modules),
        )

    return Graph(
        inputs=[argument(each) for each in graph["inputs"]],
        outputs=[argument(each) for each in graph["outputs"]],
        nodes=[node(each) for each in graph["nodes"]],
        recorded={name: _recorded(meta, batch) for name, meta in graph["tensor_values"].items()},
    )


def _is_in_autograd_function(node: Mapping[str, Any], modules: Sequence[Sequence[str]]) -> bool:
    """Such a function leaves ordinary ops. A stack trace has only the frames that are named `forward`.

    So it shows as a call of `apply`, as a `forward` that is no module's, or as the view of a tensor as itself that
    stands for a result that is its input.
    """
    trace, arguments = node["metadata"].get("stack_trace", ""), [each["arg"] for each in node["inputs"]]
    if re.search(r"(?<!self)\.apply\(", trace) or (
        ".view_as." in node["target"] and arguments[0] == arguments[1]
    ):
        return True
    frames = re.findall(r'File "([^"\n]*)", line \d+, in forward\n(.*)', trace)
    # One that passes its arguments on, or calls another by name, has no module of its own either.
    own = [
        line for file, line in frames if not re.search(r"(^|[/\\])torch[/\\]", file) and "*args" not in line
    ]
    own_modules = [each for each in modules if not each[-1].startswith("torch.")]
    return sum(".forward(" not in line for line in own) > len(own_modules)


def _forget_paths(graph: dict[str, Any]) -> None:
    for node in graph["nodes"]:
        node["metadata"] = {
            key: node["metadata"][key] for key in ("nn_module_stack", "torch_fn") if key in node["metadata"]
        }
        for each in node["inputs"]:
            if "as_graph" in each["arg"]:
                _forget_paths(each["arg"]["as_graph"]["graph"])
