"""Small client graphs, and ways to run them in TensorFlow and as a phone would."""

import numpy as np
import tensorflow as tf

from task_builder.runtime.round import graphs
from task_builder.targets.odp.phone import DeviceRunner


def client_graph(work, inputs):
    """Traces `work(dataset of serialized examples, inputs by name) -> outputs by name`.

    The first dimension of an input whose name starts with "batch" is left unknown.
    """
    with tf.Graph().as_default() as graph:
        examples = tf.compat.v1.placeholder(tf.string, [None], name="serialized")
        handle = tf.raw_ops.TensorSliceDataset(
            components=[examples], output_shapes=[[]], name=graphs.EXAMPLES_DATASET
        )
        fed = {
            name: tf.compat.v1.placeholder(
                value.dtype, (None, *value.shape[1:]) if name.startswith("batch") else value.shape
            )
            for name, value in inputs.items()
        }
        outputs = work(tf.data.experimental.from_variant(handle, tf.TensorSpec([], tf.string)), fed)

    def ports(tensors):
        roles = {graphs.EXAMPLES: graphs.Role.EXAMPLES}
        return tuple(
            graphs.Port(name, t.name, t.dtype.name, tuple(t.shape), roles.get(name, graphs.Role.OTHER))
            for name, t in tensors.items()
        )

    return graphs.Graph(
        graph.as_graph_def().SerializeToString(), ports({**fed, graphs.EXAMPLES: examples}), ports(outputs)
    )


def serialize(**columns):
    """Returns one tf.train.Example for each row."""
    examples = [tf.train.Example() for _ in next(iter(columns.values()))]
    for name, column in columns.items():
        kind = {"f": "float_list", "i": "int64_list", "S": "bytes_list"}[column.dtype.kind]
        for example, row in zip(examples, column, strict=True):
            getattr(example.features.feature[name], kind).value.extend(np.ravel(row).tolist())
    return [example.SerializeToString() for example in examples]


def run_in_tensorflow(client, inputs, examples):
    values = {**inputs, graphs.EXAMPLES: np.array(examples, object)}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(client.graph_def), name="")
        feeds = {port.tensor: values[port.name] for port in client.inputs}
        return session.run({port.name: port.tensor for port in client.outputs}, feeds)


def write_files(folder, inputs, examples):
    """Returns the arguments of DeviceRunner.run."""
    tf.raw_ops.Save(filename=str(folder / "in.ckp"), tensor_names=list(inputs), data=list(inputs.values()))
    with tf.io.TFRecordWriter(str(folder / "examples.tfrecord")) as writer:
        for example in examples:
            writer.write(example)
    return folder / "in.ckp", folder / "examples.tfrecord", folder / "out.ckp"


def read_checkpoint(path):
    reader = tf.compat.v1.train.NewCheckpointReader(str(path))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def run_on_device(program, inputs, examples, folder, seed=None):
    paths = write_files(folder, inputs, examples)
    DeviceRunner(program.flatbuffer).run(*paths, seed=seed)
    return read_checkpoint(paths[2])
