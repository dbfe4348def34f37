"""A task with secure aggregation, its keyholder, and devices that pin that keyholder."""

import base64
import contextlib
import functools
import json
import math
import pathlib
import shutil
import tempfile

import numpy as np

import task_builder
from task_builder.keyholder import ledger, server
from task_builder.runtime.device.joining import EdgeDevice
from task_builder.runtime.device.terms import TaskTerms
from task_builder.runtime.edge.unmasking import KeyholderClient
from task_builder.runtime.secure.masks import masked, seed_info
from task_builder.support.certificates import public_part, self_signed
from tests import builds
from tests.runtime.edge.tree import ANY_TASK, token

_FOLDER = tempfile.TemporaryDirectory()
HOME = pathlib.Path(_FOLDER.name)
ledger.create(HOME / "keys", math.inf, 1e-6)
PUBLIC = (HOME / "keys" / ledger.PUBLIC).read_text()
(HOME / "root.pem").write_bytes(ROOT := self_signed("root.invalid", 1))
(HOME / "keys" / ledger.OPERATOR).write_bytes(public_part(ROOT))
SECURE = f"secure_aggregation {{ keyholder_key: {json.dumps(str(HOME / 'keys' / ledger.PUBLIC))} }}"


def spec(mechanism="FIXED_GAUSSIAN", rounds=3, privacy="", more="", process="", secure=SECURE):
    """With the noise off, unless `privacy` says otherwise."""
    more = f"policies {{ model_release_policy {{ num_max_training_rounds: {rounds} }} }} {more}"
    return builds.make_spec(
        mechanism, process=process, privacy=f"metrics_share: 0.1 {secure} {privacy}", more=more
    )


@functools.cache
def bundle(*arguments, **settings):
    folder = pathlib.Path(tempfile.mkdtemp(dir=HOME), "bundle")
    return builds.build(folder, spec(*arguments, **settings), targets=["edge"])


def terms_file(built):
    return built.path / "edge/app/task/litert/terms.json"


def terms_of(built):
    return TaskTerms.from_json(terms_file(built).read_bytes())


class Keyholder(contextlib.ExitStack):
    """With the shared keys and a ledger of its own. It serves between `start` and `close`."""

    def __init__(self, folder, *approved):
        super().__init__()
        self.ledger, self.port = ledger.Keyholder(shutil.copytree(HOME / "keys", folder / "keyholder")), 0
        for built in approved:
            self.ledger.approve(terms_file(built).read_bytes())
        self.start()

    def start(self):
        again = ledger.Keyholder(self.ledger.folder)
        serving = server.serving(
            again, again.folder / ledger.OPERATOR, "127.0.0.1", self.port, lambda news: None
        )
        self.port = self.enter_context(serving)

    def client(self, identity=HOME / "root.pem"):
        return KeyholderClient(f"https://127.0.0.1:{self.port}", HOME / "keys" / ledger.PUBLIC, identity)

    def unmask(self, terms, number, seeds, phase="training"):
        """As a root asks."""
        fields = {"digest": terms.digest, "phase": phase, "round": number}
        seeds = [base64.b64encode(each).decode() for each in seeds]
        size = 4 * terms.phases.get(phase, terms.phases["training"]).size
        return np.frombuffer(self.client().ask("unmask", fields | {"seeds": seeds}, size), "<u4")


def sealed(terms, upload, number=1, phase="training"):
    """An honest device's masked vector, and its sealed seed."""
    steps = terms.phases[phase].in_steps(np.asarray(upload, np.float32))
    vector, seed = masked(
        steps, terms.secure_aggregation.keyholder_key, seed_info(terms.digest, phase, number)
    )
    return np.frombuffer(vector, "<u4"), seed


def device(tree, name, examples, folder, **options):
    options = {"limits": ANY_TASK, "keyholder_keys": PUBLIC, "state_dir": folder / f"device-{name}"} | options
    return EdgeDevice(tree.urls[hash(name) % 2], "test", examples, token=token(name), **options)


def check(config, **options):
    return task_builder.check(config, task_builder.Options(**options))
