"""Checks a device program against the TensorFlow ops that Android ships."""

import dataclasses
from collections.abc import Iterator

from task_builder.compiler.litert.blame import places
from task_builder.models.model import Model
from task_builder.support.diagnostics import Diagnostic, error
from task_builder.targets.odp.flatbuffer import DeviceProgram

_OPS_BY_MODULE_VERSION = {
    341812000: (
        "AnonymousIteratorV3",
        "AsString",
        "BatchDatasetV2",
        "BroadcastGradientArgs",
        "ConcatOffset",
        "ExternalDataset",
        "IteratorGetNextAsOptional",
        "MakeIterator",
        "MapDataset",
        "OptionalGetValue",
        "OptionalHasValue",
        "ParseExampleV2",
        "ReduceDataset",
        "Relu6",
        "ReluGrad",
        "RestoreV2",
        "SaveSlices",
        "ShapeN",
        "Split",
        "StridedSliceGrad",
        "StringToHashBucketFast",
        "TakeDataset",
        "_TensorToHashBucketFast",
    ),
    341912000: ("L2Loss",),
}
# Each TensorFlow op that On-Device Personalization has, and the first version of the module that has it.
ANDROID_OPS = {op: version for version, ops in _OPS_BY_MODULE_VERSION.items() for op in ops}


@dataclasses.dataclass(frozen=True)
class AndroidCheck:
    min_client_version: str  # The oldest module that has every supported op in `ops`.
    ops: tuple[str, ...]  # All that the program needs beyond TFLite's built-ins, sorted.
    unsupported: tuple[str, ...]
    diagnostics: tuple[Diagnostic, ...]  # One error for each unsupported op.


def refusals(model: Model) -> Iterator[Diagnostic]:
    for layer in dict.fromkeys(lookup.layer for lookup in model.lookups):
        yield error(
            f"the odp target cannot run a vocabulary, and the layer {layer!r} has one",
            "leave odp out, as with --targets=tff,edge; or use Hashing, or store the ids in the examples",
            field="model",
        )


def check_android(program: DeviceProgram) -> AndroidCheck:
    missing = [op for op in program.ops if op.name not in ANDROID_OPS]
    return AndroidCheck(
        min_client_version=str(max((ANDROID_OPS.get(op.name, 0) for op in program.ops), default=0)),
        ops=tuple(op.name for op in program.ops),
        unsupported=tuple(op.name for op in missing),
        diagnostics=tuple(
            error(
                f"Android does not have the TensorFlow op {op.name}, which comes from {places(op.nodes)}",
                "replace that part of the model (docs/odp.md lists what runs), leave odp out of "
                "--targets, or pass --skip_flex_ops_check if your devices have this op",
                field="model",
            )
            for op in missing
        ),
    )
