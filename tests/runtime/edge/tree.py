"""An edge job in one process: the real root, leaves and gateways, with a thread in place of NVFlare's messages."""

import base64
import collections
import contextlib
import functools
import json
import math
import pathlib
import socket
import tempfile
import threading
import time
import urllib.error
import urllib.request

import jwt
import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from task_builder import DeviceLimits
from task_builder.runtime.edge import root
from task_builder.runtime.edge.gateway import GatewaySettings, open_gateway
from task_builder.runtime.edge.leaf_server import open_leaf
from task_builder.runtime.edge.nodes import Leaf, Relay
from task_builder.runtime.edge.root import Root, Timeouts
from task_builder.runtime.edge.tokens import Verifier
from task_builder.runtime.round.checkpoints import decode_checkpoint
from task_builder.runtime.server import layout
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.replies import trainable, weights_of
from task_builder.runtime.server.rules import Rules
from tests import builds

KEY = ec.generate_private_key(ec.SECP256R1())
ORIGIN = "https://app.example.com"
ANY_TASK = DeviceLimits(total_epsilon=math.inf, allow_no_guarantee=True)  # These tasks have their noise off.
PATIENT = Timeouts(600, 600, 0.2)
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def bundle(rounds=3, more="", **settings):
    """Three devices a round, with the noise off."""
    more = f"policies {{ model_release_policy {{ num_max_training_rounds: {rounds} }} }} {more}"
    folder = pathlib.Path(tempfile.mkdtemp(dir=_FOLDER.name), "bundle")
    return builds.build(folder, builds.make_spec(**settings, more=more), targets=["edge"])


@pytest.fixture
def clock(monkeypatch):
    """The root's, which moves only when a test moves it."""
    now = collections.UserList([0.0])
    monkeypatch.setattr(root, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    return now


def public_pem(key=KEY):
    return key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def token(device, key=KEY, **claims):
    claims = {"sub": device, "aud": "test", "exp": int(time.time()) + 3600, **claims}
    return jwt.encode({name: value for name, value in claims.items() if value is not None}, key, "ES256")


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return found


class Tree(contextlib.ExitStack):
    """Leaf 0 is the root's child, and leaf 1 is behind a relay. With `pumped`, messages travel by themselves.

    Otherwise they do so only while a request waits for the root. With `gateways`, it uses another tree's.
    """

    def __init__(
        self,
        bundle,
        folder,
        *,
        timeouts=PATIENT,
        pumped=True,
        ports=(0, 0),
        gateways=None,
        keyholder=None,
        **gateway,
    ):
        super().__init__()
        self.assets = bundle.path / "edge/app/task"
        rules = Rules.load(self.assets)
        self.home = folder / "server" / rules.name / rules.identity
        self.root, self.relay = Root(self.assets, timeouts, keyholder), Relay()
        self.gateways, self.urls = (gateways.gateways, gateways.urls) if gateways else ([], [])
        (folder / "key.pem").write_bytes(public_pem())
        gateway = {"verifier": Verifier(folder / "key.pem"), "origins": (ORIGIN,), **gateway}
        for port in () if gateways else ports:
            listening = socket.create_server(("127.0.0.1", port))
            self.urls.append(f"http://127.0.0.1:{listening.getsockname()[1]}")
            settings = GatewaySettings(pathlib.Path(tempfile.mkdtemp(dir=folder)), **gateway)
            self.gateways.append(self.enter_context(open_gateway(settings, listening)))
        self.leaves = [
            Leaf(f"leaf-{n}", self.assets, each.settings.folder) for n, each in enumerate(self.gateways)
        ]
        # Closing one ends its leaf.
        self.jobs = [self.enter_context(contextlib.ExitStack()) for _ in self.leaves]
        for job, leaf in zip(self.jobs, self.leaves, strict=True):
            job.enter_context(open_leaf(leaf))
        self.layouts = {phase: each.manifest.upload for phase, each in self.leaves[0].phases.items()}
        self.job_id, self.failure = self.leaves[0].announcer.announcement.job_id, None
        self._pumping, self._is_pumped = threading.Lock(), pumped
        self._closed = threading.Event()
        self._start(self._run, folder / "server")
        self._start(self._keep_pumping)
        self.callback(self._closed.set)
        self.callback(self.root.stop)
        if pumped:
            until(lambda: self.failure or self.is_served())

    def _start(self, target, *arguments):
        thread = threading.Thread(target=target, args=arguments, daemon=True)
        thread.start()
        self.callback(thread.join)

    def _run(self, server_dir):
        try:
            self.root.run(server_dir)
        except JobError as failure:
            self.failure = failure

    def _keep_pumping(self):
        while not self._closed.wait(0.01):
            if self._is_pumped or any(leaf._waiting or leaf._held for leaf in self.leaves):
                self.pump()

    def pump(self):
        """Up to the root and down again."""
        pairs = [(self.leaves[1], self.relay), (self.relay, self.root), (self.leaves[0], self.root)]
        with self._pumping:
            for child, parent in (*pairs, pairs[0]):
                child.hear(parent.exchange(child.take_report()))

    def is_served(self):
        """Whether both gateways have found the job."""
        return all(
            any(task.folder == leaf.announcer.folder and task.is_served for task in gateway.tasks)
            for leaf, gateway in zip(self.leaves, self.gateways, strict=True)
        )

    def at_round(self, number, phase="training"):
        """For a tree that is not pumped: waits until both leaves know of it."""
        until(
            lambda: (
                self.pump() or all((n.notice.phase, n.notice.round) == (phase, number) for n in self.leaves)
            )
        )
        until(lambda: self.pump() or self.is_served())

    def is_done(self):
        return self.leaves[0].notice.is_done

    def post(self, route, bearer, body, leaf=0, headers=()):
        """Returns the HTTP status and the answer."""
        data = body if isinstance(body, bytes) else json.dumps({"job_id": self.job_id, **body}).encode()
        headers = dict(headers) | ({"Authorization": f"Bearer {bearer}"} if bearer else {})
        code, _, text = fetch(urllib.request.Request(f"{self.urls[leaf]}/{route}", data, headers))
        return code, json.loads(text)

    def invite(self, *devices, leaf=0):
        """For a tree that is not pumped. Returns the ticket of each that the root invites."""
        for device in devices:
            self.leaves[leaf].offer(device, self.layouts)
        self.pump()
        return {device: work.ticket for device in devices if (work := self.leaves[leaf].work_for(device))}

    def accept(self, device, ticket, upload, leaf=0):
        """Whether the leaf has added it to its sum."""
        return self.leaves[leaf].accept(device, ticket, upload).result(60)

    def upload(self, update=0.0, phase="training", **parts):
        form = self.layouts[phase]
        values = form.unpack(np.zeros(form.size, "<f4"))
        for name, value in values.items():
            value[...] = update if "model_update" in name else parts.get(name.rpartition("/")[2], 0)
        return form.pack(values).tobytes()

    def result(self, ticket, upload):
        return {"task_id": ticket, "result": {"upload": base64.b64encode(upload).decode()}}

    def rounds_done(self):
        return layout.newest_checkpoint_round(self.home)

    def weights(self, number):
        if number:
            values = decode_checkpoint((self.home / f"round_{number:06d}.ckp").read_bytes())
        else:
            values = np.load(self.assets / "weights.npz")
        return np.concatenate([each.ravel() for each in trainable(weights_of(values)).values()])

    def total_applied(self, number):
        """The sum of the updates that a round of SGD applied."""
        return (
            (self.weights(number - 1).astype(float) - self.weights(number)) * builds.GOAL / builds.SERVER_RATE
        )

    def cohorts(self):
        return [json.loads(path.read_text()) for path in sorted(self.home.glob("*.cohort.json"))]

    def records(self):
        return [json.loads(line) for line in (self.home / "metrics.jsonl").read_text().splitlines()]


def fetch(request):
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.headers, response.read()
