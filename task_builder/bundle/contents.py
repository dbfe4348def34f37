"""A bundle's round graphs, and the weights that they start from."""

import collections
import dataclasses
import re
from typing import Any

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.compiler.graph.nodes import node_name
from task_builder.compiler.graph.pool import NodePool, pool_of, released_ports, shaped_port
from task_builder.models.saving import WEIGHTS_FILE, read_weights
from task_builder.runtime.round import graphs
from task_builder.runtime.round.runner import Values
from task_builder.support.diagnostics import InputError


def read_round(bundle: Bundle, phase: str) -> graphs.Round:
    if not bundle.has(layout.ROUNDS, phase):
        help = f"build it with a mode that includes {phase}"
        raise InputError.of(f"the bundle has no {phase} round", help, at=bundle.path)
    round_ = graphs.load_round(bundle.path / layout.ROUNDS / phase)
    return round_ if round_.released or phase != layout.TRAINING else _with_canaries_ports(round_)


def initial_weights(bundle: Bundle) -> Values:
    """By their names in the state. Runner.initialize makes a whole state of them."""
    return graphs.named_weights(*read_weights(bundle.path / layout.MODEL / WEIGHTS_FILE))


def _with_canaries_ports(round_: graphs.Round) -> graphs.Round:
    """An earlier release stored none. These are the ops and names that it gave their nodes."""
    if not round_.steps:
        pool, sums = pool_of(round_.result), graphs.with_role(round_.result.inputs, graphs.Role.UPDATE)
        squares = [_first_after(pool, round_.result, port, "Square") for port in sums]
        return dataclasses.replace(round_, released=released_ports(node.input[0] for node in squares if node))
    step, parts = round_.steps.step, collections.defaultdict(list)
    casts = [
        _first_after(pool_of(step), step, port, "Cast")
        for port in step.inputs
        if port.name == "record_gradient"
    ]
    for name, node in sorted(pool_of(round_.steps.clip).nodes.items()):
        if match := re.fullmatch(r"call\d+/record_gradient/rows/(\d+)/\d", name):
            parts[int(match[1])].append(shaped_port(node, name))
    found = tuple(graphs.Part(tuple(parts[index])) for index in sorted(parts))
    return dataclasses.replace(
        round_, released=released_ports(node.name for node in casts if node), gradient_parts=found
    )


def _first_after(pool: NodePool, graph: graphs.Graph, start: graphs.Port, op: str) -> Any:
    after = {node_name(start.tensor)}
    for node in map(pool.node, pool.ancestors(port.tensor for port in graph.outputs)):
        if not after.isdisjoint(map(node_name, node.input)):
            if node.op == op:
                return node
            after.add(node.name)
    return None
