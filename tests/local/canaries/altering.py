"""Copies of a bundle with a fault in its graphs, and a manifest that fits them."""

import dataclasses
import shutil

import numpy as np

from task_builder.bundle import layout
from task_builder.bundle.manifest import hash_files, read_manifest
from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import constant, make_node, node_name


def altered(bundle, folder, alter, *graphs):
    """`alter` changes a GraphDef in place, and returns whether it found anything to change."""
    shutil.copytree(bundle, folder)
    changed = []
    for path in (folder / layout.ROUNDS / layout.TRAINING).glob("*.pb"):
        if path.stem in graphs:
            graph = GraphDef.FromString(path.read_bytes())
            changed.append(alter(graph))
            path.write_bytes(graph.SerializeToString())
    assert any(changed)
    manifest = read_manifest(folder)
    files = {name: record for name, record in hash_files(folder).items() if name in manifest.files}
    (folder / layout.MANIFEST).write_text(dataclasses.replace(manifest, files=files).to_json())
    return folder


NOISING = ("result", "drawing_result", "step")
CLIPPING = ("client", "protect", "clip")


def _replace_draws(graph, replacement):
    draws = [node for node in graph.node if node.name.rpartition("/")[2].startswith("standard_normal_draw")]
    for draw in draws:
        new = replacement(draw, [dim.size for dim in draw.attr["shape"].shape.dim])
        for node in graph.node:
            node.input[:] = [new[-1].name if node_name(each) == draw.name else each for each in node.input]
        graph.node.extend(new)
    return bool(draws)


def scaled_noise(factor):
    def scaled(draw, _):
        scale = constant(f"{draw.name}/scale", factor, np.float64)
        product = make_node(f"{draw.name}/scaled", "Mul", [draw.name, scale.name])
        product.attr["T"].CopyFrom(scale.attr["dtype"])
        return [scale, product]

    return lambda graph: _replace_draws(graph, scaled)


def same_noise(graph):
    generator = np.random.default_rng(0)
    return _replace_draws(
        graph, lambda draw, shape: [constant(f"{draw.name}/same", generator.normal(size=shape))]
    )


def no_clipping(graph):
    """A clip's scale is limit / max(norm, limit); at a site it is sign(limit) / max(norm / limit, 1)."""
    nodes = {node.name: node for node in graph.node}
    pairs = [(node, nodes[node_name(node.input[1])]) for node in graph.node if node.op == "RealDiv"]
    clips = [
        below
        for scale, below in pairs
        if below.op == "Maximum"
        and (below.input[1] == scale.input[0] or nodes[node_name(scale.input[0])].op == "Sign")
    ]
    for node in clips:
        node.input[0] = node.input[1]
    return bool(clips)
