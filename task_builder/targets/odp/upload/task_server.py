"""A client for ODP's task management server, which can create a task and get one by its id, and no more."""

import functools
import ssl
import urllib.parse

import requests
import urllib3
from google.protobuf.message import DecodeError

from task_builder.proto.tasks_pb2 import CreateTaskRequest, CreateTaskResponse, GetTaskByIdResponse, Task
from task_builder.support.diagnostics import InputError, TaskBuilderError, error, printable
from task_builder.support.storage import credentials, retrying
from task_builder.support.storage.retrying import PassingError

PROTOBUF = "application/x-protobuf"
_MAX_REPLY_BYTES = 1 << 20
_REDIRECTS = (301, 302, 307, 308)
# A search for a task counts ids up from 0, and gives up after this many in a row are unused.
_LONGEST_GAP = 16
_MOST_IDS = 10_000


class TaskServerError(TaskBuilderError):
    """The server failed, or refused."""


class NotCreatedError(TaskServerError):
    """The server certainly did not act on the request."""


class _NotNowError(NotCreatedError, PassingError):
    pass


class _NoAnswerError(TaskServerError, PassingError):
    pass


class TaskServer:
    """Contacts nothing until it is first asked something."""

    def __init__(self, url: str) -> None:
        parts = _split(url)
        port = "" if parts.port in (None, {"http": 80, "https": 443}[parts.scheme]) else f":{parts.port}"
        host = parts.hostname or ""
        self._origin = f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{port}"
        self.url = self._origin + parts.path.rstrip("/")
        self.is_local = credentials.is_loopback(host)
        self._is_encrypted = parts.scheme == "https"
        self._given_token = credentials.token_from(credentials.UPLOAD_TOKEN)
        if self._given_token and not (self._is_encrypted or self.is_local):
            message = f"{credentials.UPLOAD_TOKEN} is set, and will not be sent unencrypted to {self.url}"
            raise InputError.of(message, "use https://, or unset it if the server needs no token")

    def create(self, task: Task) -> Task:
        """After any TaskServerError but NotCreatedError, the task may exist all the same."""
        request = CreateTaskRequest(task=task).SerializeToString()
        doing = "creating a task"

        def attempt() -> Task:
            try:
                status, body = self._send(doing, f"{_in_path(task.population_name)}:create-task", request)
            except _NoAnswerError as failure:
                raise TaskServerError(*failure.diagnostics) from None  # This one must not be repeated.
            if status not in (200, 201):
                is_refusal = 400 <= status < 500 or status in _REDIRECTS
                kind = _NotNowError if status == 429 else NotCreatedError if is_refusal else TaskServerError
                raise self._failure(kind, doing, status, body)
            created = self._task_in(CreateTaskResponse, doing, body)
            if created.correlation_id not in ("", task.correlation_id):
                raise TaskServerError(error(f"{doing}: {self.url} answered with somebody else's task"))
            return created

        return retrying.with_retries(attempt)

    def get(self, population: str, task_id: int) -> Task | None:
        doing = f"getting task {task_id}"

        def attempt() -> Task | None:
            status, body = self._send(doing, f"{_in_path(population)}/tasks/{task_id}:get")
            if status == 404:
                return None
            if status != 200:
                kind = _NoAnswerError if status in retrying.PASSING_STATUSES else TaskServerError
                raise self._failure(kind, doing, status, body)
            return self._task_in(GetTaskByIdResponse, doing, body)

        return retrying.with_retries(attempt)

    def tasks_of(self, population: str) -> list[Task]:
        """The server has no call that lists them, but it numbers each population's tasks in turn."""
        tasks, gap = [], 0
        for task_id in range(_MOST_IDS):
            if task := self.get(population, task_id):
                tasks.append(task)
            gap = 0 if task else gap + 1
            if gap == _LONGEST_GAP:
                break
        return tasks

    @functools.cached_property
    def _token(self) -> str | None:
        if self._given_token or self.is_local or not self._is_encrypted:
            return self._given_token
        return credentials.default_identity_token(self._origin)

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _send(self, doing: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        # A new connection each time: a fault on a reused one would not show whether the request had arrived.
        with requests.Session() as session:
            session.trust_env = not self.is_local  # A proxy would carry the token off this machine.
            try:
                with session.request(
                    "GET" if body is None else "POST",
                    f"{self.url}/taskmanagement/v1/population/{path}",
                    data=body,
                    headers={"Content-Type": PROTOBUF, "Accept": PROTOBUF},
                    auth=self._authorize,
                    timeout=retrying.TIMEOUT,
                    allow_redirects=False,
                    stream=True,
                ) as reply:
                    return reply.status_code, reply.raw.read(_MAX_REPLY_BYTES, decode_content=True)
            except (OSError, urllib3.exceptions.HTTPError) as failure:
                reason = self._shown(retrying.root_cause(failure))
                if _was_never_sent(failure):
                    raise _NotNowError(error(f"{doing}: cannot reach {self.url}: {reason}")) from None
                raise _NoAnswerError(error(f"{doing}: no answer came from {self.url}: {reason}")) from None

    def _task_in(self, kind: type[CreateTaskResponse | GetTaskByIdResponse], doing: str, body: bytes) -> Task:
        try:
            task = kind.FromString(body).task
        except DecodeError:
            task = Task()
        if not task.ListFields():
            help = "check that this is the task management server's address"
            raise TaskServerError(error(f"{doing}: the answer from {self.url} is not a task", help))
        return task

    def _failure(self, kind: type[TaskServerError], doing: str, status: int, body: bytes) -> TaskServerError:
        help = ""
        if status in (401, 403):
            help = f"set {credentials.UPLOAD_TOKEN} to a token that the server accepts"
        elif status == 404 or status in _REDIRECTS:
            help = "give the task management server's own address; redirects are not followed"
        words = self._shown(body.decode(errors="replace"))
        return kind(error(f"{doing}: {self.url} answered with status {status} {words}".rstrip(), help))

    def _shown(self, text: str) -> str:
        """A server's words may quote the request's headers."""
        text = text.replace(self._token, "…") if self._token else text
        return printable(" ".join(text.split())[:300])


def _split(url: str) -> urllib.parse.SplitResult:
    """The refusal does not repeat the URL, which may hold a password."""
    try:
        parts = urllib.parse.urlsplit(url.strip())
        is_plain = not ("@" in parts.netloc or parts.query or parts.fragment or parts.port == 0)
        if parts.scheme in ("http", "https") and is_plain and url.strip().isprintable() and "\\" not in url:
            requests.Request("GET", url.strip()).prepare()
            return parts
    except ValueError:
        pass
    raise InputError.of(
        "--task_management_server is not an address of the form https://HOST[:PORT][/PATH]",
        f"start it with https:// or http://; a token goes in {credentials.UPLOAD_TOKEN}",
    )


def _in_path(population: str) -> str:
    if not population.strip("."):
        raise NotCreatedError(error(f"{population!r} cannot be a population's name"))
    return urllib.parse.quote(population, safe="")


def _was_never_sent(failure: BaseException | None) -> bool:
    # A refused connection is a kind of ConnectTimeoutError.
    before_sending = (urllib3.exceptions.ConnectTimeoutError, ssl.SSLCertVerificationError)
    while failure and not isinstance(failure, before_sending):
        failure = failure.__cause__ or failure.__context__
    return failure is not None
