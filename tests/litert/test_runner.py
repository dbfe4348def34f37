import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

from task_builder.support.diagnostics import InputError
from task_builder.targets.odp.flatbuffer import build_flatbuffer
from task_builder.targets.odp.phone import DeviceRunner
from tests.litert import clients

WIDTH = 64
INPUTS = {"start": np.zeros((4, WIDTH), np.float32)}
EXAMPLES = clients.serialize(x=np.ones((3, WIDTH), np.float32))


@pytest.fixture(scope="module")
def program():
    """Writes the Dropout masks of two layers, in each of two steps. The batch's size changes between them."""

    @tf.autograph.experimental.do_not_convert
    def step(masks, serialized):
        x = tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([WIDTH], tf.float32)})["x"]
        return tf.concat([masks[2:], *(tf.nn.dropout(x, 0.5, seed=7)[:1] for _ in range(2))], 0)

    def work(examples, fed):
        return {"masks": examples.batch(2).reduce(fed["start"], step)}

    return build_flatbuffer(clients.client_graph(work, INPUTS), b"")


def masks(program, folder, seed):
    rows = clients.run_on_device(program, INPUTS, EXAMPLES, folder, seed)["masks"]
    assert set(rows.ravel()) == {0, 2}
    return [row.tobytes() for row in rows]


def test_masks_differ_by_layer_step_and_run_even_if_the_model_has_a_seed(program, tmp_path):
    assert len({*masks(program, tmp_path, None), *masks(program, tmp_path, None)}) == 8


def test_a_seed_repeats_a_run(program, tmp_path):
    assert masks(program, tmp_path, 0) == masks(program, tmp_path, 0)
    assert len({mask for seed in (0, 1, -1, 2**70) for mask in masks(program, tmp_path, seed)}) == 16


def test_threads_share_a_runner(program, tmp_path, capfd):
    runner = DeviceRunner(program.flatbuffer)
    checkpoint, records, _ = clients.write_files(tmp_path, INPUTS, EXAMPLES)

    def run(number):
        runner.run(checkpoint, records, tmp_path / f"é {number}", seed=number % 2)
        return clients.read_checkpoint(tmp_path / f"é {number}")["masks"].tobytes()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(12)))
    assert results == results[:2] * 6
    assert results[0] != results[1]
    assert "delegate" not in capfd.readouterr().err  # No log level silences what TFLite says of it.


def test_paths_are_not_patterns(program, tmp_path):
    paths = clients.write_files(tmp_path, INPUTS, EXAMPLES)
    folder = tmp_path / "run [1]"
    folder.mkdir()
    moved = [path.rename(folder / path.name) for path in paths[:2]]
    DeviceRunner(program.flatbuffer).run(*moved, paths[2])
    assert clients.read_checkpoint(paths[2])["masks"].any()


def test_no_examples_give_the_starting_value(program, tmp_path):
    assert not clients.run_on_device(program, INPUTS, [], tmp_path)["masks"].any()


def test_examples_that_do_not_fit_are_named(program, tmp_path):
    with pytest.raises(InputError, match=r"examples\.tfrecord.*Feature: x") as failure:
        clients.run_on_device(program, INPUTS, clients.serialize(z=np.ones((1, 1))), tmp_path)
    assert "\n" not in failure.value.diagnostics[0].message
