"""Runs where torch is installed. It saves models with PyTorch's own figures, or loads what `export` wrote of them.

python -m tools.torch_models.torch_side save FOLDER [GENERATED]
python -m tools.torch_models.torch_side load FOLDER
"""

import copy
import functools
import io
import json
import pathlib
import re
import sys
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tools.torch_models import catalog
from tools.torch_models.generated import generated

RATE, ROWS, CLIP = 0.1, 5, 0.5
_FOR_OPACUS = ("mlp", "cnn", "bert_with_lora")


def _made(name: str) -> catalog.Made:
    torch.manual_seed(0)
    return generated(int(name)) if name.isdecimal() else getattr(catalog, name)()


def _outputs(model: Callable[..., Any], inputs: catalog.Inputs) -> dict[str, torch.Tensor]:
    returned = model(inputs["x"]) if "x" in inputs else model(**inputs)
    return (
        dict(returned)
        if isinstance(returned, Mapping) and len(returned) > 1
        else {"y": getattr(returned, "logits", returned)}
    )


def _loss(outputs: Mapping[str, torch.Tensor], labels: Mapping[str, torch.Tensor]) -> Any:
    return sum(
        functional.cross_entropy(each.flatten(0, -2), labels[name].flatten())
        for name, each in outputs.items()
    )


def _archive(model: torch.nn.Module, inputs: catalog.Inputs) -> bytes:
    """Compressed, and with no path of this machine, so that it can be a fixture."""
    shapes = [{0: torch.export.Dim("batch")}] * len(inputs)
    arguments = ((inputs["x"],), {}) if "x" in inputs else ((), inputs)
    by_name = shapes if "x" in inputs else dict(zip(inputs, shapes, strict=True))
    torch.export.save(torch.export.export(model, *arguments, dynamic_shapes=by_name), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(small := io.BytesIO(), "w") as archive:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith(".json"):
                data = re.sub(rb'File \\"([^"]*/site-packages/|[^"]*/(?=[^/"]*\\"))', rb'File \\"', data)
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 9)
    return small.getvalue()


def _clipped_sum(
    model: torch.nn.Module, inputs: catalog.Inputs, labels: catalog.Inputs
) -> dict[str, torch.Tensor]:
    import opacus

    wrapped = opacus.GradSampleModule(model.train(), loss_reduction="mean")
    for layer in model.modules():  # Opacus records only what is in training mode.
        if isinstance(layer, torch.nn.Dropout):
            layer.eval()
        if hasattr(layer, "inplace"):  # Its hooks forbid that.
            layer.inplace = False
        if hasattr(layer, "query"):
            layer.training = False
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(trainable.values(), RATE),
        noise_multiplier=0,
        max_grad_norm=CLIP,
        expected_batch_size=ROWS,
    )
    _loss(_outputs(wrapped, inputs), labels).backward()
    optimizer.clip_and_accumulate()
    return {name: each.summed_grad for name, each in trainable.items()}


def save(name: str, folder: pathlib.Path) -> None:
    model, batch = _made(name)
    (folder / f"{name}.pt2").write_bytes(_archive(model, batch(2)))
    if name in [each.__name__ for each in catalog.WITHOUT_FIGURES]:
        return
    # A task computes in float32, whatever the weights are stored as.
    model, inputs = (
        model.float(),
        {key: v.float() if v.is_floating_point() else v for key, v in batch(ROWS).items()},
    )
    if name == "dropout":
        model.eval()
    outputs = _outputs(model, inputs)
    labels = {key: torch.randint(each.shape[-1], each.shape[:-1]) for key, each in outputs.items()}
    groups = {"data": inputs | labels, "output": outputs}
    if name in _FOR_OPACUS:
        groups["clipped"] = _clipped_sum(copy.deepcopy(model), inputs, labels)
    _loss(outputs, labels).backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    groups["after"] = model.state_dict()
    arrays = {
        f"{group}/{key}": v.detach().numpy() for group, each in groups.items() for key, v in each.items()
    }
    np.savez_compressed(folder / f"{name}.npz", **arrays)


def load(name: str, folder: pathlib.Path) -> float:
    """The largest difference between the outputs of both exports and those of PyTorch's own trained model."""
    import safetensors.torch

    arrays = {key: torch.from_numpy(value) for key, value in np.load(folder / f"{name}.npz").items()}
    (theirs, batch), ours = _made(name), _made(name)[0]
    theirs.load_state_dict({key[6:]: value for key, value in arrays.items() if key.startswith("after/")})
    ours.load_state_dict(safetensors.torch.load_file(folder / f"{name}.out.safetensors"), strict=True)
    inputs = batch(ROWS)
    expected = _outputs(theirs, inputs)
    found = [
        _outputs(each, inputs) for each in (ours, torch.export.load(folder / f"{name}.out.pt2").module())
    ]
    return max(float((each[key] - expected[key]).abs().max().detach()) for each in found for key in expected)


def main(action: str, place: str, count: str = "0") -> None:
    folder = pathlib.Path(place)
    if action == "load":
        names = [path.name.partition(".")[0] for path in sorted(folder.glob("*.out.pt2"))]
        print(json.dumps(dict(zip(names, map(functools.partial(load, folder=folder), names), strict=True))))
        return
    folder.mkdir(parents=True, exist_ok=True)
    kinds = (*catalog.PLAIN, *catalog.FROM_TRANSFORMERS, *catalog.WITHOUT_FIGURES)
    for name in [*(each.__name__ for each in kinds), *map(str, range(int(count)))]:
        save(name, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
