"""The litert target: for each phase, a device program that any app can run, and its manifest."""

import contextlib
import dataclasses
import hashlib
import pathlib
from collections.abc import Mapping

import numpy as np

from task_builder.compiler.phases import Compiled, Emitted
from task_builder.diagnostics import Diagnostic, InputError, error
from task_builder.graph.internals import quietly
from task_builder.litert import signatures
from task_builder.litert.cutting import cut_client
from task_builder.litert.program import convert_program
from task_builder.litert.trial import disagreements, made_up_examples
from task_builder.models.losses import LOSSES, Label
from task_builder.models.model import Model
from task_builder.proto.report_pb2 import TaskReport
from task_builder.runtime.data import encode_examples
from task_builder.runtime.data.examples import limits, range_of
from task_builder.runtime.device import manifest as names
from task_builder.runtime.device.client import Arrays, in_litert, play
from task_builder.runtime.device.manifest import DeviceError, Feature, Layout, Manifest
from task_builder.runtime.graphs import TRAINING, Graph
from task_builder.runtime.runner import Program, Runner, Values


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
        pieces, features = cut_client(round_.client, broadcast, task.batch_size), _features(compiled.model)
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
        )
        warnings = _try(program, manifest, calls, runner, broadcast)

    folder.mkdir(parents=True)
    (folder / names.PROGRAM).write_bytes(program)
    (folder / names.MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
    (folder / names.FIRST_BROADCAST).write_bytes(manifest.broadcast.pack(broadcast).astype("<f4").tobytes())
    entry.bytes_once, entry.bytes_down, entry.bytes_up = (
        len(program),
        4 * manifest.broadcast.size,
        4 * manifest.upload.size,
    )
    return warnings


def _features(model: Model) -> tuple[Feature, ...]:
    found = []
    for index, feature in enumerate(model.schema.features):
        if feature.dtype == "string":
            message = f"the model takes {feature.name!r} as text, and a LiteRT program takes only numbers"
            help = "turn the text into a number in the app, or leave litert out of the targets"
            raise InputError(error(message, help, field="model"))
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
        found.append(dataclasses.replace(entry, ignored=output.ignore_class if output else None))
    return tuple(found)


def _try(
    program: bytes, manifest: Manifest, calls: Mapping[str, Graph], runner: Runner, broadcast: Values
) -> list[Diagnostic]:
    """Raises InputError if the program cannot run, and returns a warning if its numbers are not TensorFlow's."""
    schema, vector = runner.round.schema, manifest.broadcast.pack(broadcast)
    examples = made_up_examples(runner, broadcast, manifest.batch_size)
    try:
        with quietly():  # LiteRT announces its delegate.
            upload = play(manifest, in_litert(program), vector, examples, np.random.default_rng(0))
        if not np.isfinite(upload).all():
            raise DeviceError("its upload is not finite")
    except DeviceError as failure:
        message = f"the device program failed its trial run on made-up examples: {failure}"
        help = "replace that part of the model (docs/devices.md lists what runs), or leave litert out of the targets"
        raise InputError(error(message, help, field="model")) from failure

    if (
        manifest.draws_size
    ):  # The round's own graph would draw other numbers, so TensorFlow runs the three calls.
        with contextlib.ExitStack() as stack:
            programs = {
                name: stack.enter_context(contextlib.closing(Program(each))) for name, each in calls.items()
            }

            def in_tensorflow(signature: str, inputs: Arrays) -> Arrays:
                return programs[signature].run(inputs)

            expected = manifest.upload.unpack(
                play(manifest, in_tensorflow, vector, examples, np.random.default_rng(0))
            )
    else:
        expected = runner.client(broadcast, encode_examples(schema, examples))
    return disagreements(runner.round.client.outputs, manifest.upload.unpack(upload), expected, "litert")
