"""The pass that applies the rules to a graph and to every function that it uses."""

from collections.abc import Iterator
from typing import Any

from task_builder.device import bodies
from task_builder.device.bodies import Body
from task_builder.device.internals import GraphDef, NodeDef
from task_builder.device.probing import fix_shapes
from task_builder.device.rules.table import RULES
from task_builder.diagnostics import InputError, error

# Each gives back its inputs. What they do for gradients and for shapes is done by now.
_PASS_THROUGH = ("Identity", "IdentityN", "Snapshot", "StopGradient", "PreventGradient")
_HOLDS_STATE = ("VarHandleOp", "VariableV2", "HashTableV2", "MutableHashTableV2", "MutableDenseHashTableV2")


def prepare(graph: GraphDef, target: str, *, rewrite: bool) -> GraphDef:
    """Returns what `target` needs, with calls inlined and, if asked, the rules applied.

    Functions are named afresh, since TensorFlow's names count everything the process has traced.
    """
    library = {function.signature.name: function for function in graph.library.function}
    prepared = GraphDef(versions=graph.versions)
    new_names: dict[str, str] = {}

    def finish(body: Body) -> Body:
        _refuse_state(body)
        body = _drop_pass_through(_apply_rules(body) if rewrite else body)
        for node in body.nodes.values():
            _unseed(node)
            for reference in _function_references(node):
                reference.name = add_function(reference.name, node.op)
        return body

    def add_function(name: str, caller: str) -> str:
        if name not in new_names:
            body = bodies.from_function(library[name], library)
            function = bodies.to_function(finish(fix_shapes(body) if caller == "ReduceDataset" else body))
            function.signature.name = new_names[name] = f"f{len(new_names)}_"
            prepared.library.function.append(function)
        return new_names[name]

    prepared.node.extend(finish(bodies.from_graph(graph.node, target, library)).nodes.values())
    return prepared


def _apply_rules(body: Body) -> Body:
    if not any(node.op in RULES for node in body.nodes.values()):
        return body
    nodes, aliases = dict(body.nodes), {}
    with bodies.to_graph(nodes).as_default() as graph:
        pending = [graph.get_operation_by_name(name) for name in nodes]
        while pending:
            for op in pending:
                if op.type not in RULES:
                    continue
                with graph.name_scope(f"{op.name}.rewritten/"):
                    outputs = RULES[op.type](op)
                if outputs is not None:
                    aliases.update({old.name: new.name for old, new in zip(op.outputs, outputs, strict=True)})
            pending = graph.get_operations()[len(nodes) :]
            for op in pending:
                nodes[op.name] = node = op.node_def
                node.input[:] = [bodies.tensor_name(name) for name in node.input]
    return body.reconnected(nodes, aliases)


def _drop_pass_through(body: Body) -> Body:
    aliases = {
        f"{node.name}:{index}": tensor
        for node in body.nodes.values()
        if node.op in _PASS_THROUGH
        for index, tensor in enumerate(node.input)
    }
    return body.reconnected(body.nodes, aliases)


def _unseed(node: NodeDef) -> None:
    """With a layer's seed, every device would draw the same Dropout masks in every round."""
    if "seed2" in node.attr:
        node.attr["seed"].i = node.attr["seed2"].i = 0


def _refuse_state(body: Body) -> None:
    for node in body.nodes.values():
        if node.op in _HOLDS_STATE:
            raise InputError(
                error(
                    f"the device's graph holds a variable or a lookup table, {node.name!r}, "
                    "which a device cannot fill",
                    "use a Hashing layer, or look the values up in the app before it stores examples",
                    field="model",
                )
            )


def _function_references(node: NodeDef) -> Iterator[Any]:
    for key in sorted(node.attr):
        value = node.attr[key]
        if value.HasField("func"):
            yield value.func
        elif value.HasField("list"):
            yield from value.list.func
