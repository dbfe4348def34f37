"""Marks the functions of a site's own training script."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ....runtime.server.errors import JobError

Function = TypeVar("Function", bound=Callable[..., Any])

_ROLES = "federated_roles"


def train(function: Function) -> Function:
    """The function gets the global model, an FLModel, and returns an FLModel of new weights or a difference."""
    return _mark(function, "train")


def evaluate(function: Function) -> Function:
    """The function gets the global model, an FLModel, and returns a float or a dict of floats."""
    return _mark(function, "evaluate")


def _mark(function: Function, role: str) -> Function:
    try:
        inspect.signature(function).bind("model")
    except TypeError:
        raise JobError(
            f"@{role} goes on a function that takes the global model as its first argument; "
            "give any other argument a default"
        ) from None
    setattr(function, _ROLES, (*getattr(function, _ROLES, ()), role))
    return function


def find(namespace: Mapping[str, Any], role: str) -> Callable[..., Any] | None:
    """The function that a script marked, or imported marked."""
    marked = {
        id(value): value for value in namespace.values() if role in inspect.getattr_static(value, _ROLES, ())
    }
    if len(marked) > 1:
        raise JobError(f"the script has {len(marked)} functions marked @{role}; keep one")
    return next(iter(marked.values()), None)
