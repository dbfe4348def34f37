"""Takes part in a task that an edge job serves: poll, train, report, and carry on after a lost connection."""

import base64
import contextlib
import dataclasses
import logging
import os
import pathlib
import random
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..round.graphs import EVALUATION, TRAINING
from ..secure.keys import is_signed, signing_keys
from ..secure.masks import masked, seed_info
from .client import Call, checked_manifest, in_litert, play_columns, usable_columns
from .connection import Connection, Interrupted, Token
from .limits import Declined, DeviceLimits, Invitation, Record, Result, Spending, default_state_dir, task_key
from .manifest import DeviceError, Encoding, Manifest
from .terms import TaskTerms

Examples = Mapping[str, ArrayLike] | Callable[[], Mapping[str, ArrayLike]]
OnResult = Callable[[str, int, bool], None]
OnProblem = Callable[[str, str], None]

_PHASES = (TRAINING, EVALUATION)
_LONGEST_BACKOFF = 60.0
_MOST_RESENDS = 3

_log = logging.getLogger(__name__)


def join_task(
    url: str,
    population_name: str,
    examples: Examples,
    *,
    token: Token = None,
    device_id: str | None = None,
    phases: Collection[str] = _PHASES,
    stop: threading.Event | None = None,
    on_result: OnResult | None = None,
    on_problem: OnProblem | None = None,
    limits: DeviceLimits | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    keyholder_keys: str | None = None,
) -> None:
    """Takes part as one device until the task is done, or `stop` is set. A lost connection is tried again for ever.

    Call it whatever the device holds. The guarantee needs who takes part not to depend on anyone's data, so a device
    whose examples are too few goes on polling, and sends zeros when it is invited.

    Args:
        url: Of the task's leaves, or of the load balancer in front of them.
        population_name: The task's.
        examples: An array for each feature, the label included, with a row for each example; or a function that
            gives the current ones, for each round. A row that does not fit the task is left out.
        token: From the operator's sign-in service, or a function that gives a current one for each request.
        device_id: In place of a token, for a leaf on this machine that has no key.
        phases: Those to take part in.
        stop: Ends the call between two steps.
        on_result: Told each result's phase and round, and whether the leaf took it.
        on_problem: Told a phase and why examples are of no use in it, on joining and at each invitation; or why the
            device declines an invitation. The reason may quote examples. By default it is logged as a warning.
        limits: What all tasks together may cost this device.
        state_dir: Where it keeps its record of the rounds that it has joined. By default, a folder for the token's
            subject under the user's state folder.
        keyholder_keys: The text of one or more keyholder.pub, which must come with the app and not from the server.
            The device then joins only tasks that one of them has signed, and masks all that it sends.

    Raises:
        DeviceError: The task is beyond `limits`, the program cannot be loaded, or the server refuses the token.
    """
    stop = stop or threading.Event()
    device = EdgeDevice(
        url,
        population_name,
        examples,
        token=token,
        device_id=device_id,
        phases=phases,
        on_result=on_result,
        on_problem=on_problem,
        limits=limits,
        state_dir=state_dir,
        keyholder_keys=keyholder_keys,
        stop=stop,
    )
    while not stop.is_set() and (seconds := device.poll()) is not None:
        stop.wait(seconds)


def device_spending(
    *,
    state_dir: str | os.PathLike[str] | None = None,
    token: str | None = None,
    device_id: str | None = None,
    limits: DeviceLimits | None = None,
) -> Spending:
    """What a device has spent, for its user to see. Name it as in `join_task`."""
    if state_dir is None and token is None and device_id is None:
        raise DeviceError("give the device's state_dir, or else its token or device_id")
    return Record(state_folder(state_dir, token, device_id), limits or DeviceLimits()).spending()


def state_folder(
    given: str | os.PathLike[str] | None, token: str | None, device_id: str | None
) -> pathlib.Path:
    return default_state_dir(token, device_id) if given is None else pathlib.Path(given).expanduser()


class Programs:
    """Files that were fetched, by their addresses, and each thread's interpreters. Devices may share one."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[str, str], tuple[Manifest, bytes]] = {}
        self._threads = threading.local()

    def load(self, files: Mapping[str, str], fetch: Callable[[str], bytes]) -> tuple[Manifest, Call]:
        if (key := (files["manifest"], files["program"])) not in self._loaded:
            listing, program = map(fetch, key)
            self._loaded[key] = checked_manifest(listing, program), program
        manifest, program = self._loaded[key]
        calls = vars(self._threads)
        if key[1] not in calls:
            calls[key[1]] = in_litert(program)
        return manifest, calls[key[1]]


@dataclasses.dataclass(frozen=True)
class _Job:
    id: str
    files: Mapping[str, Mapping[str, str]]  # By phase: the addresses of its manifest and program.
    terms: TaskTerms | None


class EdgeDevice:
    """`join_task`, a step at a time, so that a few threads can play many devices."""

    def __init__(
        self,
        url: str,
        population_name: str,
        examples: Examples,
        *,
        token: Token = None,
        device_id: str | None = None,
        phases: Collection[str] = _PHASES,
        programs: Programs | None = None,
        on_result: OnResult | None = None,
        on_problem: OnProblem | None = None,
        limits: DeviceLimits | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        keyholder_keys: str | None = None,
        record: Record | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        self._connection = Connection(url, token, device_id, stop)
        phases = (phases,) if isinstance(phases, str) else phases
        if not phases or not set(phases) <= set(_PHASES):
            raise DeviceError(f"phases is {list(phases)}, but must hold 'training', 'evaluation' or both")
        self._population, self._examples, self._phases = population_name, examples, phases
        self._programs, self._on_result = programs or Programs(), on_result or (lambda *_: None)
        self._on_problem = on_problem or (lambda phase, why: _log.warning(f"in {phase}, {why}"))
        self._limits, self._state_dir, self._known_record = limits or DeviceLimits(), state_dir, record
        self._pinned = None if keyholder_keys is None else signing_keys(str(keyholder_keys).encode())
        if self._pinned == []:
            raise DeviceError("keyholder_keys has no public Ed25519 key; give the text of a keyholder.pub")
        if self._pinned and not (state_dir or record):
            raise DeviceError(
                "keyholder_keys needs a state_dir: the default follows the token, which the operator issues"
            )
        self._job: _Job | None = None
        # A result that was told to come back.
        self._unanswered: tuple[str, int, dict[str, Any]] | None = None
        self._checked: set[str] = set()
        self._open_phases: list[str] = []
        self._failures = self._resends = 0

    @property
    def _record(self) -> Record:
        """Its default place follows from the first token."""
        if not self._known_record:
            folder = state_folder(self._state_dir, self._connection.last_token, self._connection.device_id)
            self._known_record = Record(folder, self._limits)
        return self._known_record

    def poll(self) -> float | None:
        """Asks for work, and does any that it gets. Returns the seconds to wait, or None once the task is done."""
        try:
            is_done = self._step()
        except Interrupted as pause:
            _log.info(str(pause))
            if pause.status == "NO_JOB":
                self._job = None
            if pause.seconds is not None:
                self._failures = 0
                return pause.seconds * random.uniform(1, 1.2)
            self._failures += 1
            return random.uniform(0.5, 1) * min(2.0 ** min(self._failures, 10), _LONGEST_BACKOFF)
        if is_done:
            self._record.forget_results(self._population)
        self._failures = 0
        return None if is_done else random.uniform(0.5, 1)

    def _step(self) -> bool:
        post = self._connection.post
        if self._unanswered:
            return self._send(*self._unanswered)
        if not self._job:
            job = post("job", {"job_name": self._population, "capabilities": {"methods": ["litert"]}})
            if job["status"] == "DONE":
                return True
            self._job = self._taken(job)
        # Asked before sending again too: a leaf does not read a late result, so a slow one would never get through.
        task = post("task", {"job_id": self._job.id, "phases": self._open_phases})
        if task["status"] == "DONE":
            return True
        with _understood():
            phase, number, broadcast = (
                task["task_name"],
                task["task_data"]["round"],
                task["task_data"]["broadcast"],
            )
            fields = {"job_id": self._job.id} | {
                name: task[name] for name in ("task_id", "task_name", "cookie")
            }
            if type(number) is not int or not 0 <= number < 2**31 or not isinstance(broadcast, str):
                raise TypeError
            if phase not in self._job.files:
                raise Interrupted("an earlier run of the app offered this device")
        try:
            result = self._result(
                self._job, Invitation(self._population, self._job.terms, phase, number, broadcast)
            )
        except Declined as reason:
            _tell(self._on_problem, phase, f"this device declines round {number:,}: {reason}")
            raise Interrupted(str(reason)) from None
        return self._send(phase, number, fields | {"result": result})

    def _send(self, phase: str, number: int, fields: dict[str, Any]) -> bool:
        self._unanswered, self._resends = None, self._resends + 1 if self._unanswered else 0
        try:
            answer = self._connection.post("result", fields)
        except Interrupted as pause:
            # A poll in between might be shed until after the round's deadline.
            if pause.status == "RETRY" and self._resends < _MOST_RESENDS:
                self._unanswered = phase, number, fields
            raise
        _tell(self._on_result, phase, number, answer["status"] == "OK")
        return answer["status"] == "DONE"

    def _taken(self, job: Mapping[str, Any]) -> _Job:
        """The programs are loaded now, and not within a round's deadline. The app also hears of its examples."""
        fetch, terms = self._connection.fetch, None
        with _understood():
            files = {phase: dict(each) for phase, each in job["job_data"].items() if phase in self._phases}
            if address := next((each["terms"] for each in job["job_data"].values() if "terms" in each), None):
                terms = TaskTerms.from_json(fetch(address))
                if any(
                    each["manifest"] != f"blobs/{terms.phases[n].manifest_sha256}"
                    for n, each in files.items()
                ):
                    raise DeviceError("the server offers a program that the task's terms do not name")
            self._require_signature(terms, [each.get("signature") for each in job["job_data"].values()])
            self._record.admit(self._population, terms)
            self._record.forget_results(self._population, but=task_key(self._population, terms))
            manifests = {phase: self._programs.load(each, fetch)[0] for phase, each in files.items()}
            if any(
                (each.upload_encoding is Encoding.MASKED_INT32) != bool(self._pinned)
                for each in manifests.values()
            ):
                raise DeviceError("the task's terms and its program disagree about secure aggregation")
            taken = _Job(job["job_id"], files, terms)
        for phase in [each for each in manifests if each not in self._checked]:
            self._checked.add(phase)  # Once, or a server could time the examples as often as it liked.
            with self._kept_from_the_server(phase):
                self._columns(phase, manifests[phase])
        self._note_open_phases(taken)
        return taken

    def _require_signature(self, terms: TaskTerms | None, signatures: Sequence[object]) -> None:
        """Before anything of the task is loaded: a crafted program could read examples through its running time."""
        name, is_secure = repr(self._population), bool(terms and terms.secure_aggregation)
        if not self._pinned:
            if is_secure:
                raise DeviceError(
                    f"the task of {name} uses secure aggregation; give its keyholder's keyholder_keys"
                )
        elif not (terms and is_secure):
            raise DeviceError(
                f"the task of {name} has no secure aggregation, and this app sends nothing unmasked"
            )
        elif terms.population_name != self._population or not is_signed(
            terms.digest, signatures[0], self._pinned
        ):
            raise DeviceError(f"no keyholder that this app knows has signed the terms of {name}")

    def _note_open_phases(self, job: _Job) -> None:
        left = self._record.open_phases(job.terms) if job.terms else job.files
        self._open_phases = [phase for phase in job.files if phase in left]

    def _columns(self, phase: str, manifest: Manifest) -> tuple[dict[str, np.ndarray], int]:
        examples = self._examples() if callable(self._examples) else self._examples
        columns, count, faults = usable_columns(manifest, examples)
        if faults:
            _tell(
                self._on_problem,
                phase,
                f"this device leaves out {len(faults):,} of its examples: {faults[0]}",
            )
        if count < (least := max(manifest.min_example_count, 1)):
            raise DeviceError(f"it has {count:,} examples, and the task needs {least:,}")
        return columns, count

    @contextlib.contextmanager
    def _kept_from_the_server(self, phase: str) -> Iterator[None]:
        """For any failure that the examples may have caused."""
        try:
            yield
        except Exception as failure:
            _tell(
                self._on_problem, phase, f"this device sends zeros: {str(failure) or type(failure).__name__}"
            )

    def _result(self, job: _Job, invitation: Invitation) -> Result:
        """Asked again for a round that it has joined, it sends the same bytes, which tell nothing new."""
        if earlier := self._record.earlier_result(invitation):
            return earlier
        manifest, call = self._programs.load(job.files[invitation.phase], self._connection.fetch)
        data = self._connection.fetch(invitation.broadcast)
        if len(data) != 4 * manifest.broadcast.size:
            raise DeviceError("the server's broadcast does not fit its program")
        broadcast, upload = np.frombuffer(data, "<f4"), np.zeros(manifest.upload.size, np.float32)
        with self._kept_from_the_server(invitation.phase):
            chance = np.random.default_rng()
            columns, count = self._columns(invitation.phase, manifest)
            # Or only the oldest would be used.
            if count > (manifest.max_batches or count) * manifest.batch_size:
                order = chance.permutation(count)
                columns = {name: column[order] for name, column in columns.items()}
            made = play_columns(manifest, call, broadcast, columns, count, chance).reshape(upload.shape)
            upload = job.terms.phases[invitation.phase].bounded(made, broadcast) if job.terms else made
        result = self._record.commit(invitation, _encoded(upload, manifest, invitation))
        self._note_open_phases(job)
        return result


def _encoded(upload: np.ndarray, manifest: Manifest, invitation: Invitation) -> Result:
    if (terms := invitation.terms) and (secure := terms.secure_aggregation):
        info = seed_info(terms.digest, invitation.phase, invitation.round)
        vector, seed = masked(terms.phases[invitation.phase].in_steps(upload), secure.keyholder_key, info)
        parts = {"upload": vector, "seed": seed}
    else:
        codec = manifest.upload_encoding.value
        parts = {"upload": codec.to_bytes(codec.encode(upload))}
    return {name: base64.b64encode(data).decode() for name, data in parts.items()}


@contextlib.contextmanager
def _understood() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as cause:
        raise DeviceError("the server's answer is not in the protocol") from cause


def _tell(listener: Callable[..., None], *news: object) -> None:
    """Examples may decide whether a listener fails, so that must not end the device's part."""
    try:
        listener(*news)
    except Exception:
        _log.exception("a function that was given to join_task has failed")
