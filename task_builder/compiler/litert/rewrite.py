"""The pass that applies the rules to a graph and to every function that it uses.

A rule takes an op and returns a tensor for each of its outputs, made of ops that convert to TFLite built-ins.
It returns None to leave the op alone. The batch's size is unknown to it; other sizes usually are known.
The ops that a rule makes go through the rules in their turn.
"""

import dataclasses
from collections.abc import Sequence

from task_builder.compiler.graph import bodies
from task_builder.compiler.graph.bodies import Body, Rule
from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import function_references, library_of, unseed
from task_builder.compiler.graph.probing import fix_shapes
from task_builder.compiler.litert.rules import algebra, convolution, elementwise, pooling, shapes

RULES: dict[str, Rule] = {
    "AvgPoolGrad": pooling.avg_pool_grad,
    "BatchMatMulV2": algebra.batch_matmul,
    "BroadcastGradientArgs": shapes.broadcast_gradient_args,
    "ConcatOffset": shapes.concat_offset,
    "Conv2DBackpropFilter": convolution.filter_grad,
    "Conv2DBackpropInput": convolution.input_grad,
    "DenseBincount": algebra.bincount,
    "DepthwiseConv2dNativeBackpropFilter": convolution.depthwise_filter_grad,
    "DepthwiseConv2dNativeBackpropInput": convolution.depthwise_input_grad,
    "EluGrad": elementwise.elu_grad,
    "Erf": elementwise.erf,
    "FusedBatchNormGradV3": algebra.batch_norm_grad,
    "FusedBatchNormV3": algebra.batch_norm,
    "IsFinite": elementwise.is_finite,
    "IsInf": elementwise.is_inf,
    "L2Loss": algebra.l2_loss,
    "LeakyReluGrad": elementwise.leaky_relu_grad,
    "MatMul": algebra.matmul,
    "MaxPoolGrad": pooling.max_pool_grad,
    "ReciprocalGrad": elementwise.reciprocal_grad,
    "Relu6Grad": elementwise.relu6_grad,
    "ReluGrad": elementwise.relu_grad,
    "ResizeNearestNeighborGrad": pooling.resize_nearest_grad,
    "ReverseV2": shapes.reverse,
    "SeluGrad": elementwise.selu_grad,
    "ShapeN": shapes.shape_n,
    "SoftmaxCrossEntropyWithLogits": algebra.softmax_cross_entropy,
    "Softplus": elementwise.softplus,
    "Softsign": elementwise.softsign,
    "SoftsignGrad": elementwise.softsign_grad,
    "SparseSoftmaxCrossEntropyWithLogits": algebra.sparse_softmax_cross_entropy,
    "StridedSliceGrad": shapes.strided_slice_grad,
    **dict.fromkeys(elementwise.OPS, elementwise.merge_axes),
}


# Each gives back its inputs. What they do for gradients and for shapes is done by now.
_PASS_THROUGH = ("Identity", "IdentityN", "Snapshot", "StopGradient", "PreventGradient")


def prepare(
    graph: GraphDef, results: Sequence[str], *, takes_a_batch: bool = False
) -> tuple[GraphDef, tuple[str, ...]]:
    """Returns what the results need, with calls inlined and the rules applied; and their names in it.

    Functions are named afresh, since TensorFlow's names count everything the process has traced.
    With `takes_a_batch`, the unknown first dimension of any Placeholder is the batch.
    """
    library = library_of(graph)
    prepared = GraphDef(versions=graph.versions)
    new_names: dict[str, str] = {}

    def finish(body: Body) -> Body:
        body = bodies.with_rules(body, RULES).bypassing(_PASS_THROUGH)
        for node in body.nodes.values():
            unseed(node)
            for reference in function_references(node):
                reference.name = add_function(reference.name, node.op)
        return body

    def add_function(name: str, caller: str) -> str:
        if name not in new_names:
            body = bodies.from_function(library[name], library)
            function = bodies.to_function(finish(fix_shapes(body) if caller == "ReduceDataset" else body))
            function.signature.name = new_names[name] = f"f{len(new_names)}_"
            prepared.library.function.append(function)
        return new_names[name]

    main = bodies.from_graph(graph.node, results, library)
    if takes_a_batch:
        arguments = tuple(node for node in main.nodes.values() if node.op == "Placeholder")
        main = fix_shapes(dataclasses.replace(main, arguments=arguments))
    main = finish(main)
    prepared.node.extend(main.nodes.values())
    return prepared, main.results
