"""Refuses a model that could read or write files or call Python, without running any part of it.

Loading runs no graph from a file and checks each op that it keeps. This check is for models from strangers: it
also refuses what loading would pass over, and links that lead out of the model's folder.
"""

import pathlib
import re
from typing import Any

from task_builder.compiler.graph.nodes import library_of, reachable_functions
from task_builder.models import containers, failures, op_rules, sources
from task_builder.models.formats import FORMATS, Format, named
from task_builder.models.keras.keras2.files import read_configuration
from task_builder.support.diagnostics import InputError

# The functions that TensorFlow adds to every SavedModel, and the ops that only they may use. They are never run.
_SAVER_FUNCTION = re.compile(r"__inference__traced_(save|restore)_\d+")
_SAVER_OPS = ("MergeV2Checkpoints", "RestoreV2", "SaveV2", "ShardedFilename")


def refuse_unsafe_model(path: pathlib.Path) -> None:
    with failures.reading(path):
        if path.is_dir():
            _refuse_links(path)
        file_format = sources.identify(path)
        if not (entry := FORMATS[file_format]).screen:
            raise InputError.of(f"a {entry.kind} cannot be checked for safety", "build it with build_task")
        named(entry.screen)(path, file_format)


def screen_keras2(path: pathlib.Path, file_format: Format) -> None:
    read_configuration(path, file_format)
    if file_format is Format.KERAS2_H5:
        containers.check_hdf5(path)
    elif file_format is Format.KERAS2_ARCHIVE:
        with containers.archived_weights(path):
            pass
    else:
        screen_saved_model(path, file_format)


def screen_saved_model(path: pathlib.Path, _: Format) -> None:
    _refuse_unsafe_ops(sources.read_meta_graph(path))
    with containers.saved_variables(path):
        pass


def _refuse_links(folder: pathlib.Path) -> None:
    for entry in folder.rglob("*"):
        if not entry.resolve().is_relative_to(folder.resolve()) or not (entry.is_file() or entry.is_dir()):
            raise InputError.of(
                f"{str(entry.relative_to(folder))!r} is a special file, or a link that leads out of the model",
                "put a copy of the file in its place",
            )


def _refuse_unsafe_ops(meta_graph: Any) -> None:
    graph, saver = meta_graph.graph_def, meta_graph.saver_def
    functions = library_of(graph)
    saver_calls = {saver.save_tensor_name.partition(":")[0], saver.restore_op_name}
    savers = {name for name in functions if _SAVER_FUNCTION.fullmatch(name)}
    savers -= set(meta_graph.object_graph_def.concrete_functions)
    others = [node for node in graph.node if node.name not in saver_calls]
    others += [node for name in functions.keys() - savers for node in functions[name].node_def]
    savers -= reachable_functions(others, functions).keys()
    bodies = [
        ("", graph.node),
        *((function.signature.name, function.node_def) for function in graph.library.function),
    ]
    for name, nodes in bodies:
        for node in nodes:
            for op in op_rules.ops_named_by(node, functions):
                is_saving = name in savers and op in _SAVER_OPS
                if not (op_rules.is_pure(op) or op_rules.only_keeps_state(op) or is_saving):
                    raise op_rules.refusal_of(op, node.name)
