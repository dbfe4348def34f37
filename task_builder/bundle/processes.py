"""Reads a bundle's TFF processes back."""

import pathlib
import secrets
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.proto.v0 import computation_pb2

from task_builder.compiler.processes.noisy_sum import SECRET

# Serializing loses Python's containers. Users expect these back, for `output.state.global_model_weights`.
_CONTAINERS = {
    container._fields: container
    for container in (
        tff.learning.templates.LearningProcessOutput,
        tff.learning.templates.LearningAlgorithmState,
        tff.learning.models.ModelWeights,
    )
}


def read_process(folder: pathlib.Path) -> tff.templates.IterativeProcess:
    initialize = _with_new_secrets(_read(folder / "initialize.pb"))
    process = tff.templates.IterativeProcess(_annotated(initialize), _annotated(_read(folder / "next.pb")))
    if (path := folder / "get_model_weights.pb").exists():
        process.get_model_weights = _annotated(_read(path))
    return process


def _read(path: pathlib.Path) -> computation_pb2.Computation:
    return computation_pb2.Computation.FromString(path.read_bytes())


def _with_new_secrets(proto: computation_pb2.Computation) -> computation_pb2.Computation:
    """A graph can draw a secret only from TensorFlow's 32-bit seed, so the operating system's entropy is mixed in."""
    initialize = tff.framework.deserialize_computation(proto)

    def mixed(value: Any, name: str | None = None) -> Any:
        if isinstance(value, tff.structure.Struct):
            return tff.structure.Struct(
                (key, mixed(each, key)) for key, each in tff.structure.to_elements(value)
            )
        if name != SECRET:
            return value
        return tf.bitwise.bitwise_xor(value, [secrets.randbits(63) for _ in range(value.shape[0])])

    mix = tff.tensorflow.computation(lambda state: mixed(state), initialize.type_signature.result.member)
    return tff.framework.serialize_computation(
        tff.federated_computation(lambda: tff.federated_map(mix, initialize()))
    )


def _annotated(proto: computation_pb2.Computation) -> tff.Computation:
    signature = tff.types.deserialize_type(proto.type)
    return tff.framework.ConcreteComputation(
        computation_proto=proto,
        context_stack=tff.framework.get_context_stack(),
        annotated_type=tff.FunctionType(signature.parameter, _with_containers(signature.result)),
    )


def _with_containers(type_: Any) -> Any:
    if isinstance(type_, tff.FederatedType):
        return tff.FederatedType(_with_containers(type_.member), type_.placement, type_.all_equal)
    if isinstance(type_, tff.StructType) and (
        container := _CONTAINERS.get(tuple(tff.structure.name_list(type_)))
    ):
        elements = [(name, _with_containers(type_[name])) for name in container._fields]
        return tff.StructWithPythonType(elements, container)
    return type_
