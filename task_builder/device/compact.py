"""Takes out of a converted model what a device does not read, and whatever varies from run to run."""

from collections.abc import Sequence
from typing import Any

from task_builder.device import internals, tflite


def compact(model: Any, input_names: Sequence[str]) -> None:
    """Leaves names on the inputs and the subgraphs only. Flex ops find their functions by the latter."""
    model.description = model.signatureDefs = None
    for graph in model.subgraphs:
        for tensor in graph.tensors or ():
            tensor.name = tensor.quantization = None
        for operator in graph.operators or ():
            if node := tflite.flex_node(model, operator):
                _drop_needless_attributes(node)
                tflite.set_flex_node(model, operator, node)
    main = model.subgraphs[0]
    for index, name in zip(main.inputs, input_names, strict=True):
        main.tensors[index].name = name.encode()
    _share_buffers(model)


def _drop_needless_attributes(node: Any) -> None:
    """The device fills in defaults itself, and an older one would refuse an attribute that it lacks."""
    definition = internals.op_definition(node.op)
    defaults = {attr.name: attr.default_value for attr in definition.attr if attr.HasField("default_value")}
    for name, value in list(node.attr.items()):
        # A dataset's metadata is a label for profilers, with a counter in it.
        if name.startswith("_") or name == "metadata" or defaults.get(name) == value:
            del node.attr[name]
    node.ClearField("experimental_debug_info")
    node.ClearField("experimental_type")


def _share_buffers(model: Any) -> None:
    """The converter gives each tensor a buffer of its own, and most are empty."""
    original, model.buffers = model.buffers, [internals.schema.BufferT()]
    index_by_content = {b"": 0}
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors or ()]
    for owner in (*tensors, *(model.metadata or ())):
        buffer = original[owner.buffer]
        content = b"" if buffer.data is None else bytes(buffer.data)
        if content not in index_by_content:
            index_by_content[content] = len(model.buffers)
            model.buffers.append(buffer)
        owner.buffer = index_by_content[content]
