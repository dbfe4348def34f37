"""Writes a16a46b.tar.xz, in a checkout of that commit: python - OUTPUT.tar.xz < freeze_a16a46b.py"""

import contextlib
import inspect
import json
import os
import pathlib
import shutil
import sys
import tarfile
import tempfile

import numpy as np
import tensorflow as tf
from task_builder.storage import retrying
from tests.publishing.stand_in import TaskManagement
from tests.simulation import runs
from tests.storage.emulator import Storage

import task_builder
from tests import builds
from tests.targets.nvflare import jobs

output = pathlib.Path(sys.argv[1]).absolute()
root, scratch = (pathlib.Path(tempfile.mkdtemp()) for _ in range(2))
os.chdir(root)


def urls(phase):
    names = ("checkpoint", "client_plan", "plan")
    return "artifact_building { " + " ".join(f'{n}_url: "gs://tasks/{phase}/{n}"' for n in names) + "}"


def save_weights(name, checkpoint):
    np.save(f"{name}.npy", runs.weights(checkpoint))


tf.keras.utils.set_random_seed(0)
layers = tf.keras.layers
dropout = [layers.Input([5]), layers.Dense(8), layers.Dropout(0.5), layers.Dense(4), layers.Dropout(0.2)]
dropout[1].trainable = False
more = f"""
policies {{ min_separation_policy {{ minimum_separation: 2 }} }}
federated_learning {{ evaluation {{ {urls("evaluation")} }} }}
"""
spec = builds.make_spec("BLT", privacy="noise_multiplier: 2", process=urls("training"), more=more)
model = tf.keras.Sequential([*dropout, layers.Dense(3)])
blt = builds.build("bundles/blt", spec, model, targets=["tff", "odp", "nvflare"])
for name in ("ADAPTIVE_GAUSSIAN", "ADAPTIVE_TREE", "TREE_AGGREGATION"):
    spec = builds.make_spec(name, privacy="noise_multiplier: 0.2")
    builds.build(f"bundles/{name.lower()}", spec, targets=["tff"])
builds.build("bundles/no_privacy", builds.make_spec(), targets=["tff"], skip_dp_aggregator=True)
# Enough weights to study the noise. Its ε counts on sampling, which ODP's server does not do.
wide = tf.keras.Sequential([layers.Input([20_000], name="x"), layers.Dense(3, kernel_initializer="zeros")])
spec = builds.make_spec(
    process="server_learning_rate: 1",
    privacy="noise_multiplier: 0 sampling: POISSON population_size: 1000",
    more="mode: TRAINING_ONLY policies { model_release_policy { dp_target_epsilon: 1 } }",
)
spec.federated_learning.ClearField("evaluation")
builds.build("bundles/gaussian", spec, wide)

data = runs.write_clients(root / "clients.npz", builds.make_clients((3, 10, 17, 5, 8, 6, 4)))
task_builder.simulate(blt, data, task_builder.SimulationOptions(seed=7, rounds=4))
for name in ("blt", "adaptive_gaussian", "adaptive_tree", "tree_aggregation", "no_privacy"):
    options = task_builder.SimulationOptions(seed=7, run_dir=scratch / name)
    save_weights(f"bundles/{name}", task_builder.simulate(f"bundles/{name}", data, options).checkpoint)

retrying.PAUSES = ()
with contextlib.closing(Storage()) as storage, contextlib.closing(TaskManagement(storage)) as server:
    os.environ["STORAGE_EMULATOR_HOST"] = storage.url
    for name, options in (
        ("artifacts", {"build_artifact_only": True}),
        ("tasks", {"task_management_server": server.url}),
    ):
        storage.reset()
        storage.fault = lambda method, path: "500" if method == "POST" and len(storage.urls()) >= 2 else None
        os.environ["XDG_STATE_HOME"] = str(root / "uploads" / name)
        with contextlib.suppress(task_builder.TaskBuilderError):
            task_builder.upload(blt, task_builder.UploadOptions(**options))

job = jobs.Job(blt, scratch / "job", dict.fromkeys("abcdef", lambda task: None), evaluates=False)
trainable = jobs.messages.trainable(job.initial)
reply = jobs.DXO(jobs.DataKind.WEIGHT_DIFF, {name: np.full_like(w, 0.01) for name, w in trainable.items()})
job.members = dict.fromkeys("abcdef", lambda task: reply if len(job.asked) <= 3 else None)
with contextlib.suppress(Exception):  # The sites go silent in round 4.
    job.run()
shutil.copytree(scratch / "job" / "server", "nvflare_server")

api = {}
for name in task_builder.__all__:
    value = getattr(task_builder, name)
    if not hasattr(value, "DESCRIPTOR") and not (isinstance(value, type) and issubclass(value, Exception)):
        parameters = inspect.signature(value).parameters.values()
        api[name] = [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
        ]
pathlib.Path("api.json").write_text(json.dumps(api, indent=1))

from google.protobuf import descriptor_pb2  # noqa: E402

from task_builder import cli  # noqa: E402
from task_builder.cli.flags import Parser  # noqa: E402

protos = descriptor_pb2.FileDescriptorSet()
for name in ("plan", "privacy_report", "report", "service", "spec", "tasks"):
    __import__(f"task_builder.proto.{name}_pb2", fromlist=["DESCRIPTOR"]).DESCRIPTOR.CopyToProto(
        protos.file.add()
    )
pathlib.Path("protos.pb").write_bytes(protos.SerializeToString())

flags = {}
for name in cli.COMMANDS:
    __import__(f"task_builder.cli.commands.{name}", fromlist=["run"]).add_flags(parser := Parser(name, ""))
    flags[name] = parser._flags
pathlib.Path("flags.json").write_text(json.dumps(flags, indent=1))

with tarfile.open(output, "w:xz") as archive:
    for path in sorted(root.iterdir()):
        archive.add(
            path, path.name, filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )
