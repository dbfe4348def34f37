"""Writes fe71b7c.tar.xz, in a checkout of that commit: python - OUTPUT.tar.xz < freeze_fe71b7c.py"""

import contextlib
import importlib
import inspect
import json
import os
import pathlib
import re
import shutil
import sys
import tarfile
import tempfile
import types

import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2, text_format
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContextManager
from task_builder.storage import retrying
from tests.simulation import runs
from tests.storage.emulator import Storage

import task_builder
from task_builder import SimulationOptions, TuneOptions, UploadOptions, cli
from task_builder.bundle.contents import read_round
from task_builder.cli.flags import Parser
from task_builder.runtime.server.errors import JobError
from task_builder.targets.nvflare.admin import server as admin_server
from task_builder.targets.nvflare.job import settings
from task_builder.targets.nvflare.job.reporter import ProgressReporter
from tests import builds
from tests.odp_server import OdpTask
from tests.records import tasks
from tests.runtime.edge.tree import Tree, token
from tests.targets.nvflare import jobs
from tests.targets.nvflare.session import Session
from tests.targets.odp.upload.stand_in import TaskManagement

output, checkout = pathlib.Path(sys.argv[1]).absolute(), pathlib.Path.cwd()
root, scratch = (pathlib.Path(tempfile.mkdtemp()) for _ in range(2))
os.chdir(root)
computed = {}  # What the tests compare with.

LOSS = 'model { loss: "sparse_categorical_crossentropy" from_logits: true }'
EVALUATION = 'evaluation { report_goal: 3 evaluation_traffic: 0.2 checkpoint_selector: "every_2_round" }'


def separated(name, targets, privacy="", process=""):
    return f"""population_name: "{name}" mode: TRAINING_AND_EVAL targets: {json.dumps(targets)} {LOSS}
policies {{
  min_separation_policy {{ minimum_separation: 2 }}
  model_release_policy {{ num_max_training_rounds: 6 dp_target_epsilon: 8 }}
}}
federated_learning {{
  learning_process {{ runtime_config {{ report_goal: 3 }} metrics {{ name: "accuracy" }} {process} }}
  {EVALUATION}
}}
differential_privacy {{ type: BLT clip_norm: 0.35 {privacy} }}
"""


def smallest(name, goal):
    return f"""population_name: "{name}"
policies {{ model_release_policy {{ num_max_training_rounds: 6 }} }}
federated_learning {{ learning_process {{ runtime_config {{ report_goal: {goal} }} }} }}
differential_privacy {{ clip_norm: 0.35 }}
"""


SPECS = {
    "smallest": smallest("smallest", 1000),
    "blt_odp": separated("blt_odp", ["tff", "odp"], "metrics_share: 0.1"),
    "exact": separated("exact", ["nvflare", "edge"]),
    "assumed": smallest("assumed", 3) + 'targets: ["nvflare"]\n',
    "eval_only": f"""population_name: "eval_only" mode: EVAL_ONLY targets: ["odp", "nvflare"] {LOSS}
policies {{ model_release_policy {{ num_max_training_rounds: 2 }} }}
federated_learning {{
  learning_process {{ metrics {{ name: "accuracy" }} }}
  evaluation {{ report_goal: 3 evaluation_traffic: 0.2 source_training_task_id: 1 }}
}}
""",
    "records": text_format.MessageToString(tasks.spec()),
}

# A model that is given as an object leaves no path in the resolved spec.
model = builds.linear_model()
model.compile(loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.save("initial.keras")
pathlib.Path("specs").mkdir()
bundles = {}
for name, text in SPECS.items():
    pathlib.Path(f"specs/{name}.textproto").write_text(text)
    spec = text_format.Parse(text, task_builder.TaskConfig())
    bundles[name] = task_builder.build(spec, model=model, output_dir=f"bundles/{name}")

clients = builds.make_clients((3, 10, 17, 5, 8, 6, 4))
runs.write_clients("clients.npz", clients)
for name, bundle in bundles.items():
    options = SimulationOptions(seed=7, cohort=3, run_dir=scratch / name)
    run = task_builder.simulate(bundle, "clients.npz", options)
    losses = {key: curve for key, curve in run.metrics.items() if key.endswith("/loss")}
    computed[name] = {"weights": runs.weights(run.checkpoint).tolist(), "losses": losses}
task_builder.simulate(bundles["exact"], "clients.npz", SimulationOptions(seed=7, cohort=3, rounds=3))


def half_run(name, sites, rounds):
    """The sites go silent after that many rounds."""
    job = jobs.Job(bundles[name], scratch / f"job-{name}", sites, evaluates=name == "exact")
    ask = job.ask
    job.ask = lambda request, asked: ask(request, asked) if request.index < rounds else {}
    with contextlib.suppress(JobError):
        job.run()
    shutil.copytree(job.folder / "server", "nvflare_server", dirs_exist_ok=True)
    computed[f"nvflare_server/{name}"] = jobs.flat(job.weights(rounds)).tolist()
    return job


half_run("assumed", None, 3)
os.environ[settings.SITE_DIR] = str(root / "sites/{site}")
half_run("records", None, 2)
del os.environ[settings.SITE_DIR]
job = half_run("exact", dict.fromkeys("abcdef", lambda task: jobs.difference(0.01)), 3)
for suffix in (".keras", ".h5"):
    task_builder.export(bundles["exact"], job.home / "round_000003.ckp", f"exported{suffix}")

# That job as a server lists it, and what it left in its workspace.
pathlib.Path("kit/startup").mkdir(parents=True)
admin = {"project_name": "project", "host": "localhost", "port": 8002, "username": "admin"}
pathlib.Path("kit/startup/fed_admin.json").write_text(json.dumps({"admin": admin}))
session = Session(root / "workspace")
session.workspace.mkdir()
admin_server.new_secure_session = session.connect
os.environ["XDG_STATE_HOME"] = str(root / "uploads/nvflare")
task_builder.upload(bundles["exact"], UploadOptions(nvflare="kit", target="nvflare"))
session.listed[0] |= {"status": "FINISHED:ABORTED", "start_time": "then"}
pathlib.Path("jobs.json").write_text(json.dumps(session.listed))
os.environ[settings.SERVER_DIR] = str(job.folder / "server")
context = FLContextManager(identity_name="server", job_id="job-1").new_context()
context.get_workspace = lambda: types.SimpleNamespace(
    get_app_dir=lambda _: job.assets.parent, get_run_dir=lambda _: session.workspace
)
ProgressReporter().handle_event(EventType.END_RUN, context)
found = task_builder.status(bundles["exact"], "kit", target="nvflare", report=scratch / "status.html")
computed["status"] = {"epsilon": found.epsilon, "delta": found.delta}

(scratch / "edge").mkdir()
with Tree(bundles["exact"], scratch / "edge", pumped=False) as tree:
    for number, devices in ((1, "abc"), (2, "def")):
        tree.at_round(number)
        for device, ticket in tree.invite(*devices).items():
            tree.post("result", token(device), tree.result(ticket, tree.upload(0.01)))
    tree.at_round(2, "evaluation")
shutil.copytree(scratch / "edge/server", "edge_server")
computed["edge_server/exact"] = tree.weights(2).tolist()

odp = OdpTask(root / "bundles/blt_odp/odp/training", scratch)
schema = read_round(bundles["blt_odp"], "training").schema
trained, _ = odp.run_round(odp.checkpoint, [builds.to_examples(schema, each) for each in clients[:3]])
pathlib.Path("from_odp.ckp").write_bytes(trained)
computed["from_odp"] = runs.weights(root / "from_odp.ckp").tolist()

retrying.PAUSES = ()
with contextlib.closing(Storage()) as storage, contextlib.closing(TaskManagement(storage)) as server:
    os.environ["STORAGE_EMULATOR_HOST"] = storage.url
    storage.fault = lambda method, path: "500" if method == "POST" and len(storage.urls()) >= 2 else None
    os.environ["XDG_STATE_HOME"] = str(root / "uploads/odp")
    with contextlib.suppress(task_builder.TaskBuilderError):
        task_builder.upload(bundles["blt_odp"], UploadOptions(task_management_server=server.url))

layers = tf.keras.layers
words = [layers.Input([2], dtype="string", name="x"), layers.StringLookup(vocabulary=["red", "green"])]
words = tf.keras.Sequential([*words, layers.Embedding(3, 2), layers.Flatten(), layers.Dense(3)])
worded = builds.build(
    scratch / "words", builds.make_spec(more="mode: TRAINING_ONLY"), words, targets=["litert"]
)
for version, bundle, examples in (
    (1, bundles["exact"], {"x": clients[0][0].tolist(), "y": clients[0][1].tolist()}),
    (2, worded, {"x": [["red", "blue"], ["green", "red"]], "y": [[0], [2]]}),
):
    folder = shutil.copytree(bundle.path / "litert/training", root / f"programs/{version}")
    upload = task_builder.DeviceClient(folder).run(
        np.fromfile(folder / "first_broadcast.bin", "<f4"), examples
    )
    computed[f"programs/{version}"] = {"examples": examples, "upload": upload.tolist()}

for name, privacy in (("exact_study", ""), ("noised_study", "metrics_share: 0.1")):
    rates = "client_learning_rate: 0.1 server_learning_rate: 0.1"
    text = separated(name, ["tff"], privacy, rates).replace("model {", 'model { path: "../initial.keras"')
    pathlib.Path(f"specs/{name}.textproto").write_text(text)
    for trials, folder in ((2, f"studies/{name}"), (3, scratch / name)):
        options = TuneOptions(trials=trials, eval_data="clients.npz", run_dir=folder)
        tuning = task_builder.tune(f"specs/{name}.textproto", "clients.npz", options)
    computed[name] = [{"settings": each.settings, "loss": each.curves["loss"]} for each in tuning.trials]
pathlib.Path("computed.json").write_text(json.dumps(computed))

api = {}
for name in task_builder.__all__:
    value = getattr(task_builder, name)
    if not hasattr(value, "DESCRIPTOR") and not (isinstance(value, type) and issubclass(value, Exception)):
        parameters = inspect.signature(value).parameters.values()
        api[name] = [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
        ]
pathlib.Path("api.json").write_text(json.dumps(api, indent=1))

protos = descriptor_pb2.FileDescriptorSet()
for name in ("plan", "privacy_report", "report", "service", "spec", "tasks"):
    importlib.import_module(f"task_builder.proto.{name}_pb2").DESCRIPTOR.CopyToProto(protos.file.add())
pathlib.Path("protos.pb").write_bytes(protos.SerializeToString())

flags = {}
for name in cli.COMMANDS:
    importlib.import_module(f"task_builder.cli.commands.{name}").add_flags(parser := Parser(name, ""))
    flags[name] = parser._flags
pathlib.Path("flags.json").write_text(json.dumps(flags, indent=1))

manual = "".join(page.read_text() for page in checkout.glob("docs/**/*.md"))
names = {"package": task_builder.__all__, "variables": sorted(set(re.findall(r"TASK_BUILDER_\w+", manual)))}
pathlib.Path("names.json").write_text(json.dumps(names, indent=1))

# Files of one name lie together, where xz finds what they share.
with tarfile.open(output, "w:xz", preset=9) as archive:
    for path in sorted(
        root.rglob("*"), key=lambda path: (path.is_file(), path.is_file() and path.name, path)
    ):
        archive.add(
            path,
            path.relative_to(root),
            recursive=False,
            filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False),
        )
