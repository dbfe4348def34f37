"""Cuts a client graph at its loop over batches, into what comes before, one step, and what comes after."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph import bodies
from task_builder.compiler.graph.bodies import Body
from task_builder.compiler.graph.internals import GraphDef, NodeDef
from task_builder.compiler.graph.nodes import Mark, constant, library_of, make_node, node_name, placeholder
from task_builder.compiler.graph.pool import NodePool
from task_builder.compiler.graph.probing import with_batch_size
from task_builder.compiler.litert.rewrite import prepare
from task_builder.runtime.round.graphs import Graph, Port, Role, with_role

_STEP = "step/"
_UNIFORM, _NORMAL = "RandomUniform", "RandomStandardNormal"


@dataclasses.dataclass(frozen=True)
class Pieces:
    """A value has the same port name in every graph that makes or takes it."""

    broadcast: tuple[Port, ...]  # Less the frozen weights, which are constants now.
    state: tuple[Port, ...]
    batch: tuple[Port, ...]  # The schema's features, in order, and then what the host computes of them.
    # In place of the step's random ops, such as Dropout's: vectors that are long enough for a full batch.
    uniform: tuple[Port, ...]
    normal: tuple[Port, ...]
    epochs: int
    begin: Graph  # From the broadcast to the state.
    step: Graph  # From the state, a batch and the draws to the state.
    finish: Graph  # From the broadcast and the state to the uploads.


def cut_client(
    client: Graph, frozen: Mapping[str, np.ndarray], batch_size: int, from_host: Mapping[str, tuple[int, ...]]
) -> Pieces:
    """The graphs that come out are rewritten for LiteRT.

    `frozen` has the value of each port of frozen weights. `from_host` has the model's nodes whose values the step
    is to be given, each with the shape of one example's.
    """
    graph, results = prepare(GraphDef.FromString(client.graph_def), [p.tensor for p in client.outputs])
    pool = NodePool()
    pool.nodes, pool.library = {node.name: node for node in graph.node}, library_of(graph)
    for port in with_role(client.inputs, Role.FROZEN_WEIGHTS):
        pool.nodes[node_name(port.tensor)] = constant(node_name(port.tensor), frozen[port.name])
    broadcast = tuple(port for port in client.inputs if port.role not in (Role.FROZEN_WEIGHTS, Role.EXAMPLES))

    # A loop takes the dataset, the values that it carries and those that it captures. So does its function,
    # with a batch between the two.
    loops = [node for node in graph.node if node.op == "ReduceDataset"]
    step = bodies.from_function(pool.library[loops[0].attr["f"].func.name], pool.library)
    carried, starts = len(step.results), loops[0].input[1:]
    _require_one_chain(loops, carried)
    own = len(step.arguments)
    step = given_by_host(step, from_host)
    sized = with_batch_size(step, batch_size)
    arguments = _add_step(pool, step)
    batch = arguments[carried : carried + own - len(starts)] + arguments[own:]
    values = [port for port in arguments if port not in batch]
    first = dict(zip(values, starts, strict=True))
    following = {port: port.tensor for port in values}
    following |= {port: _STEP + result for port, result in zip(values, step.results, strict=False)}

    # What read the last loop's results reads the state instead.
    ends = {f"{loops[-1].name}:{index}": port.tensor for index, port in enumerate(values[:carried])}
    for node in graph.node:
        node.input[:] = [ends.get(tensor, tensor) for tensor in node.input]
    uploads = [
        dataclasses.replace(p, tensor=ends.get(r, r)) for p, r in zip(client.outputs, results, strict=True)
    ]

    sent = {node_name(port.tensor) for port in broadcast}
    for port in values:
        if following[port] == port.tensor and sent.isdisjoint(pool.ancestors([first[port]])):
            # It is the same on every device and in every step, so the converter may fold it.
            pool.nodes[port.name] = make_node(port.name, "Identity", [first[port]], T=tf.as_dtype(port.dtype))
    state = _live(pool, following, uploads)
    uniform, normal = (_feed_draws(pool, sized, op) for op in (_UNIFORM, _NORMAL))

    def state_at(tensors: Mapping[Port, str]) -> list[Port]:
        return [dataclasses.replace(port, tensor=tensors[port]) for port in state]

    return Pieces(
        broadcast=broadcast,
        state=state,
        batch=tuple(batch),
        uniform=uniform,
        normal=normal,
        epochs=len(loops),
        begin=pool.cut(broadcast, state_at(first)),
        step=pool.cut([*state, *batch, *uniform, *normal], state_at(following)),
        finish=pool.cut([*broadcast, *state], uploads),
    )


def _require_one_chain(loops: Sequence[NodeDef], carried: int) -> None:
    """Each epoch is a loop. The host may run them as one only if each goes on from the one before."""
    for before, loop in itertools.pairwise(loops):
        expected = [*(f"{before.name}:{index}" for index in range(carried)), *before.input[1 + carried :]]
        if loop.attr["f"] != before.attr["f"] or list(loop.input[1:]) != expected:
            raise ValueError("the client graph's loops are not the epochs of one training")


def _add_step(pool: NodePool, step: Body) -> list[Port]:
    """Returns its arguments."""
    for name, node in {**{each.name: each for each in step.arguments}, **step.nodes}.items():
        pool.nodes[_STEP + name] = copy = NodeDef()
        copy.CopyFrom(node)
        copy.name, copy.input[:] = _STEP + name, [_STEP + tensor for tensor in node.input]
    return [port_of(pool.nodes[_STEP + node.name]) for node in step.arguments]


def port_of(node: NodeDef) -> Port:
    """For a Placeholder."""
    dtype, shape = tf.as_dtype(node.attr["dtype"].type), tf.TensorShape(node.attr["shape"].shape)
    return Port(node.name, f"{node.name}:0", dtype.name, tuple(shape))


def given_by_host(step: Body, shapes: Mapping[str, tuple[int, ...]]) -> Body:
    """Adds an argument for each node. It may have several copies, and an unused one is gone."""
    nodes, arguments = dict(step.nodes), list(step.arguments)
    aliases: dict[str, str] = {}
    for name, shape in shapes.items():
        copies = [node for label, node in Mark.LOOKED_UP.among(step.nodes.values()) if label == [name]]
        dtype = copies[0].attr["T"].type if copies else tf.float32
        arguments.append(argument := placeholder(f"{name}.given", dtype, (None, *shape)))
        nodes[argument.name] = argument
        aliases |= {f"{node.name}:0": f"{argument.name}:0" for node in copies}
    return dataclasses.replace(step.reconnected(nodes, aliases), arguments=tuple(arguments))


def _live(pool: NodePool, following: Mapping[Port, str], uploads: Sequence[Port]) -> tuple[Port, ...]:
    """The values that an upload depends on, through any number of steps."""
    live: tuple[Port, ...] = ()
    while True:
        needed = set(
            pool.ancestors([*(port.tensor for port in uploads), *(following[port] for port in live)])
        )
        found = tuple(p for p in following if p.name in needed and pool.nodes[p.name].op == "Placeholder")
        if found == live:
            return live
        live = found


def _feed_draws(pool: NodePool, sized: tf.Graph, op: str) -> tuple[Port, ...]:
    """LiteRT's own random ops cannot be seeded to any use: a seeded one starts again when a batch's size changes."""
    ports = []
    for random in (each for each in sized.get_operations() if each.type == op):
        size, name = random.outputs[0].shape.num_elements(), _STEP + random.name
        if size is None or random.outputs[0].dtype != tf.float32:
            continue  # It stays, and the program is refused for it.
        shape, index_type = pool.nodes[name].input[0], random.inputs[0].dtype
        ports.append(pool.placeholder(f"{name}.draws", "float32", (size,)))
        zero = pool.put(constant(f"{name}.zero", [0], index_type))
        count = pool.add(f"{name}.count", "Prod", [shape, zero], T=index_type, Tidx=index_type)
        pool.node(count).attr["keep_dims"].b = True
        taken = pool.add(
            f"{name}.taken", "Slice", [ports[-1].tensor, zero, count], T=tf.float32, Index=index_type
        )
        pool.nodes[name] = make_node(name, "Reshape", [taken, shape], T=tf.float32, Tshape=index_type)
    return tuple(ports)
