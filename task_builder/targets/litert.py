"""The litert target: for each phase, a device program that any app can run, and its manifest."""

import contextlib
import dataclasses
import hashlib
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from task_builder.compiler.graph.internals import quietly
from task_builder.compiler.litert import signatures
from task_builder.compiler.litert.cutting import Pieces, cut_client
from task_builder.compiler.litert.program import WAY_OUT, convert_program
from task_builder.compiler.litert.trial import disagreements, made_up_examples, made_up_values
from task_builder.compiler.phases import Compiled, Emitted
from task_builder.models.losses.known import LOSSES, Label
from task_builder.models.model import Model
from task_builder.models.vocabularies import Lookup, Obstacle
from task_builder.proto.report_pb2 import TaskReport
from task_builder.runtime import schema as examples_schema
from task_builder.runtime.data import encode_examples
from task_builder.runtime.data.examples import limits, range_of
from task_builder.runtime.device import manifest as names
from task_builder.runtime.device.client import Arrays, in_litert, play
from task_builder.runtime.device.manifest import DeviceError, Encoding, Feature, Layout, Manifest
from task_builder.runtime.device.vocabulary import IDS, TEXT, Vocabulary
from task_builder.runtime.raw_columns import prepared
from task_builder.runtime.round.graphs import TRAINING, Graph
from task_builder.runtime.round.runner import Program, Runner, Values
from task_builder.support.diagnostics import Diagnostic, InputError, error


def refusals(model: Model) -> Iterator[Diagnostic]:
    obstacles = (
        (each.layer, each.on_device) for each in model.lookups if isinstance(each.on_device, Obstacle)
    )
    for layer, obstacle in dict.fromkeys(obstacles):
        yield error(
            f"a device client cannot apply the vocabulary of the layer {layer!r}, which {obstacle.found}",
            f"{obstacle.way_out}; or leave litert and edge out of the targets",
            field="model",
        )


def emit(compiled: Compiled, folder: pathlib.Path) -> Emitted:
    report, warnings = TaskReport(), []
    for phase in compiled.phases:
        warnings += _emit_phase(compiled, phase, folder / phase, report.device_programs.add(phase=phase))
    return Emitted(tuple(dict.fromkeys(warnings)), report)


def _emit_phase(
    compiled: Compiled, phase: str, folder: pathlib.Path, entry: TaskReport.DeviceProgram
) -> list[Diagnostic]:
    task, round_ = compiled.task, compiled.phases[phase].round
    with Runner(round_) as runner:
        broadcast = runner.broadcast(runner.initialize(compiled.weights))
        looked_up = {each.node: each.shape for each in compiled.model.lookups}
        pieces = cut_client(round_.client, broadcast, task.batch_size, looked_up)
        pieces, features = _with_features(pieces, compiled.model)
        raw = task.data.raw_columns(round_.schema)
        features = tuple(dataclasses.replace(each, columns=raw.get(each.name, ())) for each in features)
        calls = signatures.signature_graphs(pieces, features, task.batch_size)
        program = convert_program(calls)
        manifest = Manifest(
            population_name=task.population_name,
            phase=phase,
            program_sha256=hashlib.sha256(program).hexdigest(),
            batch_size=task.batch_size,
            epochs=pieces.epochs,
            max_batches=task.max_batches,
            min_example_count=task.min_example_count if phase == TRAINING else 0,
            features=features,
            class_names=tuple(task.data.class_names),
            state_size=signatures.flat_size(pieces.state),
            draws_size=signatures.draws_size(pieces),
            broadcast=Layout.of((port.name, port.fixed_shape) for port in pieces.broadcast),
            upload=Layout.of((port.name, port.fixed_shape) for port in round_.client.outputs),
            upload_encoding=Encoding.MASKED_INT32
            if task.privacy and task.privacy.request.keyholder_key
            else Encoding.FLOAT32,
        )
        warnings = _try(program, manifest, calls, runner, broadcast)

    folder.mkdir(parents=True)
    (folder / names.PROGRAM).write_bytes(program)
    (folder / names.MANIFEST).write_bytes(listing := manifest.to_json().encode())
    (folder / names.FIRST_BROADCAST).write_bytes(manifest.broadcast.pack(broadcast).astype("<f4").tobytes())
    entry.bytes_once, entry.bytes_down, entry.bytes_up = (
        len(program)
        + (len(listing) if looked_up or raw else 0),  # Without vocabularies or columns it is a few lines.
        4 * manifest.broadcast.size,
        np.dtype(manifest.upload_encoding.value.sent_as).itemsize * manifest.upload.size,
    )
    return warnings


def _with_features(pieces: Pieces, model: Model) -> tuple[Pieces, tuple[Feature, ...]]:
    """The step takes what vocabularies give. It takes their inputs too only if it has another use for them."""
    is_read = [port in pieces.step.inputs for port in pieces.batch]
    features, looked_up = model.schema.features, {each.input for each in model.lookups}
    kept = {
        index: _plain_feature(model, feature, index)
        for index, feature in enumerate(features)
        if is_read[index] or index not in looked_up
    }
    for index, lookup in enumerate(model.lookups, len(features)):
        if is_read[index]:
            kept[index] = _looked_up_feature(lookup, features[lookup.input].name, index)
    batch = tuple(pieces.batch[index] for index in kept)
    return dataclasses.replace(pieces, batch=batch), tuple(kept.values())


def _looked_up_feature(lookup: Lookup, name: str, index: int) -> Feature:
    vocabulary = lookup.on_device
    assert isinstance(vocabulary, Vocabulary)  # `refusals` has seen to it.
    dtype = "int32" if vocabulary.output == IDS else "float32"
    return Feature(
        name, f"feature_{index}", dtype, lookup.shape, *limits(dtype), False, vocabulary=vocabulary
    )


def _plain_feature(model: Model, feature: examples_schema.Feature, index: int) -> Feature:
    if feature.dtype == "string":
        message = f"the model takes {feature.name!r} as text, and a LiteRT program takes only numbers"
        help = (
            "give that input only to StringLookup or TextVectorization layers, turn the text into a number "
            "in the app, or leave litert and edge out of the targets"
        )
        raise InputError.of(message, help, field="model")
    dtype = "float32" if feature.stored_as == "float_list" else "int32"
    ranges = [range_of(feature), limits(dtype)]
    output = next((each for each in model.outputs if each.label == feature), None)
    # A kernel fails on some labels that are no class, but on others it gives a plausible update.
    kind = LOSSES.get(output.loss_name or "") if output else None
    if output and kind and kind.label in (Label.INDEX, Label.SYMBOLS):
        ranges.append((0, output.class_count - 1))
    elif kind and kind.takes_probabilities:
        ranges.append((0, 1))
    elif output and output.class_weights:
        ranges.append((0, output.class_count - 1))
    lows, highs = zip(*ranges, strict=True)
    entry = Feature(
        feature.name, f"feature_{index}", dtype, feature.shape, max(lows), min(highs), bool(output)
    )
    return dataclasses.replace(entry, ignored=output.ignore_class if output else None)


def _with_known_tokens(examples: Arrays, manifest: Manifest) -> Arrays:
    """A vocabulary with no bucket for unknown tokens would refuse made-up ones."""
    known: dict[str, set[str]] = {}
    for feature in manifest.features:
        if (vocabulary := feature.vocabulary) and not vocabulary.oov_buckets:
            tokens = {*vocabulary.tokens, *filter(None, [vocabulary.mask_token])}
            known[feature.name] = tokens = tokens & known.get(feature.name, tokens) or tokens
            token = min(tokens, key=lambda each: (len(each), each))
            examples[feature.name][...] = token.encode() if vocabulary.takes == TEXT else int(token)
    return examples


def _try(
    program: bytes, manifest: Manifest, calls: Mapping[str, Graph], runner: Runner, broadcast: Values
) -> list[Diagnostic]:
    """Raises InputError if the program cannot run, and returns a warning if its numbers are not TensorFlow's."""
    schema, vector = runner.round.schema, manifest.broadcast.pack(broadcast)
    examples = _with_known_tokens(made_up_examples(runner, broadcast, manifest.batch_size), manifest)
    held, count = dict[str, Any](examples), len(examples[schema.inputs[0].name])
    raw = {each.name: each.columns for each in manifest.features if each.columns}
    held |= {column.name: made_up_values(column, count) for columns in raw.values() for column in columns}
    examples |= {name: prepared(columns, held) for name, columns in raw.items()}
    try:
        with quietly():  # LiteRT announces its delegate.
            upload = play(manifest, in_litert(program), vector, held, np.random.default_rng(0))
        if not np.isfinite(upload).all():
            raise DeviceError("its upload is not finite")
    except DeviceError as failure:
        message = f"the device program failed its trial run on made-up examples: {failure}"
        raise InputError.of(message, WAY_OUT, field="model") from failure

    # The round's own graph would draw other numbers, so TensorFlow runs the three calls.
    if manifest.draws_size:
        with contextlib.ExitStack() as stack:
            programs = {
                name: stack.enter_context(contextlib.closing(Program(each))) for name, each in calls.items()
            }

            def in_tensorflow(signature: str, inputs: Arrays) -> Arrays:
                return programs[signature].run(inputs)

            expected = manifest.upload.unpack(
                play(manifest, in_tensorflow, vector, held, np.random.default_rng(0))
            )
    else:
        expected = runner.client(broadcast, encode_examples(schema, examples))
    return disagreements(runner.round.client.outputs, manifest.upload.unpack(upload), expected, "litert")
