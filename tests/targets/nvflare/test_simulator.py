"""The job in NVFlare's real simulator, which listens on sockets and so gets a network of its own."""

import os
import sys

import numpy as np
import pytest

import task_builder
from task_builder.api.simulate import simulate
from task_builder.local.runs.options import SimulationOptions
from task_builder.targets.nvflare.job import settings
from tests.namespace import run_isolated
from tests.targets.nvflare.jobs import RETURNS, Job, flat, read_weights, training_script, write_data

pytestmark = pytest.mark.slow


def run_simulator(bundle, folder, sites, environment, blocked_at_sites=()):
    """Returns the exit status, the output, and the checkpoints. TFF and task_builder cannot be imported."""
    (folder / "sitecustomize.py").write_text(
        "import sys\n"
        "sys.modules.update(task_builder=None, tensorflow_federated=None, tensorflow_privacy=None)\n"
        "if any('simulator_worker' in word for word in sys.orig_argv):\n"
        f"    sys.modules.update(dict.fromkeys({blocked_at_sites!r}))\n"
    )
    environment = {
        **os.environ,
        "HOME": str(folder),
        "PYTHONPATH": str(folder),
        settings.SITE_DATA: write_data(folder / "data"),
        settings.SERVER_DIR: str(folder / "ledger"),
        **environment,
    }
    simulator = [
        sys.executable,
        "-m",
        "nvflare.cli",
        "simulator",
        bundle.path / "nvflare",
        "-w",
        folder / "run",
    ]
    command = [*simulator, "-n", str(sites), "-t", str(sites)]
    status = run_isolated(command, folder / "output.txt", 400, cwd=folder, env=environment)
    return status, (folder / "output.txt").read_text(), sorted(folder.glob("ledger/*/*/*.ckp"))


def test_compiled_sites_give_the_simulations_weights(bundles, tmp_path):
    bundle = bundles("fed_avg")
    status, output, checkpoints = run_simulator(bundle, tmp_path, 3, {})
    assert (status, len(checkpoints)) == (0, 3), output[-3000:]
    run = simulate(bundle, tmp_path / "data/all.csv", SimulationOptions(run_dir=tmp_path / "simulation"))
    expected = flat(read_weights(run.checkpoint))
    np.testing.assert_allclose(flat(read_weights(checkpoints[-1])), expected, atol=1e-5, rtol=0)
    assert output.count('"eval/num_examples": 30.0') == 3
    files = {path.relative_to(bundle.path).as_posix() for path in bundle.path.rglob("*") if path.is_file()}
    assert files == {"manifest.json", *task_builder.load_bundle(bundle.path).manifest.files}


def test_numpy_sites_train_without_tensorflow_and_one_that_hangs_counts_as_zeros(bundles, tmp_path):
    proof = """
        import sys, threading
        assert sys.modules["tensorflow"] is sys.modules["task_builder"] is None

        @evaluate
        def score(model):
            if model.meta["site_name"] == "site-3" and model.current_round == 2:
                threading.Event().wait()
            return 1.0
    """
    for number, body in enumerate(RETURNS.values(), start=1):
        (tmp_path / f"site-{number}.py").write_text(training_script(body, proof))
    environment = {settings.SITE_SCRIPT: str(tmp_path / "{site}.py"), settings.TIMEOUT: "25"}
    status, output, checkpoints = run_simulator(bundles("fed_avg"), tmp_path, 3, environment, ("tensorflow",))
    assert (status, len(checkpoints)) == (0, 3), output[-3000:]
    expected = Job(bundles("fed_avg"), tmp_path / "compiled").run(until=2)
    expected.members["site-3"] = lambda task: None
    np.testing.assert_allclose(
        flat(read_weights(checkpoints[-1])), flat(expected.run().weights()), atol=1e-5, rtol=0
    )
