"""Makes the same graph serialize to the same bytes.

TensorFlow names functions and datasets from counters that run for the life of the process, and writes maps in
any order.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from task_builder.compiler.graph.nodes import function_references, library_of

# Counters, debugging aids, and links to gradient functions that nothing will ask for again.
_NEEDLESS_ATTRIBUTES = (
    "metadata",
    "_class",
    "_gradient_op_type",
    "backward_function_name",
    "forward_function_name",
)


def _tidy(message: Any) -> None:
    for name in _NEEDLESS_ATTRIBUTES:
        if name in message.attr:
            del message.attr[name]


def canonical_graph(graph_def: Any) -> None:
    """In place: names each function for its content, and drops those that nothing calls."""
    originals = library_of(graph_def)
    new_names: dict[str, str] = {}
    kept = {}

    def rename(name: str) -> str:
        if name not in new_names:
            function = originals[name]
            visit(function.node_def)
            _tidy(function)
            for argument in function.signature.input_arg:  # A loop's condition has these; nothing reads them.
                argument.name = re.sub(r"_\d+___redundant_placeholder", "_unused", argument.name)
            function.signature.name = re.sub(r"^_+(inference_)?|[_\d]+$", "", name)[-32:].lstrip(
                "_0123456789"
            )
            digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
            function.signature.name = new_names[name] = f"f_{function.signature.name}_{digest[:12]}"
            kept[function.signature.name] = function
        return new_names[name]

    def visit(nodes: Iterable[Any]) -> None:
        for node in nodes:
            _tidy(node)
            node.ClearField("experimental_debug_info")
            node.ClearField("device")
            if node.op in originals:
                node.op = rename(node.op)
            for call in function_references(node):
                call.name = rename(call.name)

    visit(graph_def.node)
    library = type(graph_def.library)(function=[kept[name] for name in sorted(kept)])
    graph_def.library.CopyFrom(library)
