"""Takes part in a task that an edge job serves: poll, train, report, and carry on after a lost connection."""

import base64
import contextlib
import hashlib
import http.client
import json
import logging
import random
import re
import ssl
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .client import Call, checked_columns, in_litert, play
from .manifest import DeviceError, Manifest

Token = str | Callable[[], str] | None
OnResult = Callable[[str, int, bool], None]
OnProblem = Callable[[str, str], None]

_BLOB = re.compile(r"blobs/([0-9a-f]{64})")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PHASES = ("training", "evaluation")
_SILENCE_SECONDS = 60
_LONGEST_BACKOFF, _LONGEST_WAIT = 60.0, 3600.0
_TRIES_WITH_A_NEW_TOKEN = 3

_log = logging.getLogger(__name__)


def join_task(
    url: str,
    population_name: str,
    examples: Mapping[str, ArrayLike],
    *,
    token: Token = None,
    device_id: str | None = None,
    phases: Collection[str] = _PHASES,
    stop: threading.Event | None = None,
    on_result: OnResult | None = None,
    on_problem: OnProblem | None = None,
) -> None:
    """Takes part as one device until the task is done, or `stop` is set. A lost connection is tried again for ever.

    Call it whatever the device holds. The guarantee needs who takes part not to depend on anyone's data, so a device
    whose examples are too few or do not fit goes on polling, and sends zeros when it is invited.

    Args:
        url: Of the task's leaves, or of the load balancer in front of them.
        population_name: The task's.
        examples: An array for each feature, the label included, with a row for each example.
        token: From the operator's sign-in service, or a function that gives a current one for each request.
        device_id: In place of a token, for a leaf on this machine that has no key.
        phases: Those to take part in.
        stop: Ends the call between two steps.
        on_result: Told each result's phase and round, and whether the leaf took it.
        on_problem: Told a phase and why the examples are of no use in it, on joining and at each invitation.
            The reason may quote them. By default it is logged as a warning.

    Raises:
        DeviceError: The program cannot be loaded, or the server refuses the token.
    """
    device = EdgeDevice(
        url,
        population_name,
        examples,
        token=token,
        device_id=device_id,
        phases=phases,
        on_result=on_result,
        on_problem=on_problem,
    )
    stop = stop or threading.Event()
    while not stop.is_set() and (seconds := device.poll()) is not None:
        stop.wait(seconds)


class Programs:
    """Files that were fetched, by their addresses, and each thread's interpreters. Devices may share one."""

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}
        self._manifests: dict[str, Manifest] = {}
        self._threads = threading.local()

    def file(self, address: str, fetch: Callable[[str], bytes]) -> bytes:
        if address not in self._files:
            self._files[address] = fetch(address)
        return self._files[address]

    def manifest(self, address: str, fetch: Callable[[str], bytes]) -> Manifest:
        if address not in self._manifests:
            self._manifests[address] = Manifest.from_json(fetch(address))
        return self._manifests[address]

    def interpreter(self, address: str, fetch: Callable[[str], bytes]) -> Call:
        calls = vars(self._threads)
        if address not in calls:
            calls[address] = in_litert(self.file(address, fetch))
        return calls[address]


class _Interrupted(Exception):
    """The server could not be reached, or asks for patience."""

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = seconds


class EdgeDevice:
    """`join_task`, a step at a time, so that a few threads can play many devices."""

    def __init__(
        self,
        url: str,
        population_name: str,
        examples: Mapping[str, ArrayLike],
        *,
        token: Token = None,
        device_id: str | None = None,
        phases: Collection[str] = _PHASES,
        programs: Programs | None = None,
        on_result: OnResult | None = None,
        on_problem: OnProblem | None = None,
    ) -> None:
        place = urllib.parse.urlsplit(url)
        if place.scheme != "https" and (place.scheme != "http" or place.hostname not in _LOOPBACK):
            raise DeviceError(f"the address {url!r} must start with https://, unless it is this machine's")
        if (token is None) == (device_id is None):
            raise DeviceError("give either a token, or a device_id for a leaf that has no key")
        phases = (phases,) if isinstance(phases, str) else phases
        if not phases or not set(phases) <= set(_PHASES):
            raise DeviceError(f"phases is {list(phases)}, but must hold 'training', 'evaluation' or both")
        self._url, self._population, self._examples = url.rstrip("/"), population_name, examples
        self._token, self._device_id, self._phases = token, device_id, phases
        self._programs, self._on_result = programs or Programs(), on_result or (lambda *_: None)
        self._on_problem = on_problem or (
            lambda phase, why: _log.warning(f"in {phase}, this device sends zeros: {why}")
        )
        self._job_id: str | None = None
        self._offered: dict[
            str, tuple[Manifest, str]
        ] = {}  # By phase: the manifest, and the program's address.
        self._unsent: dict[str, Any] | None = None  # A result that got no answer.
        self._failures = self._refused_tokens = 0

    def poll(self) -> float | None:
        """Asks for work, and does any that it gets. Returns the seconds to wait, or None once the task is done."""
        try:
            is_done = self._step()
        except _Interrupted as pause:
            if pause.seconds is not None:
                self._failures = 0
                return pause.seconds * random.uniform(1, 1.2)
            self._failures += 1
            return random.uniform(0.5, 1) * min(2.0 ** min(self._failures, 10), _LONGEST_BACKOFF)
        self._failures = 0
        return None if is_done else random.uniform(0.5, 1)

    def _step(self) -> bool:
        if self._job_id is None:
            job = self._post("job", {"job_name": self._population, "capabilities": {"methods": ["litert"]}})
            if job["status"] == "DONE":
                return True
            self._take_job(job)
        # Asked before sending again too: a leaf does not read a late result, so a slow one would never get through.
        task = self._post("task", {"job_id": self._job_id, "phases": list(self._offered)})
        if task["status"] == "DONE":
            return True
        if task["task_name"] not in self._offered:  # It was offered by an earlier run of the app.
            raise _Interrupted
        if self._unsent is None or self._unsent["task_id"] != task["task_id"]:
            self._unsent = self._work(task)
        answer = self._post("result", self._unsent)
        self._unsent = None
        self._on_result(task["task_name"], task["task_data"]["round"], answer["status"] == "OK")
        return answer["status"] == "DONE"

    def _take_job(self, job: Mapping[str, Any]) -> None:
        """The app hears of examples that do not fit now, and not only when the device is invited."""
        self._offered = {
            phase: (self._programs.manifest(files["manifest"], self._fetch), files["program"])
            for phase, files in job["job_data"].items()
            if phase in self._phases
        }
        self._job_id = job["job_id"]
        for phase, (manifest, _) in self._offered.items():
            with self._kept_from_the_server(phase):
                self._require_usable(manifest)

    def _require_usable(self, manifest: Manifest) -> None:
        if (count := checked_columns(manifest, self._examples)[1]) < (
            least := max(manifest.min_example_count, 1)
        ):
            raise DeviceError(f"it has {count:,} examples, and the task needs {least:,}")

    @contextlib.contextmanager
    def _kept_from_the_server(self, phase: str) -> Iterator[None]:
        """For any failure that the examples may have caused."""
        try:
            yield
        except Exception as failure:
            self._on_problem(phase, str(failure) or type(failure).__name__)

    def _work(self, task: Mapping[str, Any]) -> dict[str, Any]:
        manifest, program = self._offered[task["task_name"]]
        call = self._programs.interpreter(program, self._fetch)
        broadcast = np.frombuffer(self._fetch(task["task_data"]["broadcast"]), "<f4")
        upload = np.zeros(manifest.upload.size, np.float32)
        with self._kept_from_the_server(task["task_name"]):
            self._require_usable(manifest)
            upload = play(manifest, call, broadcast, self._examples, np.random.default_rng())
        codec = manifest.upload_encoding.value
        fields = {name: task[name] for name in ("task_id", "task_name", "cookie")}
        return {
            **fields,
            "job_id": self._job_id,
            "result": {"upload": base64.b64encode(codec.to_bytes(codec.encode(upload))).decode()},
        }

    def _fetch(self, address: str) -> bytes:
        if not (match := _BLOB.fullmatch(address)):
            raise DeviceError(f"the server names a file by {address[:100]!r}, which is not a hash")
        _, data = _request(urllib.request.Request(f"{self._url}/{address}"))
        if hashlib.sha256(data).hexdigest() != match[1]:  # Cut short, or gone with its round.
            raise _Interrupted
        return data

    def _post(self, route: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns an answer whose status is OK, NO_TASK or DONE."""
        request = urllib.request.Request(
            f"{self._url}/{route}", json.dumps(fields).encode(), {"Content-Type": "application/json"}
        )
        if self._token is None:
            request.add_header("X-Flare-Device-ID", str(self._device_id))
        else:
            try:
                token = self._token() if callable(self._token) else self._token
            except OSError as failure:  # The sign-in service is behind the same connection.
                raise _Interrupted from failure
            request.add_unredirected_header("Authorization", f"Bearer {token.strip()}")
        code, data = _request(request)
        try:
            answer = json.loads(data)
            status = answer["status"]
        except (ValueError, KeyError, TypeError):  # A load balancer's own page.
            if code == 413:
                raise DeviceError(
                    "something in front of the server refuses the upload as too large"
                ) from None
            raise _Interrupted from None
        self._refused_tokens = self._refused_tokens + 1 if code == 401 else 0
        if code == 408 or (callable(self._token) and 0 < self._refused_tokens < _TRIES_WITH_A_NEW_TOKEN):
            raise _Interrupted
        if status == "ERROR":
            raise DeviceError(f"the server refuses the request: {answer.get('message')!r}")
        if status == "NO_JOB":
            self._job_id = self._unsent = None
        if status not in ("OK", "DONE") and (status, route) != ("NO_TASK", "result"):
            raise _Interrupted(min(float(answer.get("retry_wait", _LONGEST_BACKOFF)), _LONGEST_WAIT))
        return answer


def _request(request: urllib.request.Request) -> tuple[int, bytes]:
    try:
        try:
            response = urllib.request.urlopen(request, timeout=_SILENCE_SECONDS)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read()
    except (OSError, http.client.HTTPException) as failure:
        if isinstance(cause := getattr(failure, "reason", None), ssl.SSLCertVerificationError):
            raise DeviceError(
                f"the server's certificate cannot be trusted: {cause.verify_message}"
            ) from failure
        raise _Interrupted from failure
