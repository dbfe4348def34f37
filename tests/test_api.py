import ast
import pathlib

import pytest

import task_builder


def test_each_public_name_loads_and_is_known_to_type_checkers():
    tree = ast.parse(pathlib.Path(task_builder.__file__).read_text())
    typed = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname}
    assert typed == set(task_builder.__all__)
    assert all(getattr(task_builder, name).__name__ == name for name in typed)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'compile'"):
        task_builder.compile  # noqa: B018
