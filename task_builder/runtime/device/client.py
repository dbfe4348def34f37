"""Runs a device program on arrays of examples."""

import hashlib
import itertools
import math
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from ..raw_columns import RawValueError, prepared
from . import manifest as names
from .manifest import DeviceError, Feature, Manifest, VocabularyError
from .vocabulary import FLOAT, TEXT, UnknownToken, Vocabulary

Arrays = dict[str, np.ndarray]
Call = Callable[[str, Arrays], Arrays]  # Runs a signature.


class HasFeatures(Protocol):
    @property
    def features(self) -> Sequence[Feature]: ...


class DeviceClient:
    """One device's part in a round of training or evaluation. Each thread needs a client of its own.

        client = DeviceClient("out/my_task/litert/training")
        upload = client.run(broadcast, {"x": x, "y": y})

    Attributes:
        manifest: The fields of program.json.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        """`folder` holds program.tflite and program.json. Raises DeviceError if they cannot be used."""
        self.manifest, self._call = load_program(folder)
        if self.manifest.upload_encoding is names.Encoding.MASKED_INT32:
            raise DeviceError("this task uses secure aggregation, and only join_task can mask an upload")

    def run(
        self, broadcast: ArrayLike, examples: Mapping[str, ArrayLike], *, seed: int | None = None
    ) -> np.ndarray:
        """Returns the upload, a flat float32 vector that is already screened and clipped.

        Args:
            broadcast: The server's flat float32 vector for this round.
            examples: An array for each feature, the label included, with a row for each example. With
                data.columns, a list of raw values for each column takes the input's place.
            seed: Makes Dropout repeatable, for tests.

        Raises:
            DeviceError: A value has the wrong shape or is out of range, or a kernel failed.
        """
        return play(self.manifest, self._call, broadcast, examples, np.random.default_rng(seed))


def load_program(folder: str | os.PathLike[str]) -> tuple[Manifest, Call]:
    try:
        listing, program = (
            pathlib.Path(folder, name).read_bytes() for name in (names.MANIFEST, names.PROGRAM)
        )
    except OSError as failure:
        raise DeviceError(f"cannot read {failure.filename}: {failure.strerror}") from None
    return checked_manifest(listing, program), in_litert(program)


def checked_manifest(listing: bytes, program: bytes) -> Manifest:
    manifest = Manifest.from_json(listing)
    if hashlib.sha256(program).hexdigest() != manifest.program_sha256:
        raise DeviceError(
            f"{names.PROGRAM} is not the program that {names.MANIFEST} describes; fetch both again"
        )
    return manifest


def in_litert(program: bytes, signatures: Sequence[str] = (names.BEGIN, names.STEP, names.FINISH)) -> Call:
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError as failure:
        raise DeviceError(
            f"the device client needs the package ai-edge-litert, which runs on Linux and Apple silicon: {failure}"
        ) from failure

    try:
        interpreter = Interpreter(model_content=program, num_threads=1)
        runners = {name: interpreter.get_signature_runner(name) for name in signatures}
    except (RuntimeError, ValueError) as failure:
        raise DeviceError(f"LiteRT cannot load the program: {_cause(failure)}") from failure

    def call(signature: str, inputs: Arrays) -> Arrays:
        try:
            return runners[signature](**inputs)
        except (RuntimeError, ValueError) as failure:
            raise DeviceError(
                f"the program's {signature} failed: {_cause(failure)}; look for an id beyond an Embedding's rows"
            ) from failure

    return call


def _cause(failure: Exception) -> str:
    """LiteRT follows it with each node that the failure passed through."""
    return " ".join(str(failure).partition("Node number")[0].split()).rstrip(".") or str(failure)


def play(
    manifest: Manifest,
    call: Call,
    broadcast: ArrayLike,
    examples: Mapping[str, ArrayLike],
    random: np.random.Generator,
) -> np.ndarray:
    vector = _numbers("the broadcast", broadcast).astype(np.float32, copy=False)
    if vector.shape != (manifest.broadcast.size,):
        raise DeviceError(
            f"the broadcast has shape {vector.shape}, but this program takes ({manifest.broadcast.size},)"
        )
    return play_columns(manifest, call, vector, *checked_columns(manifest, examples), random)


def play_columns(
    manifest: Manifest,
    call: Call,
    vector: np.ndarray,
    columns: Arrays,
    count: int,
    random: np.random.Generator,
) -> np.ndarray:
    tickets = itertools.count(1)

    def checked(signature: str, inputs: Arrays, output: str) -> np.ndarray:
        ticket = np.array([next(tickets)], np.int32)
        outputs = call(signature, {**inputs, names.TICKET: ticket})
        if outputs[names.ECHO][0] != ticket[0]:
            raise DeviceError(f"the program's {signature} stopped before its end")
        return outputs[output]

    state, size = checked(names.BEGIN, {names.BROADCAST: vector}, names.NEXT_STATE), manifest.batch_size
    starts = (start for _ in range(manifest.epochs) for start in range(0, count, size))
    for start in itertools.islice(starts, manifest.max_batches):
        inputs = {name: _padded(column[start : start + size], size) for name, column in columns.items()}
        inputs |= {names.STATE: state, names.COUNT: np.array([min(size, count - start)], np.int32)}
        if manifest.draws_size:
            inputs[names.DRAWS] = random.random(manifest.draws_size, np.float32)
        state = checked(names.STEP, inputs, names.NEXT_STATE)
    return checked(names.FINISH, {names.BROADCAST: vector, names.STATE: state}, names.UPLOAD)


def _numbers(title: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise DeviceError(f"{title} has rows of different lengths") from None
    if array.dtype.kind not in "biuf":
        raise DeviceError(f"{title} holds {array.dtype} values, not numbers")
    return array


def _column(feature: Feature, examples: Mapping[str, ArrayLike]) -> np.ndarray:
    if feature.columns:
        try:
            values = prepared(feature.columns, cast(Mapping, examples))
        except RawValueError as failure:
            raise DeviceError(str(failure)) from None
        return values.astype(feature.dtype).reshape(len(values), *feature.shape)
    title = f"the feature {feature.name!r}"
    if feature.name not in examples:
        raise DeviceError(
            f"the examples lack {title}; they have {', '.join(map(repr, examples)) or 'nothing'}"
        )
    if feature.vocabulary:
        return _looked_up(title, feature, feature.vocabulary, examples[feature.name])
    array = _rows(title, _numbers(title, examples[feature.name]), feature.shape)
    fits = (
        (array >= np.float64(feature.minimum)) & (array <= np.float64(feature.maximum)) & np.isfinite(array)
    )
    if whole := feature.dtype == "int32":
        fits &= array == np.trunc(array) if array.dtype.kind == "f" else True
    if feature.ignored is not None:
        fits |= array == feature.ignored
    if not fits.all():
        place = tuple(np.argwhere(~fits)[0])
        raise DeviceError(
            f"example {place[0]} has {array[place]} in {title}, which takes {'whole ' * whole}numbers "
            f"from {feature.minimum:.10g} to {feature.maximum:.10g}"
        )
    return array.astype(feature.dtype, copy=False)


def _rows(title: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Axes of size 1 may come and go. Any other reshaping could scramble an image."""
    given, wanted = ([size for size in sizes if size != 1] for sizes in (array.shape[1:], shape))
    if not array.ndim or (len(array) and given != wanted):
        raise DeviceError(f"{title} has shape {array.shape}, but each example must have shape {shape}")
    return array.reshape(len(array), *shape)


def _looked_up(title: str, feature: Feature, vocabulary: Vocabulary, values: ArrayLike) -> np.ndarray:
    rows = _rows(title, np.asarray(values, object), vocabulary.shape)
    column = np.empty((len(rows), math.prod(feature.shape)), feature.dtype)
    for number, row in enumerate(rows.reshape(len(rows), math.prod(vocabulary.shape))):
        texts = [_as_text(value, vocabulary.takes) for value in row]
        if None in texts:
            wanted = "text in UTF-8" if vocabulary.takes == TEXT else "whole numbers that fit in int64"
            raise VocabularyError(
                f"example {number} has {row[texts.index(None)]!r:.100} in {title}, which takes {wanted}"
            )
        try:
            column[number] = vocabulary.apply(cast(list[str], texts), column.shape[1])
        except UnknownToken as unknown:
            raise VocabularyError(
                f"example {number} has {unknown.args[0]!r:.100} in {title}, whose vocabulary lacks it "
                "and has no bucket for unknown tokens"
            ) from None
    return column.reshape(len(rows), *feature.shape)


def _as_text(value: object, takes: str) -> str | None:
    """None if a vocabulary cannot take the value. A float32 input is rounded and then cut, as in Keras."""
    try:
        if takes == TEXT:
            data = value.encode() if isinstance(value, str) else value
            return data.decode() if isinstance(data, bytes) else None
        if not isinstance(value, int | float | np.integer | np.floating | np.bool_):
            return None
        whole = int(np.float32(value) if takes == FLOAT else value)
    except (ValueError, OverflowError):
        return None
    return str(whole) if (takes == FLOAT or whole == value) and -(2**63) <= whole < 2**63 else None


def checked_columns(manifest: HasFeatures, examples: Mapping[str, ArrayLike]) -> tuple[Arrays, int]:
    """By the names of `step`'s inputs, and the number of examples."""
    columns = {feature.input: _column(feature, examples) for feature in manifest.features}
    lengths = {feature.name: len(columns[feature.input]) for feature in manifest.features}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise DeviceError(f"every feature needs one row for each example, but {found}")
    return columns, max(lengths.values())


def usable_columns(manifest: Manifest, examples: Mapping[str, ArrayLike]) -> tuple[Arrays, int, list[str]]:
    """`checked_columns` of the examples that fit, and why each of the others does not."""
    try:
        return *checked_columns(manifest, examples), []
    except DeviceError:
        names = {column.name for each in manifest.features for column in each.columns or [each]}
        held = {name: cast(Sequence, examples.get(name, ())) for name in names}
        if len(lengths := {len(values) for values in held.values()}) != 1:
            raise
        rows, faults = [], []
        for number in range(lengths.pop()):
            try:
                rows.append(
                    checked_columns(
                        manifest, {name: each[number : number + 1] for name, each in held.items()}
                    )[0]
                )
            except DeviceError as failure:
                faults.append(str(failure).replace("example 0 ", f"example {number} "))
        if not rows:
            raise
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}, len(rows), faults


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    return np.concatenate([rows, np.zeros((size - len(rows), *rows.shape[1:]), rows.dtype)])
