"""What a phone demands of the flatbuffer, and how failures are told."""

import numpy as np
import pytest
import tensorflow as tf

from task_builder.compiler.graph.internals import schema
from task_builder.compiler.litert import tflite
from task_builder.support.diagnostics import InputError
from task_builder.targets.odp.android import ANDROID_OPS, check_android
from task_builder.targets.odp.flatbuffer import DeviceProgram, TensorFlowOp, build_flatbuffer
from tests.litert import clients, training
from tests.outside import SHARED

layers = tf.keras.layers
SPARSE = "sparse_categorical_crossentropy"
SELECTOR = b"\x12\x05a/\xff\x00b"


def dense_client(width=4, **options):
    head = layers.Dense(3, name="head")
    model = tf.keras.Sequential([tf.keras.Input([width]), layers.Dense(width, "relu", name="body"), head])
    return training.training_client(training.load(model, SPARSE, True), **options)[0]


def program_of(function, **inputs):
    return build_flatbuffer(clients.client_graph(lambda _, fed: {"y": function(**fed)}, inputs), b"")


@pytest.fixture(scope="module")
def program():
    return build_flatbuffer(dense_client(), SELECTOR)


def test_has_three_named_inputs_first_and_no_outputs(program):
    main = schema.Model.GetRootAs(program.flatbuffer).Subgraphs(0)
    assert list(main.InputsAsNumpy()) == [0, 1, 2]
    names = [main.Tensors(index).Name().decode() for index in range(3)]
    assert names == ["dataset_token", "input_filepath", "output_filepath"]
    assert main.OutputsLength() == 0


def test_reads_the_example_store_with_the_token_and_the_selector(program):
    model = tflite.unpack(program.flatbuffer)
    main = model.subgraphs[0]
    nodes = [(node, op) for op in main.operators if (node := tflite.flex_node(model, op))]
    ((node, op),) = [pair for pair in nodes if pair[0].op == "ExternalDataset"]
    assert (len(node.input), dict(node.attr), op.inputs[0]) == (2, {}, 0)
    assert bytes(model.buffers[main.tensors[op.inputs[1]].buffer].data)[12:] == SELECTOR
    assert [node.op for node, _ in nodes].count("RestoreV2") == 1


def test_constants_are_aligned(program):
    start = np.frombuffer(program.flatbuffer, np.uint8).ctypes.data
    buffers = [b.data for b in tflite.unpack(program.flatbuffer).buffers if b.data is not None]
    assert {(data.ctypes.data - start) % 16 for data in buffers} == {0}


def test_the_same_model_gives_the_same_bytes_and_no_output(program, capfd):
    assert build_flatbuffer(dense_client(), SELECTOR).flatbuffer == program.flatbuffer
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("optimizer", ["ADAM", "YOGI"])
def test_size_does_not_grow_with_the_weights(optimizer):
    client = dense_client(500, training=training.recipe(optimizer))
    assert len(build_flatbuffer(client, b"").flatbuffer) < 50_000  # The weights take 1 MB.


def test_without_rewriting_android_lacks_the_loss(monkeypatch):
    monkeypatch.setattr("task_builder.compiler.litert.rewrite.RULES", {})
    check = check_android(build_flatbuffer(dense_client(), b""))
    assert check.unsupported == ("SparseSoftmaxCrossEntropyWithLogits",)
    (diagnostic,) = check.diagnostics
    assert diagnostic.message.endswith("SparseSoftmaxCrossEntropyWithLogits, which comes from the loss")
    assert "--skip_flex_ops_check" in diagnostic.help


def test_an_unsupported_op_is_traced_to_its_layer():
    model = tf.keras.Sequential(
        [tf.keras.Input([2, 2, 2, 1]), layers.MaxPool3D(name="shrink"), layers.Flatten(), layers.Dense(2)]
    )
    client, _ = training.training_client(training.load(model, SPARSE, True))
    (diagnostic,) = check_android(build_flatbuffer(client, b"")).diagnostics
    assert diagnostic.message.endswith("MaxPool3D, which comes from the layer 'shrink'")


def test_an_lstm_that_loops_gets_the_diagnostic():
    lstm = layers.LSTM(2, name="memory")

    def gradient(batch):
        with tf.GradientTape() as tape:
            tape.watch(batch)
            output = tf.function(lstm)(batch)
        return tape.gradient(output, batch)

    # Its weights as constants: a device holds no variables.
    lstm.cell.built = lstm.built = True
    lstm.cell.kernel, lstm.cell.recurrent_kernel, lstm.cell.bias = (
        np.ones(shape, np.float32) for shape in [(2, 8), (2, 8), (8,)]
    )
    check = check_android(program_of(gradient, batch=np.ones((1, 3, 2), np.float32)))
    assert any(op.startswith("TensorList") for op in check.unsupported)
    assert any("'memory" in diagnostic.message for diagnostic in check.diagnostics)


def check_of(*ops):
    return check_android(DeviceProgram(b"", tuple(TensorFlowOp(*op) for op in ops)))


def test_the_newest_op_sets_the_version():
    assert check_of(("RestoreV2", ())).min_client_version == "341812000"
    assert check_of(("L2Loss", ()), ("RestoreV2", ())).min_client_version == "341912000"


@pytest.mark.parametrize(
    ("nodes", "place"),
    [
        (["call3/gradient_tape/sequential_1/conv/Foo"], "the gradient of the layer 'conv'"),
        (
            ["PartitionedCall/./model/conv/Foo", "conv/Foo_1", "encoder/conv/Foo"],
            "from the layer 'conv', the layer 'encoder/conv'",
        ),
        (["gradient_tape/loss/Foo", "Foo"], "the gradient of the loss, the node 'Foo'"),
        ([f"l{index}/Foo" for index in range(6)], "the layer 'l3' and 2 more"),
    ],
)
def test_places(nodes, place):
    assert check_of(("Foo", tuple(nodes))).diagnostics[0].message.endswith(place)


def test_a_converter_failure_is_one_line_that_names_the_node(capfd):
    def reshaped_comparison(batch):
        left, right = (tf.reshape(x, [-1, 2]) for x in (batch, tf.abs(batch)))
        return tf.cast(tf.greater(left, right, name="odd/compare"), tf.float32)

    with pytest.raises(InputError, match=r"cannot convert .*odd/compare") as failure:
        program_of(reshaped_comparison, batch=np.ones((1, 2, 2, 2, 2), np.float32))
    assert len(failure.value.diagnostics[0].message.splitlines()) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(not SHARED.is_dir(), reason="ODP's sample files are not beside this checkout")
def test_the_table_is_odps():
    rows = (line.split(",") for line in (SHARED / "odp-sample/android_ops.csv").read_text().split())
    assert {op: int(version) for version, op in rows} == ANDROID_OPS
