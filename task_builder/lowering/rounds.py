"""Cuts a process into the graphs of a round."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from task_builder.diagnostics import TaskBuilderError, error
from task_builder.lowering import examples
from task_builder.lowering.pool import NodePool
from task_builder.lowering.walker import Crossing, UnclassifiedCallError, Walker, ports_of
from task_builder.processes import packing
from task_builder.runtime import graphs
from task_builder.runtime.graphs import Graph, Port, Round
from task_builder.runtime.schema import ExampleSchema

_UPDATE_NODE = re.compile(rf"call\d+/{packing.UPDATE}/(\d+)")


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A round, with the whole dataflow that it was cut from, which is what the audit reads."""

    round: Round
    pool: NodePool
    broadcasts: Sequence[Crossing]
    sums: Sequence[Crossing]


def lower(initialize: Any, next_: Any, schema: ExampleSchema, batching_graph: bytes) -> Lowered:
    """Lowers canonical computation protos. Without `initialize`, the round's state is the weights alone."""
    try:
        return _lower(initialize, next_, schema, batching_graph)
    except (UnclassifiedCallError, ValueError) as cause:
        raise TaskBuilderError(
            error(f"the audit cannot classify a part of the compiled round: {cause}", "nothing was built")
        ) from cause


def _lower(initialize: Any, next_: Any, schema: ExampleSchema, batching_graph: bytes) -> Lowered:
    walker = Walker()
    pool, signature = walker.pool, next_.type.function
    state_type, metrics_type = (element.value for element in signature.result.struct.element)
    state, state_in = walker.placeholders(state_type, graphs.STATE)
    records = pool.placeholder(graphs.EXAMPLES, "string", [None])
    (batches,) = pool.splice(batching_graph, "", {graphs.EXAMPLES: records.tensor}, [examples.DATASET_OUTPUT])

    next_state, metrics = walker.call(next_, (state, batches))
    state_out = ports_of(next_state, state_type, graphs.STATE)
    if initialize is None:
        state_out, initial = [port for port in state_out if _is_weight(port)], []
    else:
        initial = [
            p for p in ports_of(walker.call(initialize), state_type, graphs.STATE) if not _is_weight(p)
        ]

    received = [crossing.received for crossing in walker.broadcasts]
    uploads = [crossing.sent for crossing in walker.sums]
    sums = [crossing.received for crossing in walker.sums]
    round_ = Round(
        schema=schema,
        initialize=pool.cut([], initial),
        prepare=pool.cut(state_in, [crossing.sent for crossing in walker.broadcasts]),
        client=pool.cut([*received, records], uploads),
        result=pool.cut([*state_in, *sums], [*state_out, *ports_of(metrics, metrics_type, graphs.METRIC)]),
        protect=_protect(pool, received, uploads, state_out),
    )
    return Lowered(round_, pool, walker.broadcasts, walker.sums)


def _is_weight(port: Port) -> bool:
    return port.name.startswith(graphs.WEIGHTS)


def _protect(pool: NodePool, received: list[Port], uploads: list[Port], state: list[Port]) -> Graph | None:
    """The part of the client graph that needs the update, but not the examples."""
    marks = {int(match[1]): f"{name}:0" for name in pool.nodes if (match := _UPDATE_NODE.fullmatch(name))}
    if not marks:
        return None
    shapes = [port.fixed_shape for port in state if port.name.startswith(f"{graphs.WEIGHTS}trainable/")]
    update = [
        Port(f"{graphs.RAW_UPDATE}{index}", marks[index], "float32", (size,))
        for index, size in enumerate(packing.vector_sizes(shapes))
    ]
    behind = [port.tensor for port in update]
    outputs = [port for port in uploads if graphs.EXAMPLES not in pool.ancestors([port.tensor], behind)]
    return pool.cut([*received, *update], outputs)
