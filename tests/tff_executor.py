"""Runs bundles' TFF processes on TFF's own executor, deserialized in a new process."""

import collections
import gc
import os
import pathlib
import pickle
import sys

from tests.namespace import run_isolated


def run_processes(tasks, batch_size, rounds, folder):
    """For each bundle and its clients: each round's weights and metrics, and an evaluation of the last state."""
    return _in_new_process(folder, "_run", tasks, batch_size, rounds)


def kernels_from_tff(bundles, client, folder):
    """For each bundle: the first weight after round 1, and after each of two runs of round 2 from that state."""
    return _in_new_process(folder, "_kernels", bundles, client)


def last_weights(bundles, clients, rounds, folder):
    """For each bundle of a task with no label: all of its weights, after so many rounds on these clients' rows."""
    return _in_new_process(folder, "_last_weights", bundles, clients, rounds)


def _in_new_process(folder, *job):
    (folder / "job").write_bytes(pickle.dumps(job))
    command = [sys.executable, "-m", "tests.tff_executor", folder / "job", folder / "results"]
    status = run_isolated(command, folder / "log", 600, cwd=pathlib.Path(__file__).parent.parent)
    assert status == 0, (folder / "log").read_text()[-3000:]
    return pickle.loads((folder / "results").read_bytes())


def _kernels(path, client):
    import tensorflow as tf

    import task_builder

    training, data = task_builder.load_bundle(path).training_process(), [tf.data.Dataset.from_tensors(client)]
    first = training.next(training.initialize(), data).state
    states = [first, *(training.next(first, data).state for _ in range(2))]
    return [tf.nest.flatten(training.get_model_weights(state))[0] for state in states]


def _last_weights(path, clients, rounds):
    import tensorflow as tf

    import task_builder

    process = task_builder.load_bundle(path).training_process()
    state, data = (
        process.initialize(),
        [tf.data.Dataset.from_tensor_slices((rows,)).batch(7) for rows in clients],
    )
    for _ in range(rounds):
        state = process.next(state, data).state
    return tf.nest.flatten(state.global_model_weights)


def _run(task, batch_size, rounds):
    import numpy as np
    import tensorflow as tf
    import tensorflow_federated as tff

    import task_builder

    def plain(value):
        return {name: float(number) for name, number in value.items()}

    def leaves(value):
        return [np.asarray(leaf) for leaf in tf.nest.flatten(value)]

    path, clients = task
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
    gc.set_threshold(200_000)  # As in conftest.py.
    function, subjects, *settings = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
    results = {key: globals()[function](each, *settings) for key, each in subjects.items()}
    pathlib.Path(sys.argv[2]).write_bytes(pickle.dumps(results))
    os._exit(0)
