"""Plays ODP's server and devices on a bundle's odp/ files: each step in a new session, as the contract has it."""

import functools
import itertools

import tensorflow as tf

from task_builder.proto import plan_pb2
from task_builder.runtime.data import write_records
from task_builder.runtime.round.checkpoints import decode_checkpoint, encode_checkpoint
from task_builder.targets.odp.phone import DeviceRunner

MOST_CHECKPOINT_BYTES = 50_000_000
LONGEST_METRIC_NAME = 64


class DroppedError(Exception):
    """A phone gave up its assignment."""


def weights_in(checkpoint, kind="trainable"):
    values = decode_checkpoint(checkpoint)
    prefix = f"server/global_model_weights/{kind}/"
    return [values[f"{prefix}{index}"] for index in range(sum(name.startswith(prefix) for name in values))]


@functools.lru_cache(4)
def _graph(serialized):
    """A graph holds no state, so sessions can share it."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(serialized), name="")
    return graph


def _session(packed):
    assert packed.Is(tf.compat.v1.GraphDef.DESCRIPTOR)
    config = tf.compat.v1.ConfigProto()
    # Grappler would take most of the time.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return tf.compat.v1.Session(graph=_graph(packed.value), config=config)


class OdpTask:
    def __init__(self, folder, scratch):
        self.plan = plan_pb2.Plan.FromString((folder / "plan.pb").read_bytes())
        client_plan = plan_pb2.ClientOnlyPlan.FromString((folder / "client_only_plan.pb").read_bytes())
        self.checkpoint = (folder / "checkpoint.ckp").read_bytes()
        self._device = DeviceRunner(client_plan.tflite_graph)
        self._paths = (scratch / f"{id(self)}-{number}" for number in itertools.count())
        self._v1, self._v2 = self.plan.phase[0].server_phase, self.plan.phase[0].server_phase_v2
        self._is_v2 = self.plan.phase[0].HasField("server_phase_v2")

    def run_round(self, state, clients, *, flat=False):
        """`clients` holds each one's serialized examples. Returns the next state and the metrics."""
        broadcast = self.broadcast(state)
        return self.apply(state, [self.run_device(broadcast, examples) for examples in clients], flat=flat)

    def run_device(self, broadcast, examples):
        if len(broadcast) > MOST_CHECKPOINT_BYTES:
            raise DroppedError
        records, update = self._file(), self._file()
        write_records(records, examples)
        self._device.run(self._file(broadcast), records, update)
        return update.read_bytes()

    def broadcast(self, state):
        if self._is_v2:
            return self._prepare(state)[0].read_bytes()
        with _session(self.plan.server_graph_bytes) as session:
            self._restore(session, self.plan.server_savepoint, state)
            return self._save(session, self._v1.write_client_init)

    def apply(self, state, updates, *, flat=False):
        state, metrics = (
            self._apply_v2(state, updates) if self._is_v2 else self._apply_v1(state, updates, flat)
        )
        # They are stored in one transaction, whose failure does not stop the round.
        return state, {} if any(len(name) > LONGEST_METRIC_NAME for name in metrics) else metrics

    def _file(self, data=b""):
        path = next(self._paths)
        path.write_bytes(data)
        return path

    def _restore(self, session, op, data):
        session.run(op.saver_def.restore_op_name, {op.saver_def.filename_tensor_name: str(self._file(data))})

    def _save(self, session, op):
        path = self._file()
        session.run(op.saver_def.save_tensor_name, {op.saver_def.filename_tensor_name: str(path)})
        return path.read_bytes()

    def _add(self, session, checkpoints, read, add):
        session.run(self._v1.phase_init_op)
        for checkpoint in checkpoints:
            self._restore(session, read, checkpoint)
            session.run(add)

    def _aggregator(self, checkpoints, read, add):
        with _session(self.plan.server_graph_bytes) as session:
            self._add(session, checkpoints, read, add)
            return self._save(session, self._v1.write_intermediate_update)

    def _apply_v1(self, state, updates, flat):
        phase = self._v1
        devices = (phase.read_update, phase.aggregate_into_accumulators_op)
        aggregators = (phase.read_intermediate_update, phase.intermediate_aggregate_into_accumulators_op)
        if flat:
            total = self._aggregator(updates, *devices)
        else:
            parts = [self._aggregator(part, *devices) for part in (updates[:1], updates[1:])]
            total = self._aggregator(parts, *aggregators)
        with _session(self.plan.server_graph_bytes) as session:
            self._restore(session, self.plan.server_savepoint, state)
            self._add(session, [total], *aggregators)
            session.run(phase.apply_aggregrated_updates_op)
            metrics = {metric.stat_name: float(session.run(metric.variable_name)) for metric in phase.metrics}
            return self._save(session, self.plan.server_savepoint), metrics

    def _prepare(self, state):
        router, broadcast, intermediate = self._v2.prepare_router, self._file(), self._file()
        feeds = {
            router.server_state_input: str(self._file(state)),
            router.client_checkpoint_output: str(broadcast),
            router.intermediate_state_output: str(intermediate),
        }
        with _session(self.plan.server_graph_prepare_bytes) as session:
            session.run(list(self._v2.tensorflow_spec_prepare.target_node_names), feeds)
        return broadcast, intermediate

    def _apply_v2(self, state, updates):
        uploads = [decode_checkpoint(update) for update in updates]
        sums = {
            each.output_tensors[0].name: tf.add_n(
                [up[each.intrinsic_args[0].input_tensor.name] for up in uploads]
            )
            for each in self._v2.aggregations
        }
        router, spec, next_state = self._v2.result_router, self._v2.tensorflow_spec_result, self._file()
        feeds = {
            router.intermediate_state_input: str(self._prepare(state)[1]),
            router.aggregate_input: str(self._file(encode_checkpoint(sums))),
            router.server_state_output: str(next_state),
        }
        outputs = {output.name.removesuffix(":0"): output.name for output in spec.output_tensor_specs}
        with _session(self.plan.server_graph_result_bytes) as session:
            metrics, _ = session.run([outputs, list(spec.target_node_names)], feeds)
        return next_state.read_bytes(), {name: float(value) for name, value in metrics.items()}
