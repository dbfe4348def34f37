"""Reads a bundle's TFF processes back."""

import pathlib
from typing import Any

import tensorflow_federated as tff
from tensorflow_federated.proto.v0 import computation_pb2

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
    process = tff.templates.IterativeProcess(_read(folder / "initialize.pb"), _read(folder / "next.pb"))
    if (path := folder / "get_model_weights.pb").exists():
        process.get_model_weights = _read(path)
    return process


def _read(path: pathlib.Path) -> tff.Computation:
    proto = computation_pb2.Computation.FromString(path.read_bytes())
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
