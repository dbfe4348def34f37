"""Cuts a process into the graphs of a round."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from task_builder.compiler.graph.nodes import Mark
from task_builder.compiler.graph.pool import NodePool, released_ports, shaped_port
from task_builder.compiler.lowering import examples
from task_builder.compiler.lowering.walker import Crossing, Loop, UnclassifiedCallError, Walker, ports_of
from task_builder.compiler.processes import noisy_sum, packing, record_gradients, record_steps
from task_builder.runtime.round import graphs
from task_builder.runtime.round.graphs import Graph, Port, Role, Round, Steps, with_role
from task_builder.runtime.schema import ExampleSchema
from task_builder.support.diagnostics import TaskBuilderError

_MOST_ROW_VALUES, _MOST_RECORDS_AT_ONCE = 1 << 23, 128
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
    f"upload/{record_steps.UPLOADED_STATISTICS}": Role.NOISED_STATISTICS,
    "local": Role.LOCAL,
    "metric": Role.SERVER_METRIC,
    "metric/client_work": Role.DEVICE_METRIC,
    "metric/eval": Role.DEVICE_METRIC,
}


@dataclasses.dataclass(frozen=True)
class RecordSum:
    total: Port
    parts: tuple[graphs.Part, ...]
    beside: tuple[Port, ...]
    excess: tuple[Port, ...]

    @property
    def rows(self) -> list[Port]:
        return [port for part in self.parts for port in part.ports]


def record_width(sums: Sequence[RecordSum]) -> int:
    """How many numbers the clips take for one record."""
    return sum(sum(part.widths) for each in sums for part in each.parts)


@dataclasses.dataclass(frozen=True)
class Sampled:
    """For a process whose data is a batch for each private step: how a site draws those."""

    steps: int
    odds: tuple[int, int]
    most_rows: int
    sizes: Mapping[str, int]
    report_goal: int


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A round, with the whole dataflow that it was cut from, which is what the audit reads."""

    round: Round
    pool: NodePool
    broadcasts: Sequence[Crossing]
    sums: Sequence[Crossing]
    record_sums: Sequence[RecordSum] = ()


def lower(
    initialize: Any, next_: Any, schema: ExampleSchema, batching_graph: bytes, sampled: Sampled | None = None
) -> Lowered:
    """Lowers canonical computation protos. A round that changes no state keeps the weights and what it reads.

    With `sampled`, the batching graph is examples.parsing_graph.
    """
    try:
        return _lower(initialize, next_, schema, batching_graph, sampled)
    except (UnclassifiedCallError, ValueError) as cause:
        raise TaskBuilderError.of(
            f"the audit cannot classify a part of the compiled round: {cause}", "nothing was built"
        ) from cause


def _lower(
    initialize: Any, next_: Any, schema: ExampleSchema, batching_graph: bytes, sampled: Sampled | None
) -> Lowered:
    walker = Walker()
    pool, signature = walker.pool, next_.type.function
    state_type, metrics_type = (element.value for element in signature.result.struct.element)
    state, ports = walker.placeholders(state_type, graphs.STATE)
    state_in = _with_roles(ports)
    records = pool.placeholder(graphs.EXAMPLES, "string", [None], Role.EXAMPLES)
    fetches = examples.feature_outputs(schema) if sampled else [examples.DATASET_OUTPUT]
    data = pool.splice(batching_graph, "", {graphs.EXAMPLES: records.tensor}, fetches)

    next_state, metrics = walker.call(next_, (state, tuple(data) if sampled else data[0]))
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
    record_sums = _record_sums(pool)
    steps, client_inputs = None, [*received, records]
    if walker.loop and sampled:
        steps = _steps(pool, walker.loop, received, records, record_sums, sampled)
        client_inputs = list(_with_roles(walker.loop.kept))
    round_ = Round(
        schema=schema,
        initialize=pool.cut([], initial),
        prepare=pool.cut(state_in, [each.sent for each in broadcasts]),
        client=pool.cut(client_inputs, uploads),
        result=pool.cut([*inputs, *draws], [port for port in outputs if port.role is not Role.SECRET]),
        protect=_protect(pool, received, raw_update, uploads),
        drawing_result=pool.cut(inputs, outputs) if draws else None,
        steps=steps,
        released=_released(pool, at_sites=bool(steps)),
    )
    for each in record_sums:
        if each.total.name == record_gradients.GRADIENT:
            round_ = dataclasses.replace(
                round_, gradient_parts=each.parts, beside_rows=each.beside, excess=each.excess
            )
    return Lowered(round_, pool, broadcasts, sums, record_sums)


def _steps(
    pool: NodePool,
    loop: Loop,
    received: Sequence[Port],
    records: Port,
    sums: Sequence[RecordSum],
    sampled: Sampled,
) -> Steps:
    """Only `clip` is given the records, so no other graph can be cut if it reads them."""
    kept, totals = _with_roles(loop.kept), [each.total for each in sums]
    changed = [
        after
        for before, after in zip(kept, _with_roles(loop.after_step), strict=True)
        if pool.source(after.tensor) != before.tensor
    ]
    return Steps(
        begin=pool.cut(received, _with_roles(loop.before)),
        clip=pool.cut([*kept, records], totals),
        step=pool.cut([*kept, *totals, *_draws(pool, changed)], changed),
        count=sampled.steps,
        odds=sampled.odds,
        records_at_once=min(max(_MOST_ROW_VALUES // max(record_width(sums), 1), 1), _MOST_RECORDS_AT_ONCE),
        most_rows=sampled.most_rows,
        sizes=sampled.sizes,
        report_goal=sampled.report_goal,
    )


def _record_sums(pool: NodePool) -> list[RecordSum]:
    found = []
    for (name,), node in Mark.RECORD_SUM.among(pool.nodes.values()):
        parts: dict[tuple[int, int], list[Port]] = collections.defaultdict(list)
        for (owner, index, _, table_rows), row in Mark.ROWS.among(pool.nodes.values()):
            if owner == name:
                parts[index, table_rows].append(shaped_port(row, row.name))
        marks = Mark.BESIDE_ROWS.among(pool.nodes.values())
        beside = tuple(shaped_port(each, key) for (owner, key), each in marks if owner == name)
        marks = Mark.EXCESS.among(pool.nodes.values())
        excess = tuple(shaped_port(each, graphs.EXCESS) for label, each in marks if label == [name])
        rows = tuple(graphs.Part(tuple(ports), table_rows) for (_, table_rows), ports in parts.items())
        found.append(RecordSum(shaped_port(node, name, Role.RECORD_SUM), rows, beside, excess))
    return found


def _released(pool: NodePool, *, at_sites: bool) -> tuple[Port, ...]:
    marks = (Mark.NOISED_RECORD_SUM if at_sites else Mark.RELEASED).among(pool.nodes.values())
    return released_ports(node.name for label, node in marks if label != [record_gradients.STATISTICS])


def _role(path: str) -> Role:
    if path.startswith(graphs.STATE) and path.endswith(f"/{noisy_sum.SECRET}"):
        return Role.SECRET
    while path and path not in _ROLES:
        path = path.rpartition("/")[0]
    return _ROLES.get(path, Role.OTHER)


def _with_roles(ports: Sequence[Port]) -> tuple[Port, ...]:
    return tuple(dataclasses.replace(port, role=_role(port.name)) for port in ports)


def _draws(pool: NodePool, outputs: Sequence[Port]) -> list[Port]:
    marks = Mark.DRAW.among(map(pool.node, pool.ancestors(port.tensor for port in outputs)))
    return [shaped_port(node, f"{graphs.NOISE}{index}", Role.NOISE) for index, (_, node) in enumerate(marks)]


def _raw_update(pool: NodePool, state: Sequence[Port]) -> list[Port]:
    """The update as the device has computed it, before it is screened and clipped. Evaluation has none."""
    marks = {index: f"{node.name}:0" for (index,), node in Mark.UPDATE.among(pool.nodes.values())}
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
    outputs = [
        port
        for port in uploads
        if port.role is not Role.NOISED_STATISTICS
        and graphs.EXAMPLES not in pool.ancestors([port.tensor], behind)
    ]
    return pool.cut([*received, *update], outputs) if update else None
