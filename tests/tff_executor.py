"""Runs bundles' TFF processes on TFF's own executor, in a new process.

The executor listens on every interface and outlives Python. So it gets a network namespace that has only
loopback, and a process group, which is ended by its id.
"""

import collections
import contextlib
import fcntl
import os
import pathlib
import pickle
import signal
import socket
import struct
import subprocess
import sys

ROOT = pathlib.Path(__file__).parent.parent
UNSHARE = ["unshare", "--net"] if os.geteuid() == 0 else ["unshare", "--map-root-user", "--net"]


def can_isolate():
    try:
        return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def run_isolated(arguments, log, timeout):
    """Runs Python with these arguments. The program must call raise_loopback first."""
    with open(log, "w") as output:
        process = subprocess.Popen(
            [*UNSHARE, sys.executable, *arguments],
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = process.wait(timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert status == 0, pathlib.Path(log).read_text()[-3000:]


def raise_loopback():
    set_flags, up = 0x8914, 0x1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def run_processes(bundles, clients, batch_size, rounds, folder):
    """For each bundle: the weights and metrics of each round, and what evaluation made of the last state."""
    (folder / "job").write_bytes(pickle.dumps((bundles, clients, batch_size, rounds)))
    run_isolated(["-m", "tests.tff_executor", folder / "job", folder / "results"], folder / "log", 600)
    return pickle.loads((folder / "results").read_bytes())


def _run(path, clients, batch_size, rounds):
    import numpy as np
    import tensorflow as tf
    import tensorflow_federated as tff

    import task_builder

    def plain(value):
        return {name: float(number) for name, number in value.items()}

    def leaves(value):
        return [np.asarray(leaf) for leaf in tf.nest.flatten(value)]

    bundle = task_builder.load_bundle(path)
    training, evaluation = bundle.training_process(), bundle.evaluation_process()
    element = training.next.type_signature.parameter[1].member.element
    named = bool(tff.structure.name_list(element))
    data = [
        tf.data.Dataset.from_tensor_slices(collections.OrderedDict(x=x, y=y) if named else (x, y)).batch(
            batch_size
        )
        for x, y in clients
    ]
    state = training.initialize()
    result = {"initial_states": [leaves(state), leaves(training.initialize())], "rounds": []}
    for _ in range(rounds):
        state, metrics = training.next(state, data)
        result["rounds"].append(
            (leaves(training.get_model_weights(state)), plain(metrics["client_work"]["train"]))
        )
    after, metrics = evaluation.next(state, data)
    return {
        **result,
        "evaluation": plain(metrics["eval"]),
        "states_round_evaluation": (leaves(state), leaves(after)),
    }


if __name__ == "__main__":
    raise_loopback()
    paths, *settings = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
    results = {key: _run(path, *settings) for key, path in paths.items()}
    pathlib.Path(sys.argv[2]).write_bytes(pickle.dumps(results))
    os._exit(0)
