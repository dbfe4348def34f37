"""A keyholder's folder: its keys, the terms that it has approved, and the last round that it answered of each."""

import contextlib
import dataclasses
import hashlib
import io
import json
import math
import pathlib
import re
import zipfile
from collections.abc import Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from task_builder.keyholder.accounting import Unsound, epsilon_of, mu_of
from task_builder.runtime.device.manifest import DeviceError
from task_builder.runtime.device.terms import AGREEMENT_SLACK, TERMS, TaskTerms
from task_builder.runtime.files import locked, remove, staged, write_private
from task_builder.runtime.round.graphs import TRAINING
from task_builder.runtime.secure.keys import public_pem, signed_message
from task_builder.runtime.secure.masks import opened, seed_info, sum_of_streams
from task_builder.runtime.secure.noise import round_noise
from task_builder.runtime.stored import NewerFormatError, versioned
from task_builder.support.certificates import public_part, self_signed
from task_builder.support.diagnostics import InputError

FORMAT_VERSION = 1
SETTINGS, PUBLIC, TLS, OPERATOR = "keyholder.json", "keyholder.pub", "tls.pem", "operator.crt"
TERMS_IN_A_JOB = f"app/task/litert/{TERMS}"
_SEALING, _SIGNING, _TASKS = "sealing.pem", "signing.pem", "tasks"
_DIGEST = re.compile(r"[0-9a-f]{64}")
_CERTIFICATE_DAYS = 3650


class NotApproved(Exception):
    pass


class Refusal(Exception):
    """Asking again is of no use. The message is for the root."""


@dataclasses.dataclass(frozen=True)
class Review:
    terms: TaskTerms
    epsilon: float  # As the keyholder works it out, at the terms' δ.
    is_approved: bool
    # At the keyholder's δ, with each task counted in full.
    spent: float
    with_task: float
    total_epsilon: float
    delta: float


@dataclasses.dataclass(frozen=True)
class _Answered:
    round: int = -1
    count: int = 0
    request: str = ""  # A hash of the sealed seeds.
    answer: np.ndarray | None = None
    memory: np.ndarray | None = None  # The noise of earlier rounds.


def create(folder: pathlib.Path, total_epsilon: float, delta: float) -> None:
    """It never replaces a key: the tasks that were sealed to one could not go on."""
    if not (total_epsilon > 0 and 0 < delta < 1):
        raise InputError.of("--total_epsilon must be above 0, and --delta between 0 and 1")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError.of(
            "this is not an empty folder, and no key is ever replaced", "choose another", at=folder
        )
    sealing, signing = X25519PrivateKey.generate(), Ed25519PrivateKey.generate()
    tls = self_signed("keyholder.invalid", _CERTIFICATE_DAYS)
    forms = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    settings = {"format_version": FORMAT_VERSION, "total_epsilon": total_epsilon, "delta": delta}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with staged(folder) as new:
        new.mkdir(mode=0o700)
        (new / _TASKS).mkdir(mode=0o700)
        write_private(new / _SEALING, sealing.private_bytes(*forms))
        write_private(new / _SIGNING, signing.private_bytes(*forms))
        write_private(new / TLS, tls)
        write_private(new / SETTINGS, json.dumps(settings, indent=2).encode() + b"\n")
        (new / PUBLIC).write_bytes(
            public_pem(sealing.public_key()) + public_pem(signing.public_key()) + public_part(tls)
        )


class Keyholder:
    """Processes and threads may share its folder."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder = folder
        if not (folder / SETTINGS).is_file():
            raise InputError.of(
                "this is not a keyholder's folder", "make one with `keyholder init`", at=folder
            )
        with _reading(folder / SETTINGS):
            settings = versioned((folder / SETTINGS).read_bytes(), FORMAT_VERSION)
            self.total_epsilon, self.delta = float(settings["total_epsilon"]), float(settings["delta"])
            if not (self.total_epsilon > 0 and 0 < self.delta < 1):
                raise ValueError
        with _reading(folder):
            sealing, signing = (
                serialization.load_pem_private_key((folder / name).read_bytes(), None)
                for name in (_SEALING, _SIGNING)
            )
            if not (isinstance(sealing, X25519PrivateKey) and isinstance(signing, Ed25519PrivateKey)):
                raise ValueError
        self._sealing, self._signing = sealing, signing

    def approved(self) -> list[TaskTerms]:
        return [
            self._terms(path.parent.name)
            for path in sorted((self.folder / _TASKS).glob(f"[0-9a-f]*/{TERMS}"))
        ]

    def _terms(self, digest: str) -> TaskTerms:
        if not (_DIGEST.fullmatch(digest) and (path := self.folder / _TASKS / digest / TERMS).exists()):
            raise NotApproved
        with _reading(path):
            if (terms := TaskTerms.from_json(path.read_bytes())).digest != digest:
                raise ValueError
        return terms

    def spent(self, *more: TaskTerms) -> float:
        """Over all its tasks, whatever their populations are called: the operator chooses those names."""
        tasks = {terms.digest: terms for terms in (*self.approved(), *more)}
        return epsilon_of(math.hypot(*(terms.mu or math.inf for terms in tasks.values())), self.delta)

    def review(self, data: bytes) -> Review:
        """Raises InputError for terms that it cannot vouch for."""
        try:
            mu = mu_of(terms := TaskTerms.from_json(data))
            # Another client might read a repeated or unknown field otherwise.
            if terms.to_json().encode() != data:
                raise Unsound("they are not exactly as this release of task_builder writes terms")
        except (DeviceError, Unsound) as fault:
            raise InputError.of(f"the keyholder cannot vouch for these terms: {fault}") from None
        assert terms.secure_aggregation
        if terms.secure_aggregation.keyholder_key != self._sealing.public_key().public_bytes_raw().hex():
            raise InputError.of(
                "these terms name another keyholder's key", f"have the task built with {PUBLIC}"
            )
        is_approved, epsilon = (self.folder / _TASKS / terms.digest).exists(), epsilon_of(mu, terms.delta)
        return Review(
            terms, epsilon, is_approved, self.spent(), self.spent(terms), self.total_epsilon, self.delta
        )

    def require_room(self, review: Review) -> None:
        if not review.is_approved and review.with_task > self.total_epsilon * AGREEMENT_SLACK:
            message = (
                f"this task would bring the keyholder's tasks to ε = {review.with_task:.6g} at δ = {self.delta:g}, "
                f"over its total of {self.total_epsilon:g}"
            )
            raise InputError.of(
                message, f"ask for a smaller task, or raise total_epsilon in {self.folder / SETTINGS}"
            )

    def approve(self, data: bytes) -> None:
        with locked(self.folder / _TASKS, wait=True):
            self.require_room(review := self.review(data))
            if not review.is_approved:
                with staged(self.folder / _TASKS / review.terms.digest) as new:
                    new.mkdir(mode=0o700)
                    write_private(new / TERMS, data)

    def signature(self, digest: str) -> bytes:
        return self._signing.sign(signed_message(self._terms(digest).digest))

    def rounds_answered(self, terms: TaskTerms) -> dict[str, int]:
        return {phase: self._answered(terms, phase).count for phase in terms.phases}

    def answer(self, digest: str, phase: str, number: int, sealed: Sequence[bytes]) -> bytes:
        """The sum of the seeds' streams, less the keyholder's noise. It is on disk before it is returned."""
        terms = self._terms(digest)
        assert terms.secure_aggregation
        if not (own := terms.phases.get(phase)):
            raise Refusal("the task has no such phase")
        request = hashlib.sha256(json.dumps(sorted({each.hex() for each in sealed})).encode()).hexdigest()
        with locked(self.folder / _TASKS / digest, wait=True):
            last = self._answered(terms, phase)
            if (number, request) == (last.round, last.request) and last.answer is not None:
                return last.answer.tobytes()
            # Two answers for one round would give away the difference of their seeds.
            if number <= last.round:
                raise Refusal(
                    f"it has answered {phase} up to round {last.round}, and answers each round once; "
                    "to begin again, build the task under another population_name"
                )
            if last.count >= own.rounds or not min(terms.rounds, 1) <= number <= terms.rounds:
                raise Refusal(f"{phase} round {number} is past the task's last")
            if phase == TRAINING and number != last.count + 1:
                raise Refusal(f"it answers rounds in order, and the next is {last.count + 1}")
            noise, memory = round_noise(terms.secure_aggregation, own, last.memory, last.count)
            answer = (
                sum_of_streams(opened(sealed, self._sealing, seed_info(digest, phase, number)), own.size)
                - noise
            )
            is_last = last.count + 1 == own.rounds
            self._store(
                terms,
                phase,
                _Answered(number, last.count + 1, request, answer, memory[:0] if is_last else memory),
            )
        return answer.tobytes()

    def _answered(self, terms: TaskTerms, phase: str) -> _Answered:
        if not (path := self.folder / _TASKS / terms.digest / f"{phase}.npz").exists():
            return _Answered()
        with _reading(path), np.load(path) as file:
            return _Answered(
                int(file["round"]), int(file["count"]), str(file["request"]), file["answer"], file["memory"]
            )

    def _store(self, terms: TaskTerms, phase: str, answered: _Answered) -> None:
        """Only the newest memory is kept: two would give a round's noise away."""
        folder = self.folder / _TASKS / terms.digest
        remove(*folder.glob(".*.building-*"))  # What a killed writer had not yet put in place.
        np.savez(file := io.BytesIO(), **vars(answered))
        write_private(folder / f"{phase}.npz", file.getvalue())


@contextlib.contextmanager
def _reading(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except NewerFormatError as failure:
        raise InputError.of(f"this file {failure}", "use the release that wrote it", at=path) from None
    except OSError as failure:
        raise InputError.of(f"cannot read {failure.filename or path}: {failure.strerror}") from None
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, DeviceError):
        help = "restore it, but never to an earlier state: a round could then be answered twice"
        raise InputError.of("this is damaged", help, at=path) from None
