"""Predicts with the newest model that a task has released, and keeps it for when there is no network."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import os
import pathlib
import random
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ..files import locked, remove, staged
from ..stored import NewerFormatError, from_plain, to_plain, versioned
from . import prediction as names
from .client import Call, in_litert
from .connection import Connection, Interrupted, Token
from .limits import state_home
from .manifest import DeviceError
from .prediction import ModelOutput, PredictionManifest, output_values

_CACHE_VERSION, _RELEASE = 1, "release.json"
_FIRST_WAIT_SECONDS = 10.0  # For `predict`, while there is no model at all.
_OFFERS_OF_AN_OLDER_ROUND = 3

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """Each array has a row for each example. With several outputs, these fields are the first one's.

    Attributes:
        values: The model's own output.
        probabilities: Of each class, along the last axis. None if the output has no classes, as are the next two.
        class_indices: The most likely class.
        class_names: Its name. None too if the spec names no classes.
        round: The rounds of training that the model has had.
        outputs: If the model has several, a Prediction for each, by name.
    """

    values: np.ndarray
    probabilities: np.ndarray | None
    class_indices: np.ndarray | None
    class_names: np.ndarray | None
    round: int
    outputs: Mapping[str, "Prediction"] = dataclasses.field(default_factory=dict)


class Predictor:
    """Predicts on the device, with the newest model of a served task. Threads may share one.

        with Predictor("https://tasks.example.com", "digits", token=current_token) as predictor:
            print(predictor.predict({"x": images}).class_names)

    A thread of its own asks for a newer model, at times that do not depend on calls of `predict`.

    Args:
        url: Of the task's leaves, or of the load balancer in front of them.
        population_name: The task's.
        token: From the operator's sign-in service, or a function that gives a current one for each request.
        device_id: In place of a token, for a leaf on this machine that has no key.
        state_dir: It keeps the model in a folder under this one. By default, under the user's state folder.
        refresh_seconds: About how often it asks.
    """

    def __init__(
        self,
        url: str,
        population_name: str,
        *,
        token: Token = None,
        device_id: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        refresh_seconds: float = 600,
    ) -> None:
        if not 0 < refresh_seconds < math.inf:
            raise DeviceError(f"refresh_seconds is {refresh_seconds}, but must be a positive number")
        stop = threading.Event()
        connection = Connection(url, token, device_id, stop)
        self._follower = _Follower(
            connection, population_name, _cache_folder(state_dir, url, population_name)
        )
        # The thread does not refer to this object, so that dropping the object ends it.
        self._end = weakref.finalize(self, stop.set)
        threading.Thread(target=self._follower.follow, args=(refresh_seconds, stop), daemon=True).start()

    @property
    def round(self) -> int | None:
        """Of the model that `predict` would use now, or None if there is none yet."""
        model = self._follower.model
        return model.release.round if model else None

    def predict(self, examples: Mapping[str, ArrayLike]) -> Prediction:
        """Sends nothing. Only with no model at all does it wait for the first request, for ten seconds at most.

        Args:
            examples: As for training, with a row for each example. Labels are not needed.

        Raises:
            DeviceError: There is no model yet, or an example does not fit it.
        """
        if not self._follower.model:
            self._follower.has_asked.wait(_FIRST_WAIT_SECONDS)
        if not (model := self._follower.model):
            raise DeviceError(f"this device has no model yet: {self._follower.problem}")
        with self._follower.running:
            arrays = output_values(model.manifest, model.call, model.weights, examples)
        found = {
            output.name: _read(output, values, model.release.round)
            for output, values in zip(model.manifest.outputs, arrays, strict=True)
        }
        first = next(iter(found.values()))
        return dataclasses.replace(first, outputs=found) if len(found) > 1 else first

    def refresh(self) -> int:
        """Asks the server now, and returns the model's round. Raises DeviceError if that fails.

        The server sees when this is called, so let nothing private decide that.
        """
        try:
            return self._follower.refresh().release.round
        except Interrupted as pause:
            raise DeviceError(_reason(pause)) from None

    def close(self) -> None:
        """It stops asking for newer models. `predict` goes on with the one that it has."""
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read(output: ModelOutput, values: np.ndarray, round_: int) -> Prediction:
    scores = values.astype(float).reshape(len(values), *(output.shape or (1,)))
    if output.gives == names.LOGIT:
        scores = np.concatenate([np.zeros_like(scores), scores], axis=-1)
    elif output.gives == names.PROBABILITY:
        scores = np.concatenate([1 - scores, scores], axis=-1)
    elif output.gives not in (names.LOGITS, names.PROBABILITIES):
        return Prediction(values, None, None, None, round_)
    if output.gives in (names.LOGIT, names.LOGITS):
        scores = np.exp(scores - scores.max(axis=-1, keepdims=True))
        scores /= scores.sum(axis=-1, keepdims=True)
    indices = scores.argmax(axis=-1)
    is_named = len(output.class_names) == scores.shape[-1]
    class_names = np.array(output.class_names, object)[indices] if is_named else None
    return Prediction(values, scores.astype(np.float32), indices, class_names, round_)


@dataclasses.dataclass(frozen=True)
class _Release:
    """What the gateway says of a model."""

    job_id: str
    round: int
    manifest: str  # The addresses of its files.
    program: str
    weights: str


@dataclasses.dataclass(frozen=True, eq=False)
class _Model:
    release: _Release
    manifest: PredictionManifest
    call: Call
    files: Mapping[str, bytes]  # By address.

    @property
    def weights(self) -> np.ndarray:
        return np.frombuffer(self.files[self.release.weights], "<f4")


class _Follower:
    """Holds the newest model. One that fails to load never replaces one that works."""

    def __init__(self, connection: Connection, population: str, folder: pathlib.Path) -> None:
        self._connection, self._population, self._folder = connection, population, folder
        self._refreshing, self.running, self.has_asked = threading.Lock(), threading.Lock(), threading.Event()
        self._older_offers = 0
        self.problem = "the server has not answered"
        self.model: _Model | None = None
        # A cache that is missing or damaged is filled again.
        with (
            contextlib.suppress(OSError, ValueError, KeyError, TypeError, NewerFormatError, DeviceError),
            locked(folder, wait=True),
        ):
            release = from_plain(_Release, versioned((folder / _RELEASE).read_bytes(), _CACHE_VERSION))
            self.model = self._loaded(release, self._cached)

    def follow(self, seconds: float, stop: threading.Event) -> None:
        failures = 0
        while not stop.is_set():
            wait = seconds
            try:
                self.refresh()
                failures = 0
            except Interrupted as pause:
                self.problem, failures = _reason(pause), failures + 1
                _log.info(self.problem)
                wait = pause.seconds or min(2.0 ** min(failures, 20), seconds)
                wait = max(wait, seconds) if self.model else wait
            except Exception as failure:  # The app's token function may raise anything.
                self.problem = str(failure) or type(failure).__name__
                _log.warning(f"this device cannot get a newer model: {self.problem}")
            self.has_asked.set()
            stop.wait(min(wait * random.uniform(1, 1.2), threading.TIMEOUT_MAX))

    def refresh(self) -> _Model:
        with self._refreshing:
            answer = self._connection.post("model", {"job_name": self._population})
            fields = {each.name: each.type for each in dataclasses.fields(_Release)}
            if any(type(answer.get(name)) is not kind for name, kind in fields.items()):
                raise DeviceError("the server's answer is not in the protocol")
            release, held = _Release(**{name: answer[name] for name in fields}), self.model
            # A leaf may lag behind the last one. But if every answer is older, the task has started again.
            is_older = held and held.release.job_id == release.job_id and release.round < held.release.round
            self._older_offers = self._older_offers + 1 if is_older else 0
            if held and (release == held.release or 0 < self._older_offers < _OFFERS_OF_AN_OLDER_ROUND):
                return held
            self.model = model = self._loaded(release, self._connection.fetch)
            try:
                self._keep(model)
            except OSError as failure:
                _log.warning(f"this device cannot keep its model for later: {failure}")
            return model

    def _loaded(self, release: _Release, read: Callable[[str], bytes]) -> _Model:
        """The weights come first, as their address lasts for only two rounds."""
        weights, held = read(release.weights), self.model
        if held and (held.release.manifest, held.release.program) == (release.manifest, release.program):
            listing, program = held.files[release.manifest], held.files[release.program]
            manifest, call = held.manifest, held.call
        else:
            listing, program = read(release.manifest), read(release.program)
            manifest = PredictionManifest.from_json(listing)
            if hashlib.sha256(program).hexdigest() != manifest.program_sha256:
                raise DeviceError("the model's program is not the one that its manifest describes")
            if manifest.population_name != self._population:
                raise DeviceError(f"the server offers the model of {manifest.population_name!r:.100}")
            call = in_litert(program, [names.PREDICT])
        if len(weights) != 4 * manifest.weights_size:
            raise DeviceError("the model's weights do not fit its program")
        files = {release.manifest: listing, release.program: program, release.weights: weights}
        return _Model(release, manifest, call, files)

    def _path(self, address: str) -> pathlib.Path:
        return self._folder / address.rpartition("/")[2]

    def _cached(self, address: str) -> bytes:
        data = self._path(address).read_bytes()
        if hashlib.sha256(data).hexdigest() != self._path(address).name:
            raise DeviceError("a file of the model is damaged")
        return data

    def _keep(self, model: _Model) -> None:
        """The files go first, so that a device that is killed in between still has its last model."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        listing = json.dumps({"format_version": _CACHE_VERSION, **to_plain(model.release)}).encode()
        with locked(self._folder, wait=True):
            files = {self._path(name): data for name, data in (*model.files.items(), (_RELEASE, listing))}
            for path, data in files.items():
                if not (path.is_file() and path.read_bytes() == data):
                    with staged(path) as new:
                        new.write_bytes(data)
            remove(*set(self._folder.iterdir()).difference(files))


def _reason(pause: Interrupted) -> str:
    return "the server has no model of this task" if pause.status == "NO_JOB" else str(pause)


def _cache_folder(state_dir: str | os.PathLike[str] | None, url: str, population: str) -> pathlib.Path:
    """It does not go by the token, which may be out of reach offline."""
    if state_dir is None:
        state_dir = state_home()
    name = hashlib.sha256(json.dumps([url.rstrip("/"), population]).encode()).hexdigest()[:32]
    return pathlib.Path(state_dir).expanduser() / "models" / name
