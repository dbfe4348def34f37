"""A plan's changes to a spec, and how they are shown."""

import dataclasses
import functools
from typing import Any

from task_builder.proto import spec_pb2
from task_builder.spec.resolve.limits import shown
from task_builder.spec.text.editing import Changes, changed_config
from task_builder.spec.text.schema import all_fields, is_repeated
from task_builder.spec.text.spec import Spec


def changed_spec(spec: Spec, changes: Changes) -> Spec:
    return dataclasses.replace(spec, config=changed_config(spec.config, changes))


def value_of(config: spec_pb2.TaskConfig, path: str) -> Any:
    """In the form of a change: None if it is unset, and an enum's name."""
    field = all_fields()[path]
    value: Any = functools.reduce(getattr, path.split("."), config)
    if not value:
        return None
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    return list(value) if is_repeated(field) else value


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(value) if isinstance(value[0], str) else f"{len(value):,} values"
    return "unset" if value is None else value if isinstance(value, str) else shown(value)


def differences(config: spec_pb2.TaskConfig, changes: Changes) -> list[tuple[str, str, str]]:
    """Each field's path, with its value before and after."""
    return [(path, _shown(value_of(config, path)), _shown(value)) for path, value in changes.items()]
