"""The server's plan for `use_daf: false`: one graph that keeps the state and the running sums in variables."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from task_builder.compiler.graph.nodes import constant, node_name
from task_builder.proto import plan_pb2
from task_builder.runtime.round.graphs import Port, Round
from task_builder.targets.odp.server_graph import ServerGraph, metric_name

_SINGLE_FILE_FORMAT = 1


class _Variables:
    """One variable for each port."""

    def __init__(self, graph: ServerGraph, scope: str, ports: Sequence[Port]) -> None:
        self._graph, self._scope, self.ports = graph, scope, ports
        self._handles: dict[str, str] = {}
        self.values: dict[str, str] = {}
        for port in ports:
            name, dtype = f"{scope}/{port.name}", tf.as_dtype(port.dtype)
            handle = graph.add(
                name, "VarHandleOp", dtype=dtype, shape=tf.TensorShape(port.shape), shared_name=name
            )
            self._handles[port.name] = handle
            self.values[port.name] = graph.add(f"{name}/read", "ReadVariableOp", [handle], dtype=dtype)

    def write(self, op: str, values: Mapping[str, str], after: Sequence[str] = ()) -> list[str]:
        return [
            self._graph.add(
                f"{self._scope}/{port.name}/{op}",
                op,
                [self._handles[port.name], values[port.name], *(f"^{node}" for node in after)],
                dtype=tf.as_dtype(port.dtype),
            )
            for port in self.ports
        ]


def _checkpoint_op(
    graph: ServerGraph,
    name: str,
    ports: Sequence[Port],
    *,
    save: Mapping[str, str] | None = None,
    restore_into: _Variables | None = None,
) -> plan_pb2.CheckpointOp:
    path = graph.path_input(f"{name}_path")
    saver = plan_pb2.Saver(filename_tensor_name=path, version=_SINGLE_FILE_FORMAT)
    if save is not None:
        saved = node_name(graph.save(path, ports, save))
        saver.save_tensor_name = graph.add(f"save_{name}", "Identity", [path, f"^{saved}"], T=tf.string)
    if restore_into is not None:
        writes = restore_into.write("AssignVariableOp", graph.restore(path, ports))
        saver.restore_op_name = graph.group(f"restore_{name}", writes)
    return plan_pb2.CheckpointOp(saver_def=saver)


def server_plan(round_: Round, carried: Sequence[Port]) -> plan_pb2.Plan:
    """`carried` are in a checkpoint beside the round's state, and never change."""
    graph = ServerGraph()
    uploads = round_.client.outputs
    state = _Variables(graph, "state", [*round_.state, *carried])
    incoming = _Variables(graph, "incoming", uploads)
    sums = _Variables(graph, "sums", uploads)
    metrics = _Variables(graph, "metrics", round_.metrics)

    zeros = {p.name: graph.put(constant(f"zeros/{p.name}", 0, p.dtype, p.shape)) for p in uploads}
    # Another aggregator's sums look like one device's update, so one pair of ops serves every layer.
    read = _checkpoint_op(graph, "update", uploads, restore_into=incoming)
    add = graph.group("add_update", sums.write("AssignAddVariableOp", incoming.values))

    broadcast = graph.call(round_.prepare, "prepare", state.values)
    results = graph.call(round_.result, "result", {**state.values, **sums.values})
    # No variable may be overwritten while another output still has to read it.
    computed = [graph.group("results", results.values())]
    writes = [
        *state.write("AssignVariableOp", state.values | results, computed),
        *metrics.write("AssignVariableOp", results),
    ]

    phase = plan_pb2.ServerPhase(
        phase_init_op=graph.group("zero_sums", sums.write("AssignVariableOp", zeros)),
        write_client_init=_checkpoint_op(graph, "broadcast", round_.prepare.outputs, save=broadcast),
        read_update=read,
        aggregate_into_accumulators_op=add,
        write_intermediate_update=_checkpoint_op(graph, "sums", uploads, save=sums.values),
        read_intermediate_update=read,
        intermediate_aggregate_into_accumulators_op=add,
        apply_aggregrated_updates_op=graph.group("apply", writes),
        metrics=[
            plan_pb2.ServerPhase.Metric(variable_name=metrics.values[port.name], stat_name=metric_name(port))
            for port in round_.metrics
        ],
    )
    savepoint = _checkpoint_op(graph, "state", state.ports, save=state.values, restore_into=state)
    return plan_pb2.Plan(
        server_savepoint=savepoint,
        phase=[plan_pb2.Phase(server_phase=phase)],
        server_graph_bytes=graph.pack(),
    )
