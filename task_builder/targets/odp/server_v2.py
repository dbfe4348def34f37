"""The server's plan for `use_daf: true`: a graph before the devices, and one after their updates are summed."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from task_builder.proto import plan_pb2
from task_builder.runtime.round.graphs import Port, Round
from task_builder.targets.odp.server_graph import ServerGraph, metric_name, tensor_spec

Phase = plan_pb2.ServerPhaseV2


def server_plan(round_: Round, carried: Sequence[Port]) -> plan_pb2.Plan:
    """`carried` are in a checkpoint beside the round's state, and never change."""
    kept = [*round_.state, *carried]
    phase = Phase(aggregations=[_sum(port) for port in round_.client.outputs])

    # The intermediate state is the state itself. Preparing draws no noise, so it can be run again.
    prepare = ServerGraph()
    paths = [prepare.path_input(f"{name}_path") for name in ("state", "broadcast", "intermediate")]
    state = prepare.restore(paths[0], kept)
    saves = [
        prepare.save(paths[1], round_.prepare.outputs, prepare.call(round_.prepare, "prepare", state)),
        prepare.save(paths[2], kept, state),
    ]
    phase.tensorflow_spec_prepare.CopyFrom(_spec(paths, prepare.group("prepare", saves)))
    phase.prepare_router.CopyFrom(
        Phase.PrepareRouter(
            server_state_input=paths[0], client_checkpoint_output=paths[1], intermediate_state_output=paths[2]
        )
    )

    result = ServerGraph()
    paths = [result.path_input(f"{name}_path") for name in ("intermediate", "sums", "state")]
    inputs = {**result.restore(paths[0], kept), **result.restore(paths[1], round_.client.outputs)}
    outputs = result.call(round_.result, "result", inputs)
    metrics = [
        tensor_spec(
            result.add(metric_name(p), "Identity", [outputs[p.name]], T=tf.as_dtype(p.dtype)), p.dtype
        )
        for p in round_.metrics
    ]
    target = result.group("result", [result.save(paths[2], kept, inputs | outputs)])
    phase.tensorflow_spec_result.CopyFrom(_spec(paths, target, metrics))
    phase.result_router.CopyFrom(
        Phase.ResultRouter(
            intermediate_state_input=paths[0], aggregate_input=paths[1], server_state_output=paths[2]
        )
    )

    return plan_pb2.Plan(
        phase=[plan_pb2.Phase(server_phase_v2=phase)],
        server_graph_prepare_bytes=prepare.pack(),
        server_graph_result_bytes=result.pack(),
    )


def _sum(port: Port) -> Phase.Aggregation:
    spec = tensor_spec(port.name, port.dtype, port.shape)
    return Phase.Aggregation(
        intrinsic_uri="federated_sum",
        intrinsic_args=[Phase.Aggregation.Argument(input_tensor=spec)],
        output_tensors=[spec],
    )


def _spec(
    paths: Sequence[str], target: str, outputs: Iterable[plan_pb2.TensorSpec] = ()
) -> plan_pb2.TensorflowSpec:
    return plan_pb2.TensorflowSpec(
        input_tensor_specs=map(tensor_spec, paths), output_tensor_specs=outputs, target_node_names=[target]
    )
