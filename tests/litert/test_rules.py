"""Each rule, run by TFLite with an unknown batch size, against TensorFlow's own kernel."""

import pathlib
import tempfile

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from task_builder.compiler.litert.rewrite import RULES
from task_builder.compiler.litert.rules import elementwise
from task_builder.support.diagnostics import InputError
from task_builder.targets.odp.flatbuffer import build_flatbuffer
from tests.litert import clients

pytestmark = pytest.mark.slow
raw = tf.raw_ops
CHECKPOINT_OPS = {"RestoreV2", "SaveSlices"}
seeds = st.integers(0, 2**16)
shapes = st.lists(st.integers(1, 5), min_size=1, max_size=4)


def examples(count):
    """Without shrinking, which would convert hundreds of graphs."""
    phases = [hypothesis.Phase.generate]
    return hypothesis.settings(max_examples=count, derandomize=True, deadline=None, phases=phases)


def normal(seed, *shapes):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape).astype(np.float32) for shape in shapes]


def graph_of(function, inputs):
    def work(_, fed):
        outputs = tf.nest.flatten(function(**fed))
        return {str(index): tf.cast(output, tf.float32) for index, output in enumerate(outputs)}

    return clients.client_graph(work, inputs)


def check(op, function, reference=None, **inputs):
    """`function` takes the inputs by name, and must use `op`. TensorFlow runs it too, or else `reference`."""
    client = graph_of(function, inputs)
    assert op in {node.op for node in tf.compat.v1.GraphDef.FromString(client.graph_def).node}
    program = build_flatbuffer(client, b"")
    assert {needed.name for needed in program.ops} == CHECKPOINT_OPS
    with tempfile.TemporaryDirectory() as folder:
        actual = clients.run_on_device(program, inputs, [], pathlib.Path(folder))
    oracle = graph_of(reference, inputs) if reference else client
    for name, expected in clients.run_in_tensorflow(oracle, inputs, []).items():
        np.testing.assert_allclose(actual[name], expected, rtol=2e-5, atol=2e-5, err_msg=f"output {name}")
        assert actual[name].shape == expected.shape


ELEMENTWISE = {
    "EluGrad": lambda g, x: raw.EluGrad(gradients=g, outputs=tf.nn.elu(x)),
    "Erf": lambda g, x: raw.Erf(x=x),
    "LeakyReluGrad": lambda g, x: raw.LeakyReluGrad(gradients=g, features=x, alpha=0.3),
    "ReciprocalGrad": lambda g, x: raw.ReciprocalGrad(y=x, dy=g),
    "Relu6Grad": lambda g, x: raw.Relu6Grad(gradients=g, features=x),
    "ReluGrad": lambda g, x: raw.ReluGrad(gradients=g, features=x),
    "ReverseV2": lambda g, x: raw.ReverseV2(tensor=x, axis=[0, -1]),
    "SeluGrad": lambda g, x: raw.SeluGrad(gradients=g, outputs=tf.nn.selu(x)),
    "ShapeN": lambda g, x: raw.ShapeN(input=[g, x[:1]]),
    "Softplus": lambda g, x: raw.Softplus(features=x),
    "Softsign": lambda g, x: raw.Softsign(features=x),
    "SoftsignGrad": lambda g, x: raw.SoftsignGrad(gradients=g, features=x),
}


@pytest.mark.parametrize("op", ELEMENTWISE)
@examples(3)
@hypothesis.given(shapes, seeds)
def test_elementwise(op, shape, seed):
    g, x = normal(seed, [*shape, 12], [*shape, 12])
    x *= 3
    x[..., :6] = [0, 6, -6, 1e-20, 200, -200]  # The kinks, and far out.
    check(op, lambda batch_g, batch_x: ELEMENTWISE[op](batch_g, batch_x), batch_g=g, batch_x=x)


@pytest.mark.parametrize("other_shape", [(2, 3, 2, 2, 2), (2, 1, 1, 2, 1), (2, 1, 1, 1, 1)])
def test_elementwise_in_five_dimensions(other_shape):
    x, y = map(np.abs, normal(0, (2, 3, 2, 2, 2), other_shape))

    def each(batch, batch_y):
        rounded = tf.round(batch_y)  # Has zeros.
        for op in elementwise.OPS:
            if op == "SelectV2":
                yield raw.SelectV2(condition=rounded > 0, t=batch, e=2.0)
            elif op.endswith("Grad"):
                yield getattr(raw, op)(y=batch, dy=batch + batch_y)
            else:
                yield getattr(raw, op)(x=batch, y=rounded if op.endswith("NoNan") else batch_y)
        yield raw.LeakyReluGrad(gradients=batch, features=batch - batch_y)

    check("SelectV2", lambda **inputs: list(each(**inputs)), batch=x, batch_y=y)


@examples(5)
@hypothesis.given(shapes, seeds)
def test_sum_of_squares(shape, seed):
    check("L2Loss", lambda x: raw.L2Loss(t=x), x=normal(seed, shape)[0])


def test_sum_of_millions_of_squares(tmp_path):
    inputs = {"x": np.full(3_000_001, 0.7, np.float32)}
    program = build_flatbuffer(graph_of(lambda x: raw.L2Loss(t=x), inputs), b"")
    exact = np.sum(inputs["x"].astype(np.float64) ** 2) / 2
    assert clients.run_on_device(program, inputs, [], tmp_path)["0"] == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("op", ["MatMul", "BatchMatMulV2"])
@examples(4)
@hypothesis.given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 4), seeds)
def test_products_keep_what_follows_them(op, rows, inner, columns, seed):
    x, w = normal(seed, (rows, inner), (inner, columns))

    def product(left, right, *flips):
        if op == "MatMul":
            return raw.MatMul(a=left, b=right, transpose_a=flips[0], transpose_b=flips[1])
        return raw.BatchMatMulV2(x=left, y=right, adj_x=flips[0], adj_y=flips[1])

    def each(batch, w):
        return [
            tf.nn.relu(product(batch, w, False, False)),
            tf.nn.relu(product(-batch, w, False, False) + np.ones(columns, np.float32)),
            tf.nn.relu6(product(batch * 9, tf.transpose(w), False, True)),
            tf.reshape(product(batch, batch, True, False), [1, -1]),
        ]

    check(op, each, batch=x, w=w)


@examples(15)
@hypothesis.given(st.lists(st.integers(-3, 2) | st.slices(3), min_size=1, max_size=3), seeds)
def test_slicing(indices, seed):
    hypothesis.assume(np.zeros((3, 3, 3))[tuple(indices)].size)
    check_gradients(
        "StridedSliceGrad", lambda x: x[(slice(None), *indices)], seed, *normal(seed, (2, 3, 3, 3))
    )


@pytest.mark.parametrize(
    "index",
    [np.s_[..., 0], np.s_[:, None], np.s_[:, 1:, ..., None, -1], np.s_[..., ::-2], np.s_[:, :2, ::2]],
    ids=str,
)
@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 3, 2, 3)])
def test_slicing_with_an_ellipsis_new_axes_and_steps(index, shape):
    check_gradients("StridedSliceGrad", lambda x: x[index], 0, *normal(0, shape))


@pytest.mark.parametrize("is_binary", [False, True])
def test_counting_ids(is_binary):
    def counts(batch):
        ids, weights = tf.cast(batch, tf.int32), tf.zeros([0])
        return raw.DenseBincount(input=ids, size=4, weights=weights, binary_output=is_binary)

    check("DenseBincount", counts, batch=np.float32([[0, 3, 3], [4, 1, 9]]))


@pytest.mark.parametrize("op", ["IsFinite", "IsInf"])
def test_infinity_is_still_seen_after_arithmetic(op):
    x = np.float32([np.nan, np.inf, -np.inf, 0, -1e38, 3e38, -3e38] * 3)
    check(
        op, lambda batch: [getattr(raw, op)(x=value) for value in (batch, batch * 2, batch + batch)], batch=x
    )


@examples(5)
@hypothesis.given(st.integers(1, 6), st.integers(1, 9), st.sampled_from([np.int32, np.int64]), seeds)
def test_cross_entropies(rows, classes, dtype, seed):
    logits, scores = normal(seed, (rows, classes), (rows, classes))
    check(
        "SoftmaxCrossEntropyWithLogits",
        lambda batch, batch_y: raw.SoftmaxCrossEntropyWithLogits(features=batch, labels=batch_y),
        batch=logits * 40,
        batch_y=np.abs(scores),
    )
    check(
        "SparseSoftmaxCrossEntropyWithLogits",
        lambda batch, batch_y: raw.SparseSoftmaxCrossEntropyWithLogits(features=batch, labels=batch_y),
        batch=logits * 40,
        batch_y=scores.argmax(1).astype(dtype),
    )


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_fails_as_in_tensorflow(label):
    with pytest.raises(InputError, match="out of range"):
        check(
            "SparseSoftmaxCrossEntropyWithLogits",
            lambda batch, batch_y: raw.SparseSoftmaxCrossEntropyWithLogits(features=batch, labels=batch_y),
            batch=np.zeros((2, 3), np.float32),
            batch_y=np.int64([0, label]),
        )


@pytest.mark.parametrize(("layout", "training"), [("NHWC", False), ("NHWC", True), ("NCHW", True)])
@examples(3)
@hypothesis.given(st.lists(st.integers(2, 5), min_size=4, max_size=4), seeds)
def test_batch_norm(layout, training, shape, seed):
    x, g, statistics = normal(seed, shape, shape, (4, shape[layout.index("C")]))
    options = {"data_format": layout, "is_training": training, "epsilon": 1e-3}

    def both(batch, batch_g, statistics):
        scale, offset, mean, variance = tf.unstack(statistics)
        y = raw.FusedBatchNormV3(
            x=batch, scale=scale, offset=offset, mean=mean, variance=variance**2, **options
        )
        moments = y[3:5] if training else (mean, variance**2)
        saved = {f"reserve_space_{index}": value for index, value in enumerate((*moments, y[5]), 1)}
        return y[:3], raw.FusedBatchNormGradV3(y_backprop=batch_g, x=batch, scale=scale, **saved, **options)[
            :3
        ]

    check("FusedBatchNormGradV3", both, batch=x, batch_g=g, statistics=statistics)


@st.composite
def windows(draw, dilate=False, explicit=False, square_strides=False):
    """Returns an image's shape, a kernel's height and width, and the op's attributes."""
    small = st.integers(1, 3)
    kernel = [draw(st.integers(1, 4)), draw(st.integers(1, 4))]
    strides = [draw(small)] * 2 if square_strides else [draw(small), draw(small)]
    dilations = [draw(small), draw(small)] if dilate and draw(st.booleans()) else [1, 1]
    padding = draw(st.sampled_from(["SAME", "VALID", "EXPLICIT"][: 2 + explicit]))
    sizes = [
        (1 if padding == "SAME" else (taps - 1) * dilation + 1) + draw(st.integers(0, 6))
        for taps, dilation in zip(kernel, dilations, strict=True)
    ]
    options = {"strides": [1, *strides, 1], "padding": padding}
    if dilate:
        options["dilations"] = [1, *dilations, 1]
    if padding == "EXPLICIT":
        pads = [draw(st.integers(0, taps - 1)) for taps in kernel for _ in range(2)]
        options["explicit_paddings"] = [0, 0, *pads, 0, 0]
    return [draw(small), *sizes, draw(small)], kernel, options


def check_gradients(op, forward, seed, image, *weights, reference=None):
    (g,) = normal(seed + 1, (reference or forward)(tf.constant(image), *weights).shape)

    def gradients_of(function):
        def gradients(batch, batch_g, **weights):
            sources = [batch, *weights.values()]
            return tf.gradients(function(*sources), sources, batch_g)

        return gradients

    named = {f"w{index}": w for index, w in enumerate(weights)}
    check(op, gradients_of(forward), gradients_of(reference or forward), batch=image, batch_g=g, **named)


def check_convolution(op, convolve, window, outputs, seed):
    shape, kernel, options = window
    x, w = normal(seed, shape, (*kernel, shape[3], outputs))

    def with_spaced_kernel(x, w):
        """TensorFlow has no CPU kernels for a dilated convolution's gradients."""
        down, across = (
            np.eye((taps - 1) * step + 1, dtype=np.float32)[::step]
            for taps, step in zip(kernel, options["dilations"][1:3], strict=True)
        )
        spaced = tf.einsum("hwio,hy,wx->yxio", w, down, across)
        return convolve(input=x, filter=spaced, **{**options, "dilations": [1] * 4})

    def forward(x, w):
        return convolve(input=x, filter=w, **options)

    check_gradients(op, forward, seed, x, w, reference=with_spaced_kernel)


@examples(40)
@hypothesis.given(windows(dilate=True, explicit=True), st.integers(1, 3), seeds)
def test_convolution(window, filters, seed):
    check_convolution("Conv2DBackpropFilter", raw.Conv2D, window, filters, seed)


@examples(30)
@hypothesis.given(windows(dilate=True, square_strides=True), st.integers(1, 3), seeds)
def test_depthwise_convolution(window, multiplier, seed):
    check_convolution(
        "DepthwiseConv2dNativeBackpropFilter", raw.DepthwiseConv2dNative, window, multiplier, seed
    )


@examples(30)
@hypothesis.given(windows(), st.booleans(), seeds)
def test_max_pooling(window, ties, seed):
    shape, kernel, options = window
    (x,) = normal(seed, shape)
    x = np.round(x) if ties else x
    check_gradients("MaxPoolGrad", lambda x: raw.MaxPool(input=x, ksize=[1, *kernel, 1], **options), seed, x)


@examples(20)
@hypothesis.given(windows(), seeds)
def test_average_pooling(window, seed):
    shape, kernel, options = window
    (x,) = normal(seed, shape)
    check_gradients("AvgPoolGrad", lambda x: raw.AvgPool(value=x, ksize=[1, *kernel, 1], **options), seed, x)


@examples(5)
@hypothesis.given(windows(), seeds)
def test_upsampling(window, seed):
    shape, factors, _ = window
    check_gradients(
        "ResizeNearestNeighborGrad", tf.keras.layers.UpSampling2D(factors), seed, *normal(seed, shape)
    )


@examples(5)
@hypothesis.given(shapes, st.integers(0, 3), seeds)
def test_where_the_parts_of_a_concatenation_start(shape, axis, seed):
    axis %= len(shape)
    x, y = normal(seed, shape, [size + 2 * (place == axis) for place, size in enumerate(shape)])

    def offsets(batch_x, batch_y):
        return raw.ConcatOffset(
            concat_dim=axis, shape=[tf.shape(each) for each in (batch_x, batch_y, batch_x)]
        )

    actual = run_rule("ConcatOffset", offsets, x, y)
    np.testing.assert_array_equal(actual, offsets(x, y))


@examples(20)
@hypothesis.given(shapes, st.data())
def test_the_axes_that_undo_a_broadcast(shape, data):
    x, y = (
        np.ones(
            [
                data.draw(st.sampled_from([1, size]))
                for size in shape[data.draw(st.integers(0, len(shape) - 1)) :]
            ]
        )
        for _ in range(2)
    )
    (gradient,) = normal(0, (x + y).shape)

    def axes(x, y):
        return raw.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(y))

    for ours, theirs in zip(run_rule("BroadcastGradientArgs", axes, x, y), axes(x, y), strict=True):
        np.testing.assert_allclose(
            gradient.sum(tuple(ours)).ravel(), gradient.sum(tuple(theirs.numpy())).ravel()
        )


def run_rule(op, function, *arrays):
    """In TensorFlow, on shapes that only the run tells. A conversion would fold most of these away."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        fed = [tf.compat.v1.placeholder(array.dtype, [None] * array.ndim) for array in arrays]
        return session.run(RULES[op](function(*fed)[0].op), dict(zip(fed, arrays, strict=True)))


def test_every_rule_is_tested_here():
    in_pairs = {"FusedBatchNormV3", "Conv2DBackpropInput", "DepthwiseConv2dNativeBackpropInput"}
    source = pathlib.Path(__file__).read_text()
    assert [op for op in RULES.keys() - in_pairs - {*elementwise.OPS} if f'"{op}"' not in source] == []
