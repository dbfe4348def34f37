"""Exports a torch.nn.Module that the Python API was given. Only this file imports torch, and only then."""

import contextlib
import pathlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from task_builder.support.diagnostics import InputError


def is_module(model: Any) -> bool:
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__)


def _refuse_backward_hooks(module: Any) -> None:
    for name, part in (*module.named_modules(), *module.named_parameters()):
        if getattr(part, "_backward_hooks", None) or getattr(part, "_backward_pre_hooks", None):
            raise InputError.of(
                f"{repr(name) if name else 'the module'} has a backward hook, which an export does not hold",
                "remove it, and change gradients in forward: x.detach() + scale * (x - x.detach())",
            )


@contextlib.contextmanager
def as_pt2(module: Any, example_inputs: Any) -> Iterator[pathlib.Path]:
    """Yields a temporary file. `example_inputs` is a tensor, a tuple of arguments, or a dict of keyword arguments."""
    if not is_module(module) or example_inputs is None:
        found = (
            "a PyTorch module needs example_inputs"
            if is_module(module)
            else "example_inputs is only for a PyTorch module"
        )
        raise InputError.of(found, "pass model=module and example_inputs=(x,), where x is made-up rows")
    import torch

    _refuse_backward_hooks(module)
    batch = torch.export.Dim("batch")

    def doubled(value: Any) -> Any:
        """One row would fix the batch size, and one tensor for two inputs would merge them."""
        return torch.cat([value[:1], value[:1]]) if torch.is_tensor(value) else value

    def dynamic(value: Any) -> Any:
        return {0: batch} if torch.is_tensor(value) else None

    with tempfile.TemporaryDirectory() as folder:
        try:
            if isinstance(example_inputs, Mapping):
                named = {name: doubled(each) for name, each in example_inputs.items()}
                program = torch.export.export(
                    module, (), named, dynamic_shapes={n: dynamic(v) for n, v in named.items()}
                )
            else:
                listed = tuple(
                    map(
                        doubled,
                        example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs],
                    )
                )
                program = torch.export.export(module, listed, dynamic_shapes=list(map(dynamic, listed)))
            torch.export.save(program, path := pathlib.Path(folder, "model.pt2"))
        except Exception as cause:  # It passes on whatever the module's own code raises.
            reason = next(iter(str(cause).strip().splitlines()), type(cause).__name__)[:400]
            help = "make its forward work for any batch size, with no branch on a tensor's values"
            raise InputError.of(f"PyTorch cannot export the module: {reason}", help) from cause
        yield path
