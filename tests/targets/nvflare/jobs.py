"""Runs a job in one process: the real server logic, executor, filters and serialization, with no sockets."""

import contextlib
import dataclasses
import json
import os
import shutil
import sqlite3
import sys
import textwrap
import types
from unittest import mock

import numpy as np
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.signal import Signal
from nvflare.fuel.utils import fobs
from nvflare.private.fed.utils.fed_utils import nvflare_fobs_initialize

from task_builder.runtime.round.checkpoints import decode_checkpoint
from task_builder.runtime.server.replies import Readiness, trainable, weights_of
from task_builder.runtime.server.rules import Rules
from task_builder.runtime.server.sites import run_task
from task_builder.targets.nvflare.job import decorators, messages, settings
from task_builder.targets.nvflare.job.executor import SiteExecutor
from task_builder.targets.nvflare.job.filters import ConvertKeptWeights, KeepBaseWeights
from tests import builds

SITES = ("site-1", "site-2", "site-3")

# Softmax regression as the test model trains it, for scripts to build on.
NUMPY_TRAINING = f"""
import numpy as np
from federated_job import evaluate, train
from nvflare.client import FLModel

def descend(model, w, b):
    rows = np.loadtxt(model.meta["data"], delimiter=",", skiprows=1)
    for start in range(0, len(rows), {builds.BATCH}):
        batch = rows[start : start + {builds.BATCH}]
        x, y = batch[:, :-1], batch[:, -1].astype(int)
        p = np.exp(x @ w + b)
        error = (p / p.sum(1, keepdims=True) - np.eye({builds.CLASSES})[y]) / len(y)
        w -= {builds.CLIENT_RATE} * x.T @ error
        b -= {builds.CLIENT_RATE} * error.sum(0)

def trained(model):
    weights = {{name: value.copy() for name, value in model.params.items()}}
    descend(model, *weights.values())
    return weights
"""
RETURNS = {
    "weights": "return FLModel(params=trained(model))",
    "difference": "return FLModel('DIFF', {n: w - model.params[n] for n, w in trained(model).items()})",
    "in_place": "descend(model, *model.params.values()); return model",
}


def training_script(body, more=""):
    return f"{NUMPY_TRAINING}\n@train\ndef fit(model):\n    {body}\n{textwrap.dedent(more)}"


def write_data(folder):
    """A CSV file for each site, and all.csv with a client column. Returns the sites' path pattern."""
    folder.mkdir(exist_ok=True)
    header = ",".join([*(f"x{index}" for index in range(builds.FEATURES)), "y"])
    pooled = [f"client,{header}"]
    for site, (x, y) in zip(SITES, builds.make_clients(), strict=True):
        rows = [",".join([*map(repr, row.tolist()), str(label[0])]) for row, label in zip(x, y, strict=True)]
        (folder / f"{site}.csv").write_text("\n".join([header, *rows]))
        pooled += [f"{site},{row}" for row in rows]
    (folder / "all.csv").write_text("\n".join(pooled))
    return str(folder / "{site}.csv")


def read_weights(checkpoint):
    return weights_of(decode_checkpoint(checkpoint.read_bytes()))


def ledger_counts(folder, table="training"):
    with contextlib.closing(sqlite3.connect(folder / "ledger.sqlite")) as database:
        return dict(database.execute(f"SELECT name, joined FROM {table}"))


def flat(weights):
    return np.concatenate([np.ravel(weight) for weight in trainable(weights).values()])


def difference(w=0.0, b=0.0, **meta):
    """A reply for the test model."""
    data = {
        "trainable/0": np.full((builds.FEATURES, builds.CLASSES), w, np.float32),
        "trainable/1": np.full(builds.CLASSES, b, np.float32),
    }
    return DXO(DataKind.WEIGHT_DIFF, data, meta)


def new_context(site="site-1", workspace=None):
    engine = types.SimpleNamespace(get_workspace=lambda: workspace)
    return FLContextManager(engine=engine, identity_name=site, job_id="job").new_context()


class _Stopped(Exception):
    pass


class Job:
    """A site is None for a compiled one, a script's text, or a function from a task to a DXO or Shareable."""

    timeout, _until = 60, None
    simulated = True  # Whether sites see what NVFlare's simulator tells them, and so need no settings.

    def __init__(self, bundle, folder, sites=None, *, evaluates=False, **training_rules):
        nvflare_fobs_initialize()
        SiteExecutor()  # Registers NumPy with the serializer.
        self.folder, self.assets = folder, folder / "app" / "task"
        shutil.copytree(bundle.path / "nvflare/app/task", self.assets)
        rules = Rules.load(self.assets)
        self.rules = dataclasses.replace(
            rules,
            training=rules.training and dataclasses.replace(rules.training, **training_rules),
            evaluation=rules.evaluation if evaluates else None,
        )
        self.rules.save(self.assets)
        self.home = folder / "server" / rules.name / rules.identity
        self.data = write_data(folder / "data")
        self.members = dict.fromkeys(SITES) if sites is None else sites
        self.asked, self.replies, self._executors = [], [], {}
        with np.load(self.assets / "weights.npz") as weights:
            self.initial = weights_of(weights)

    def run(self, until=None):
        """With `until`, the server stops as it is about to ask for the round after that one."""
        self._until = until
        with contextlib.suppress(_Stopped):
            run_task(self.assets, self.folder / "server", self)
        return self

    def weights(self, rounds_done=None):
        if rounds_done == 0:
            return self.initial
        return read_weights(self.home / f"round_{rounds_done or self.rules.training.rounds:06d}.ckp")

    def checkpoints(self):
        return sorted(path.name for path in self.home.glob("*.ckp"))

    def listed(self):
        """How many rounds the ledger counts for each participant that it names."""
        return ledger_counts(self.home)

    def records(self):
        return [json.loads(line) for line in (self.home / "metrics.jsonl").read_text().splitlines()]

    def sites(self):
        return sorted(self.members)

    def poll(self, sites):
        def readiness(site):
            if callable(self.members[site]):
                return Readiness(self.rules.phases)
            answer = self.answer(site, settings.POLL, _over_the_wire(messages.poll_message(self.timeout)))
            return messages.read_readiness(_over_the_wire(answer))

        return {site: readiness(site) for site in sites}

    def ask(self, request, sites):
        if request.phase == "training" and request.index == self._until:
            raise _Stopped
        self.asked.append(list(sites))
        task_name = settings.TRAIN if request.phase == "training" else settings.VALIDATE
        message = messages.task_message(request, self.timeout)
        answers = {site: self.answer(site, task_name, _over_the_wire(message)) for site in sites}
        self.replies += answers.values()
        return {
            site: messages.read_reply(request, _over_the_wire(answer))
            for site, answer in answers.items()
            if answer is not None
        }

    def answer(self, site, task_name, message):
        member = self.members[site]
        if callable(member):
            reply = member(message)
            return reply.to_shareable() if isinstance(reply, DXO) else reply
        environment = {settings.SITE_DATA: self.data}
        if member:
            script = self.folder / f"{site}.py"
            script.write_text(member)
            environment[settings.SITE_SCRIPT] = str(script)
        workspace = types.SimpleNamespace(
            get_app_dir=lambda job: self.assets.parent, get_root_dir=lambda: self.folder
        )
        context = new_context(site, workspace)
        context.set_prop(FLContextKey.SIMULATE_MODE, self.simulated, sticky=False)
        executor = self._executors.setdefault(site, SiteExecutor())
        sys.modules["federated_job"] = decorators
        try:
            with mock.patch.dict(os.environ, environment), mock.patch.object(sys, "path", sys.path[:]):
                if task_name == settings.POLL:
                    return executor.execute(task_name, message, context, Signal())
                message = KeepBaseWeights().process(message, context)
                reply = executor.execute(task_name, message, context, Signal())
        finally:
            del sys.modules["federated_job"]
        return ConvertKeptWeights("weights_to_diff").process(reply, context)


def _over_the_wire(message):
    return fobs.loads(fobs.dumps(message))
