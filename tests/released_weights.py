"""The kernels that each target releases when no participant touches them, so that they hold only noise.

Each function gives the kernel after round 1, and after each of two runs of round 2 from that checkpoint.
"""

import shutil

import numpy as np
from nvflare.apis.dxo import DXO, DataKind

import task_builder
from task_builder.runtime.round.checkpoints import decode_checkpoint
from tests.local.runs import write_clients
from tests.odp_server import OdpTask, weights_in
from tests.targets.nvflare.jobs import SITES, Job

FEATURES = 20_000
BLANK_CLIENT = (np.zeros((1, FEATURES), np.float32), np.zeros((1, 1), np.int64))


def from_simulator(bundle, folder):
    data = write_clients(folder / "clients.npz", [BLANK_CLIENT] * 3)

    def kernel(name, rounds):
        run = task_builder.simulate(
            bundle, data, task_builder.SimulationOptions(rounds=rounds, run_dir=folder / name)
        )
        return decode_checkpoint(run.checkpoint.read_bytes())["server/global_model_weights/trainable/0"]

    first = kernel("one", 1)
    shutil.copytree(folder / "one", folder / "other")
    return first, kernel("one", 2), kernel("other", 2)


def from_nvflare(bundle, folder):
    sites = dict.fromkeys(SITES, lambda task: DXO(DataKind.WEIGHTS, task["DXO"]["data"]))
    kernels = [Job(bundle, folder / "first", sites).run(until=1).weights(1)["trainable/0"]]
    for name in ("one", "other"):
        shutil.copytree(folder / "first/server", folder / name / "server")
        kernels.append(Job(bundle, folder / name, sites, rounds=2).run().weights()["trainable/0"])
    return kernels


def from_odp(bundle, folder):
    task = OdpTask(bundle.path / "odp/training", folder)
    first, _ = task.run_round(task.checkpoint, [[], []])
    return [
        weights_in(state)[0] for state in (first, *(task.run_round(first, [[], []])[0] for _ in range(2)))
    ]


def lattice_signal(kernel, privacy):
    """In standard errors. float32 draws come in pairs whose exp(−r²/2) is a multiple of 2⁻²³."""
    pairs = kernel.astype(np.float64).reshape(-1, 2) / privacy.noise.first_round_stddev
    squares = np.square(pairs).sum(axis=1)
    phases = np.cos(2 * np.pi * 2**23 * np.exp(-squares[squares > 9] / 2))
    assert len(phases) > 200
    return phases.mean() * np.sqrt(2 * len(phases))
