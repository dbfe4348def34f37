"""The rows that time the simulator."""

import contextlib
import functools
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import task_builder
from task_builder.runtime.round.kernels import set_tensorflow_defaults
from tools.bench import inputs
from tools.bench.timing import (
    PEERS,
    PEERS_PYTHON,
    Figure,
    Row,
    at_most,
    call,
    command,
    cpu_call,
    faster,
    peer,
    warmed_up,
)

CLIENTS, EXAMPLES, BATCH = 50, 50, 10
_KEYBOARD_BATCH = 16  # As in its spec.
_TITLES = {"mlp": "784-256-10 MLP", "cnn": "small CNN", "keyboard": "plans/keyboard"}


def made_up(schema: Any, count: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    x = generator.random((count, *schema.inputs[0].shape), np.float32)
    return {"x": x, "y": generator.integers(0, 2, (count, *schema.label.shape))}


def _made_up_lines(schema: Any, count: int) -> dict[str, np.ndarray]:
    """Each has from 20 characters to a full line, and then padding."""
    generator, (steps,) = np.random.default_rng(0), schema.label.shape
    is_real = np.arange(steps) < generator.integers(20, steps + 1, (count, 1))
    return {name: generator.integers(1, 98, (count, steps)) * is_real for name in "xy"}


def build_for_rounds(folder: pathlib.Path, name: str, suffix: str = ".keras") -> task_builder.Bundle:
    spec = inputs.write_spec(folder / "round.textproto", batch_size=BATCH, goal=CLIENTS)
    if name == "keyboard":
        spec = inputs.PLANS / "keyboard/spec.textproto"
    elif suffix == ".pt2":
        spec.write_text(spec.read_text() + 'model { loss: "sparse_categorical_crossentropy" }')
    return task_builder.build(
        spec, model=folder / f"{name}{suffix}", output_dir=folder / f"{name}{suffix}.out"
    )


def _round(bundle: task_builder.Bundle, player: Any, data: dict[str, np.ndarray], path: pathlib.Path) -> Any:
    """Saves the data, and returns a function that plays a round on it."""
    from task_builder.bundle.contents import initial_weights
    from task_builder.runtime.data import open_clients

    np.savez(path, **data, client=np.repeat(np.arange(CLIENTS), EXAMPLES))
    clients = open_clients(path, player.runner.round.schema)
    state = player.runner.initialize(initial_weights(bundle))
    return lambda: player.play(state, clients, range(CLIENTS))


def simulated_round(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    """Starts TFF's executor, so it runs isolated."""
    set_tensorflow_defaults()
    yield _against_executor(folder, "mlp", 3, repeats)
    yield _against_executor(folder, "cnn", 2, repeats)


def _against_executor(folder: pathlib.Path, name: str, goal: float, repeats: int) -> Row:
    import tensorflow as tf

    from task_builder.local.simulate.player import RoundPlayer

    bundle = build_for_rounds(folder, name)
    for variable in ("TF_NUM_INTRAOP_THREADS", "TF_ENABLE_ONEDNN_OPTS"):
        os.environ.pop(
            variable, None
        )  # TensorFlow has read it by now, and TFF's executor keeps its defaults.
    process = bundle.training_process()
    with RoundPlayer(bundle, "training") as player:
        data = made_up(player.runner.round.schema, CLIENTS * EXAMPLES)
        parts = zip(np.split(data["x"], CLIENTS), np.split(data["y"], CLIENTS), strict=True)
        datasets = [tf.data.Dataset.from_tensor_slices(part).batch(BATCH) for part in parts]
        play, state = _round(bundle, player, data, folder / "clients.npz"), process.initialize()
        ours, theirs = warmed_up([call(play), call(lambda: process.next(state, datasets))], repeats)
    return faster(f"A simulated round, {_TITLES[name]}, against TFF's executor", ours, theirs, goal)


@contextlib.contextmanager
def _playing(folder: pathlib.Path, name: str, suffix: str = ".keras") -> Iterator[Callable[[], Any]]:
    """Gives a function that plays a round. Its data is in clients.npz."""
    bundle = build_for_rounds(folder, name, suffix)
    from task_builder.local.simulate.player import RoundPlayer

    make = _made_up_lines if name == "keyboard" else made_up
    with RoundPlayer(bundle, "training") as player:
        data = make(player.runner.round.schema, CLIENTS * EXAMPLES)
        yield _round(bundle, player, data, folder / "clients.npz")


def _batch_size(name: str) -> int:
    return _KEYBOARD_BATCH if name == "keyboard" else BATCH


def _use_one_core() -> None:
    """Two busy virtual cores slow each other, which would count as CPU time."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def against_pfl(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    _use_one_core()
    set_tensorflow_defaults()
    for name, title in _TITLES.items():
        with (
            _playing(folder, name) as play,
            peer("pfl_rounds", name, folder / "clients.npz", _batch_size(name)) as pfl,
        ):
            ours, theirs = warmed_up([cpu_call(play), pfl], repeats)
        yield faster(f"A simulated round, {title}, against pfl-research, in CPU time", ours, theirs, 2.5)


def against_flower(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    """Starts Ray's servers, so it runs isolated."""
    set_tensorflow_defaults()
    for name, title in _TITLES.items():
        arguments = name, folder / "clients.npz", _batch_size(name), 1 + 3 * repeats
        with _playing(folder, name) as play, peer("flower_rounds", *arguments) as flower:
            ours, theirs = warmed_up([call(play), flower], repeats)
        yield faster(f"A simulated round, {title}, against Flower", ours, theirs, 10)


def from_pytorch(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    _use_one_core()
    set_tensorflow_defaults()
    for name in ("mlp", "cnn"):
        command(PEERS_PYTHON, PEERS / "networks.py", name, folder / f"{name}.pt2")()
        with _playing(folder, name, ".pt2") as exported, _playing(folder, name) as keras:
            ours, theirs = warmed_up([cpu_call(exported), cpu_call(keras)], repeats)
        yield at_most(
            f"A simulated round, {_TITLES[name]} from `.pt2`, against Keras's, in CPU time", ours, theirs, 1.2
        )


def embedding(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    """A step's cost is what 1,000 more steps add to a client's work, since an update always has every row."""
    set_tensorflow_defaults()
    steps, generator, figures = 1000, np.random.default_rng(0), []
    for rows in (1000, 100_000):
        bundle = build_for_rounds(folder, f"{rows}_rows")
        from task_builder.bundle.contents import initial_weights, read_round
        from task_builder.local.simulate.devices import GraphDevice
        from task_builder.runtime.data import encode_examples
        from task_builder.runtime.round.runner import Runner

        with Runner(read_round(bundle, "training")) as runner:
            count, schema = BATCH * (steps + 1), runner.round.schema
            ids = {"x": generator.integers(0, rows, (count, *schema.inputs[0].shape))}
            examples = encode_examples(schema, made_up(schema, count) | ids)
            broadcast = runner.broadcast(runner.initialize(initial_weights(bundle)))
            device = GraphDevice(runner.round.client)
            runs = [
                functools.partial(device.run, broadcast, each, None) for each in (examples, examples[:BATCH])
            ]
            many, one = warmed_up([cpu_call(run, steps) for run in runs], repeats)
        figures.append(Figure(many.seconds - one.seconds, many.peak_mib))
    small, large = figures
    yield at_most("A local step with an embedding of 100,000 × 64, against 1,000 × 64", large, small, 3)
