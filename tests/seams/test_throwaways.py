"""Adds each throwaway to a copy of the package, and runs the checks below on that copy."""

import concurrent.futures
import json
import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.namespace import run_isolated
from tests.seams import throwaways

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[2]


def test_a_mechanism_a_format_and_an_encoding_are_each_a_file_and_an_entry(tmp_path):
    for name in ("task_builder", "protos", "tools"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name, text in throwaways.FILES.items():
        (tmp_path / name).write_text(text)
    for name, line, entry in throwaways.ENTRIES:
        text = (tmp_path / name).read_text()
        assert text.count(line) == 1
        (tmp_path / name).write_text(text.replace(line, entry + line))
    subprocess.run([sys.executable, tmp_path / "tools/generate_protos.py"], check=True)
    command, environment = [sys.executable, "-m", __name__], {**os.environ, "PYTHONPATH": str(ROOT)}
    status = run_isolated(command, tmp_path / "log", 900, cwd=tmp_path, env=environment)
    assert status == 0, (tmp_path / "log").read_text()[-3000:]


def check_the_mechanism():
    import dp_accounting

    import task_builder
    from tests import builds

    spec = builds.make_spec("ECHO", privacy="noise_multiplier: 8", more="mode: TRAINING_ONLY")
    bundle = builds.build("echo", spec, targets=["tff", "nvflare"])
    sensitivity = np.linalg.norm(2 - 0.5 ** np.arange(8))  # Of one who joins all 8 rounds.
    accountant = dp_accounting.pld.PLDAccountant().compose(dp_accounting.GaussianDpEvent(8 / sensitivity))
    privacy = bundle.report.privacy
    assert privacy.epsilon == pytest.approx(accountant.get_epsilon(privacy.delta), rel=1e-3)
    assert task_builder.audit(bundle, seed=1).passed


def check_the_format():
    import task_builder
    from task_builder.runtime.round.checkpoints import decode_checkpoint
    from tests import builds
    from tests.local.runs import write_clients

    start = pathlib.Path("start.json")
    start.write_text(json.dumps({"dense": [each.tolist() for each in builds.linear_model().get_weights()]}))
    bundle = builds.build("json", builds.make_spec(), start, targets=["tff"])
    data = write_clients(pathlib.Path("clients.npz"), builds.make_clients())
    run = task_builder.simulate(bundle, data, task_builder.SimulationOptions(rounds=1, run_dir="run"))
    task_builder.export(bundle, run.checkpoint, trained := pathlib.Path("trained.json"))
    kernel = decode_checkpoint(run.checkpoint.read_bytes())["server/global_model_weights/trainable/0"]
    np.testing.assert_array_equal(json.loads(trained.read_bytes())["dense"][0], kernel)
    second = builds.build("second", builds.make_spec(), trained, targets=["tff"])
    assert second.report.privacy.tasks[0].simulated  # By the record in the file.


def check_the_encoding():
    import task_builder
    from tests import builds, numpy_rounds
    from tests.runtime.edge import tree

    bundle, clients = tree.bundle(more="mode: TRAINING_ONLY"), builds.make_clients()
    manifest = bundle.path / "edge/app/task/litert/training/program.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | {"upload_encoding": "FIXED_POINT"}))
    with tree.Tree(bundle, pathlib.Path.cwd()) as servers, concurrent.futures.ThreadPoolExecutor(3) as pool:

        def join(i):
            examples = dict(zip("xy", clients[i], strict=True))
            task_builder.join_task(
                servers.urls[i % 2], "test", examples, token=tree.token(str(i)), limits=tree.ANY_TASK
            )

        list(pool.map(join, range(3)))
    expected = numpy_rounds.train(numpy_rounds.Recipe("FED_AVG"), clients)[-1][0]
    np.testing.assert_allclose(servers.weights(3), expected, atol=1e-5, rtol=0)


if __name__ == "__main__":
    check_the_mechanism()
    check_the_format()
    check_the_encoding()
