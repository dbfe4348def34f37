"""Cuts a process into the graphs of a round."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from task_builder.compiler.lowering import examples
from task_builder.compiler.lowering.walker import Crossing, UnclassifiedCallError, Walker, ports_of
from task_builder.compiler.processes import noisy_sum, packing
from task_builder.diagnostics import TaskBuilderError, error
from task_builder.graph.pool import NodePool
from task_builder.runtime import graphs
from task_builder.runtime.graphs import Graph, Port, Role, Round, with_role
from task_builder.runtime.schema import ExampleSchema

_UPDATE_NODE = re.compile(rf"call\d+/{packing.UPDATE}/(\d+)")
_DRAW_NODE = re.compile(rf"call\d+/{noisy_sum.DRAW}(_\d+)?")
# By a value's place in the processes' types. A place that is not listed has the role of the one around it.
_ROLES = {
    "server": Role.STATE,
    "server/global_model_weights/trainable": Role.WEIGHTS,
    "server/global_model_weights/non_trainable": Role.FROZEN_WEIGHTS,
    "broadcast": Role.STATE,
    "broadcast/global_model_weights/trainable": Role.WEIGHTS,
    "broadcast/global_model_weights/non_trainable": Role.FROZEN_WEIGHTS,
    "broadcast/client_work": Role.STATISTICS_BOUND,
    f"upload/{packing.UPDATE}": Role.UPDATE,
    f"upload/sum_state/{packing.UPDATE}": Role.UPDATE,
    "upload/quantile_estimator_state": Role.UNCLIPPED_COUNT,
    "upload/devices": Role.DEVICE_COUNT,
    "upload/zeroed_updates": Role.ZEROED_COUNT,
    "upload/metrics": Role.STATISTIC,
    "upload/statistics": Role.BOUNDED_STATISTICS,
    "metric": Role.SERVER_METRIC,
    "metric/client_work": Role.DEVICE_METRIC,
    "metric/eval": Role.DEVICE_METRIC,
}


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A round, with the whole dataflow that it was cut from, which is what the audit reads."""

    round: Round
    pool: NodePool
    broadcasts: Sequence[Crossing]
    sums: Sequence[Crossing]


def lower(initialize: Any, next_: Any, schema: ExampleSchema, batching_graph: bytes) -> Lowered:
    """Lowers canonical computation protos. A round that changes no state keeps the weights and what it reads."""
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
    state, ports = walker.placeholders(state_type, graphs.STATE)
    state_in = _with_roles(ports)
    records = pool.placeholder(graphs.EXAMPLES, "string", [None], Role.EXAMPLES)
    (batches,) = pool.splice(batching_graph, "", {graphs.EXAMPLES: records.tensor}, [examples.DATASET_OUTPUT])

    next_state, metrics = walker.call(next_, (state, batches))
    state_out = _with_roles(ports_of(next_state, state_type, graphs.STATE))
    metrics_out = _with_roles(ports_of(metrics, metrics_type, graphs.METRIC))
    if all(
        pool.source(after.tensor) == before.tensor for before, after in zip(state_in, state_out, strict=True)
    ):
        read = set(
            pool.ancestors(port.tensor for port in (*metrics_out, *(b.sent for b in walker.broadcasts)))
        )
        state_out = tuple(port for port in state_out if port.role in graphs.MODEL_ROLES or port.name in read)
    made = {port.name for port in with_role(state_out, Role.STATE, Role.SECRET)}
    initial = [
        port
        for port in (_with_roles(ports_of(walker.call(initialize), state_type, graphs.STATE)) if made else ())
        if port.name in made
    ]

    sums = [each.with_role(_role(each.sent.name)) for each in walker.sums]
    uploads, totals = [each.sent for each in sums], [each.received for each in sums]
    raw_update = _raw_update(pool, state_out)
    clipping = set(
        pool.ancestors((p.tensor for p in with_role(uploads, Role.UPDATE)), (p.tensor for p in raw_update))
    )
    broadcasts = [
        each.with_role(Role.CLIP_NORM if each.received.name in clipping else _role(each.sent.name))
        for each in walker.broadcasts
    ]
    received = [each.received for each in broadcasts]
    inputs, outputs = [*state_in, *totals], [*state_out, *metrics_out]
    draws = _draws(pool, outputs)
    round_ = Round(
        schema=schema,
        initialize=pool.cut([], initial),
        prepare=pool.cut(state_in, [each.sent for each in broadcasts]),
        client=pool.cut([*received, records], uploads),
        result=pool.cut([*inputs, *draws], [port for port in outputs if port.role is not Role.SECRET]),
        protect=_protect(pool, received, raw_update, uploads),
        drawing_result=pool.cut(inputs, outputs) if draws else None,
    )
    return Lowered(round_, pool, broadcasts, sums)


def _role(path: str) -> Role:
    if path.startswith(graphs.STATE) and path.endswith(f"/{noisy_sum.SECRET}"):
        return Role.SECRET
    while path and path not in _ROLES:
        path = path.rpartition("/")[0]
    return _ROLES.get(path, Role.OTHER)


def _with_roles(ports: Sequence[Port]) -> tuple[Port, ...]:
    return tuple(dataclasses.replace(port, role=_role(port.name)) for port in ports)


def _draws(pool: NodePool, outputs: Sequence[Port]) -> list[Port]:
    marks = sorted(filter(_DRAW_NODE.fullmatch, pool.ancestors(port.tensor for port in outputs)))
    shapes = (tuple(dim.size for dim in pool.nodes[name].attr["shape"].shape.dim) for name in marks)
    return [
        Port(f"{graphs.NOISE}{index}", f"{name}:0", "float64", shape, Role.NOISE)
        for index, (name, shape) in enumerate(zip(marks, shapes, strict=True))
    ]


def _raw_update(pool: NodePool, state: Sequence[Port]) -> list[Port]:
    """The update as the device has computed it, before it is screened and clipped. Evaluation has none."""
    marks = {int(match[1]): f"{name}:0" for name in pool.nodes if (match := _UPDATE_NODE.fullmatch(name))}
    sizes = (
        packing.vector_sizes([port.fixed_shape for port in with_role(state, Role.WEIGHTS)]) if marks else []
    )
    return [
        Port(f"{graphs.RAW_UPDATE}{i}", marks[i], "float32", (size,), Role.UPDATE)
        for i, size in enumerate(sizes)
    ]


def _protect(pool: NodePool, received: list[Port], update: list[Port], uploads: list[Port]) -> Graph | None:
    """The part of the client graph that needs the update, but not the examples."""
    behind = [port.tensor for port in update]
    outputs = [port for port in uploads if graphs.EXAMPLES not in pool.ancestors([port.tensor], behind)]
    return pool.cut([*received, *update], outputs) if update else None
