"""Makes a Model of a .pt2 file."""

import collections
import dataclasses
import io
import json
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.nodes import node_name
from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.models import features, flattening, saving
from task_builder.models.formats import Format
from task_builder.models.keras.outputs import TracedOutput, describe_outputs
from task_builder.models.losses.known import LOSSES, PROBABILITY_OPS, CompiledLoss, Loss
from task_builder.models.model import Model, Prediction, Weights
from task_builder.models.torch import interpreter
from task_builder.models.torch.archive import HOW_TO_EXPORT, Name, Place, Program, read_program
from task_builder.models.torch.interpreter import Value
from task_builder.models.torch.ops.shapes import MAY_SHARE_MEMORY
from task_builder.models.torch.ops.table import computed_as
from task_builder.models.torch.writing import DESCRIPTION, OTHER_TENSORS
from task_builder.spec.task import ModelSettings
from task_builder.support.diagnostics import InputError

_PASSING_ON = {
    "Reshape",
    "Squeeze",
    "Transpose",
    "SplitV",
    "StridedSlice",
    "GatherV2",
    "Unpack",
    "Pack",
    "ConcatV2",
}
_PASSING_ON |= {"Maximum", "Minimum"}


def load_pt2(path: pathlib.Path, _: Format, settings: ModelSettings, unroll: bool) -> Model:
    """Recurrent layers are always unrolled."""
    program = read_program(path)
    interpreter.refuse_what_is_lost(program.graph)
    trainable, frozen = _weights(program)
    x_spec = _input_spec(program)
    inference, specs = _trace(program, [*trainable, *frozen], x_spec, training=False)
    has_dropout = any(
        "dropout" in f"{node.op}{dict(node.arguments).keys()}" for node in program.graph.all_nodes()
    )
    training_graph = (
        _trace(program, [*trainable, *frozen], x_spec, training=True)[0] if has_dropout else inference
    )

    names = [
        name
        for name, each in zip(program.output_names, program.graph.outputs, strict=True)
        if _is_tensor(program, each)
    ]
    traced = []
    for index, spec in enumerate(specs):
        features.check_output(spec)
        # PyTorch's losses take logits, and so does a task unless the model ends in an activation that says otherwise.
        last_op = op if (op := inference.op_of(index)) in PROBABILITY_OPS else "MatMul"
        traced.append(TracedOutput([names[index] if specs[1:] else ""], spec, last_op, None))
    label_name, name_warnings = features.label_name_for(x_spec, settings.label_name, len(traced))
    outputs, warnings = describe_outputs(
        traced, _stated_losses(traced, inference, settings), settings, label_name
    )
    schema = features.example_schema(x_spec, [each.label for each in outputs.values()], settings.weight_name)

    def forward(trainable: Weights, non_trainable: Weights, x: Any, training: bool) -> Prediction:
        inputs = [x[name] for name in x_spec] if isinstance(x_spec, dict) else [x]
        results = (training_graph if training else inference)([*trainable, *non_trainable, *inputs])
        for result, spec in zip(results, specs, strict=True):
            result.set_shape(spec.shape)
        return Prediction([results[index] for index in outputs], [None] * len(outputs), tf.constant(0.0))

    batch_spec, origin = (
        features.batch_spec(x_spec, schema),
        saving.Origin(Format.TORCH, _files(program, trainable, frozen)),
    )
    return Model(
        kind=origin.kind,
        trainable=tuple(program.values[place].astype(np.float32) for place in trainable),
        non_trainable=tuple(program.values[place].astype(np.float32) for place in frozen),
        batch_spec=batch_spec,
        schema=schema,
        outputs=tuple(outputs.values()),
        forward=forward,
        source_files=saving.source_files(origin, inference, batch_spec[:2], names),
        warnings=(*warnings, *name_warnings),
        fitted_parts=tuple(dict.fromkeys(_fitted_parts(program))),
    )


def screen_pt2(path: pathlib.Path, _: Format) -> None:
    """Only the ops in our own table are ever run."""
    interpreter.refuse_what_is_lost(read_program(path).graph)


def _is_tensor(program: Program, output: Any) -> bool:
    return isinstance(output, Name) and output.text in program.graph.recorded


def _read_names(program: Program) -> set[str]:
    """Those that the outputs may depend on. What an op changes in place, it does not name among its results."""
    needed = {each.text for each in program.graph.outputs if isinstance(each, Name)}
    for node in reversed(program.graph.nodes):
        results = {each.text for each in tf.nest.flatten(list(node.results)) if isinstance(each, Name)}
        if node.op.endswith("_") or node.op.startswith("wrap_") or not needed.isdisjoint(results):
            arguments = tf.nest.flatten([each for _, each in node.arguments])
            needed.update(each.text for each in arguments if isinstance(each, Name))
    return needed


def _weights(program: Program) -> tuple[list[Place], list[Place]]:
    """The trainable parameters and the frozen ones, with tied ones once. One that nothing reads is neither."""
    read = _read_names(program)
    if unused := [name for name in program.inputs if name not in read]:
        raise InputError.of(
            f"the model does not use its input {unused[0]!r}",
            "export it without that input; or, if one tensor stood for two of its example inputs, give each its own",
        )
    used = {program.stored[name].place for own, name in program.bound.items() if own in read}
    parameters = [each for each in program.stored.values() if each.is_parameter and each.place in used]
    places = dict.fromkeys(each.place for each in parameters if computed_as(each.place.dtype) == tf.float32)
    trained = {each.place for each in parameters if each.is_trained}
    if not trained & places.keys():
        help = (
            "call requires_grad_(True) on some before the export; load a peft adapter with is_trainable=True"
        )
        raise InputError.of("the model has no trainable parameters", help)
    return [place for place in places if place in trained], [
        place for place in places if place not in trained
    ]


def _input_spec(program: Program) -> Any:
    specs = collections.OrderedDict()
    for name in sorted(program.inputs):
        recorded = program.graph.recorded[name]
        if recorded.shape[:1] != (None,):
            raise InputError.of(
                f"the input {name!r} has the shape {list(recorded.shape)}, with no dynamic batch size",
                HOW_TO_EXPORT,
            )
        dtype = tf.float32 if computed_as(recorded.dtype) == tf.float32 else tf.as_dtype(recorded.dtype)
        features.check_input(name, spec := tf.TensorSpec(recorded.shape, dtype))
        specs[name] = spec
    if not specs:
        raise InputError.of("the model takes no tensor", HOW_TO_EXPORT)
    return specs if len(specs) > 1 else specs.popitem()[1]


def _trace(
    program: Program, places: Sequence[Place], x_spec: Any, *, training: bool
) -> tuple[Any, list[tf.TensorSpec]]:
    read = _read_names(program)

    def call(*arguments: tf.Tensor) -> list[tf.Tensor]:
        tensors = dict(zip(places, arguments, strict=False))
        given = zip(sorted(program.inputs), arguments[len(places) :], strict=True)
        values = {name: Value(tf.cast(x, computed_as(x.dtype.as_numpy_dtype))) for name, x in given}
        for own, name in program.bound.items():
            if (place := program.stored[name].place) not in tensors:
                stored = program.values[place].astype(computed_as(place.dtype).as_numpy_dtype)
                tensors[place] = tf.constant(stored) if own in read else tf.zeros(stored.shape, stored.dtype)
            values[own] = Value(tensors[place], why_fixed=repr(name))
        inputs = [values.get(each.text) if isinstance(each, Name) else None for each in program.graph.inputs]
        results = zip(
            program.graph.outputs, interpreter.run(program.graph, inputs, training=training), strict=True
        )
        return [
            tf.cast(each.tensor, tf.float32) for name, each in results if each and _is_tensor(program, name)
        ]

    return flattening.trace(
        call, [*(tf.TensorSpec(place.shape) for place in places), *tf.nest.flatten(x_spec)]
    )


def _source_of(graph: PureGraph, result: int) -> str:
    """The type of the op that gives a result's values, before they are moved, picked or clamped."""
    nodes = {node.name: node for node in graph.graph_def.node}
    node = nodes[node_name(graph.graph_def.node[-1].input[result])]
    while node.op in _PASSING_ON:
        node = nodes[node_name(node.input[0])]
    return node.op


def _stated_losses(traced: Sequence[TracedOutput], graph: PureGraph, settings: ModelSettings) -> CompiledLoss:
    """As if the model had been compiled with the spec's."""
    stated = {each.name: each.loss for each in settings.outputs}
    if not (settings.loss or any(stated.values())):
        help = 'add model { loss: "sparse_categorical_crossentropy" } for CrossEntropyLoss, or see docs/pytorch.md'
        raise InputError.of("a .pt2 file holds no loss, and the spec names none", help, field="model.loss")
    losses: list[Loss | None] = []
    says_which = {each.name for each in settings.outputs if each.from_logits is not None}
    for index, output in enumerate(traced):
        name = stated.get(output.names[0]) or settings.loss
        loss = Loss(name) if name and name in LOSSES else None
        if loss and loss.from_logits is not None:
            is_stated = settings.from_logits is not None or output.names[0] in says_which
            if (
                (source := _source_of(graph, index)) in PROBABILITY_OPS
                and source != output.last_op
                and not is_stated
            ):
                raise InputError.of(
                    f"the model moves, picks or clamps the result of its last {source.lower()}, "
                    f"so {name} cannot reach the logits",
                    "return the logits; or add model { from_logits: false }, which clips probabilities at 1e-7",
                )
            loss = dataclasses.replace(loss, options={"from_logits": output.last_op not in PROBABILITY_OPS})
        losses.append(loss)
    return CompiledLoss(losses)


def _fitted_parts(program: Program) -> Iterator[str]:
    """A stored tensor that is no parameter, and is taken from a raw input, is most likely the data's mean."""
    sources: dict[str, str] = dict.fromkeys(program.inputs, "")
    sources |= {own: name for own, name in program.bound.items() if not program.stored[name].is_parameter}
    for node in program.graph.nodes:
        found = [sources.get(each.text) if isinstance(each, Name) else None for _, each in node.arguments[:2]]
        if node.op in ("sub", "sub_", "div", "div_") and found[0] == "" and found[1]:
            yield f"the tensor {found[1]!r}, which scales an input"
        if node.op in (*MAY_SHARE_MEMORY, "lift_fresh_copy", "sub", "div", "mul") and found[0] is not None:
            sources |= {each.text: found[0] for each in node.results if isinstance(each, Name)}


def _files(program: Program, trainable: Sequence[Place], frozen: Sequence[Place]) -> dict[str, bytes]:
    """What export needs. No member of the archive is copied: a tensor's storage may hold other values too."""
    names = {each.place: name for name, each in program.stored.items()}
    weights = {*trainable, *frozen}
    others = [place for place in names if place not in weights]
    order = [names[place] for place in (*trainable, *frozen, *others)]
    arrays = [program.values[place] for place in others]
    saving.write_weights(
        stored := io.BytesIO(), [], [a.astype(np.float32) if a.dtype.kind == "V" else a for a in arrays]
    )
    return {
        DESCRIPTION: json.dumps({"order": order, "documents": program.documents}).encode(),
        OTHER_TENSORS: stored.getvalue(),
    }
