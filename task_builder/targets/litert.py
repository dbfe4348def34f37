"""The litert target: for each phase, a device program that any app can run, and its manifest; and one that predicts."""

import contextlib
import dataclasses
import hashlib
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from task_builder.compiler.graph.internals import quietly
from task_builder.compiler.litert import prediction, signatures
from task_builder.compiler.litert.cutting import cut_client
from task_builder.compiler.litert.program import WAY_OUT, convert_program
from task_builder.compiler.litert.trial import disagreements, made_up_examples, made_up_values
from task_builder.compiler.phases import Compiled, Emitted
from task_builder.models.failures import summary_of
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
from task_builder.runtime.device.prediction import PREDICT, PredictionManifest, output_values
from task_builder.runtime.device.vocabulary import IDS, TEXT, Vocabulary
from task_builder.runtime.raw_columns import prepared
from task_builder.runtime.round.graphs import TRAINING, Graph, Port
from task_builder.runtime.round.runner import MISFITS, Program, Runner, Values
from task_builder.support.diagnostics import Diagnostic, InputError, error, warning

_PREDICTION_TOLERANCE, _PREDICTION_FLOOR = 1e-3, 1e-5  # The first is of an output's largest value.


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
        batch, features = _features(compiled, compiled.model.schema.features, pieces.batch, pieces.step)
        pieces = dataclasses.replace(pieces, batch=batch)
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
        examples, held = _trial_examples(manifest, runner, broadcast)
        warnings = _try(program, manifest, calls, runner, broadcast, examples, held)

    folder.mkdir(parents=True)
    (folder / names.PROGRAM).write_bytes(program)
    (folder / names.MANIFEST).write_bytes(listing := manifest.to_json().encode())
    (folder / names.FIRST_BROADCAST).write_bytes(manifest.broadcast.pack(broadcast).astype("<f4").tobytes())
    has_long_listing = looked_up or any(each.columns for each in features)  # Or else it is a few lines.
    entry.bytes_once, entry.bytes_down, entry.bytes_up = (
        len(program) + (len(listing) if has_long_listing else 0),
        4 * manifest.broadcast.size,
        np.dtype(manifest.upload_encoding.value.sent_as).itemsize * manifest.upload.size,
    )
    if phase == TRAINING and not task.tally:
        warnings += _emit_prediction(compiled, folder.with_name(names.PREDICTION), examples, held)
    return warnings


def _emit_prediction(
    compiled: Compiled, folder: pathlib.Path, examples: Arrays, held: Mapping[str, Any]
) -> list[Diagnostic]:
    """A task trains as well without this program, so no fault of it stops the build."""
    try:
        program, manifest = _tried_prediction(compiled, examples, held)
    except (InputError, DeviceError, *MISFITS) as failure:
        reason = failure.diagnostics[0].message if isinstance(failure, InputError) else summary_of(failure)
        help = "they still train; to predict, give the app a model from `build_task export`"
        return [warning(f"devices get no program that predicts: {reason}", help, field="model")]
    folder.mkdir()
    (folder / names.PROGRAM).write_bytes(program)
    (folder / names.MANIFEST).write_bytes(manifest.to_json().encode())
    return []


def _tried_prediction(
    compiled: Compiled, examples: Arrays, held: Mapping[str, Any]
) -> tuple[bytes, PredictionManifest]:
    model = compiled.model
    exported = prediction.exported_graph(model)
    expected = prediction.in_tensorflow(model, exported, examples)
    inference = prediction.cut_inference(model, exported, {name: y.shape[1:] for name, y in expected.items()})
    batch, features = _features(compiled, model.schema.inputs, inference.batch, inference.graph)
    inference = dataclasses.replace(inference, batch=batch)
    program = convert_program(signatures.prediction_graphs(inference, features))
    manifest = PredictionManifest(
        population_name=compiled.task.population_name,
        program_sha256=hashlib.sha256(program).hexdigest(),
        weights_size=signatures.flat_size(inference.weights),
        features=features,
        outputs=prediction.describe_outputs(model, inference, compiled.task.data),
    )
    weights = np.concatenate([np.ravel(each) for each in model.trainable], dtype=np.float32)
    with quietly():
        found = output_values(manifest, in_litert(program, [PREDICT]), weights, held)
    for values, wanted in zip(found, expected.values(), strict=True):
        allowed = _PREDICTION_FLOOR + _PREDICTION_TOLERANCE * np.abs(wanted[np.isfinite(wanted)]).max(
            initial=0
        )
        if values.shape != wanted.shape or not np.allclose(values, wanted, 0, allowed, equal_nan=True):
            raise DeviceError("on made-up examples, one at a time, it does not give TensorFlow's outputs")
    return program, manifest


def _features(
    compiled: Compiled, features: Sequence[examples_schema.Feature], batch: Sequence[Port], reader: Graph
) -> tuple[tuple[Port, ...], tuple[Feature, ...]]:
    """A program takes what vocabularies give. It takes their inputs too only if it has another use for them.

    `batch` has a port for each of `features`, and then one for each of the model's lookups.
    """
    model, is_read = compiled.model, [port in reader.inputs for port in batch]
    looked_up = {each.input for each in model.lookups}
    kept = {
        index: _plain_feature(model, feature, index)
        for index, feature in enumerate(features)
        if is_read[index] or index not in looked_up
    }
    for index, lookup in enumerate(model.lookups, len(features)):
        if is_read[index]:
            kept[index] = _looked_up_feature(lookup, features[lookup.input].name, index)
    raw = compiled.task.data.raw_columns(model.schema)
    described = (dataclasses.replace(each, columns=raw.get(each.name, ())) for each in kept.values())
    return tuple(batch[index] for index in kept), tuple(described)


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


def _trial_examples(manifest: Manifest, runner: Runner, broadcast: Values) -> tuple[Arrays, dict[str, Any]]:
    """The same made-up examples twice: as the model takes them, and as an app holds them."""
    schema = runner.round.schema
    examples = _with_known_tokens(made_up_examples(runner, broadcast, manifest.batch_size), manifest)
    held, count = dict[str, Any](examples), len(examples[schema.inputs[0].name])
    raw = {each.name: each.columns for each in manifest.features if each.columns}
    held |= {column.name: made_up_values(column, count) for columns in raw.values() for column in columns}
    examples |= {name: prepared(columns, held) for name, columns in raw.items()}
    return examples, held


def _try(
    program: bytes,
    manifest: Manifest,
    calls: Mapping[str, Graph],
    runner: Runner,
    broadcast: Values,
    examples: Arrays,
    held: Mapping[str, Any],
) -> list[Diagnostic]:
    """Raises InputError if the program cannot run, and returns a warning if its numbers are not TensorFlow's."""
    schema, vector = runner.round.schema, manifest.broadcast.pack(broadcast)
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
