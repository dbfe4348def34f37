"""Builds each model that torch_side.py saved, simulates one step on each runtime, and compares it with PyTorch's.

Beside each model it leaves NAME.out.safetensors and NAME.out.pt2, for torch_side.py to load.
"""

import argparse
import json
import pathlib
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

import task_builder
from task_builder.support.diagnostics import InputError, Severity

TOLERANCE = 2e-5  # Of the largest value in an array, or of 1 if that is more.
RUNTIMES = ("tensorflow", "litert")
Arrays = Mapping[str, np.ndarray]

# Every client has the same batch and the noise is negligible, so a round is one step of SGD at 0.1.
_SPEC = """
population_name: "step"
mode: TRAINING_ONLY
label_name: "y"
model { loss: "sparse_categorical_crossentropy"  adapted_to_public_data: true }
policies { model_release_policy { num_max_training_rounds: 1 } dataset_policy { batch_size: 64 } }
federated_learning { learning_process { client_learning_rate: 0.1 runtime_config { report_goal: 2 } } }
differential_privacy { noise_multiplier: 1e-14 clip_norm: 1e4 sampling: NONE }
"""
_DTYPES = {"F32": "<f4", "I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?"}


def group(found: Arrays, prefix: str) -> dict[str, np.ndarray]:
    return {key.removeprefix(f"{prefix}/"): found[key] for key in found if key.startswith(f"{prefix}/")}


def read_safetensors(path: pathlib.Path) -> dict[str, np.ndarray]:
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(data[start:][slice(*each["data_offsets"])], _DTYPES[each["dtype"]]).reshape(
            each["shape"]
        )
        for name, each in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def distance(ours: Arrays, theirs: Arrays) -> float:
    if ours.keys() != theirs.keys():
        raise AssertionError(f"only one side has {ours.keys() ^ theirs.keys()}")
    gaps = (
        np.abs(ours[name] - 1.0 * value).max(initial=0) / np.abs(1.0 * value).max(initial=1)
        for name, value in theirs.items()
    )
    return float(np.max(list(gaps)))


def built(model: pathlib.Path, folder: pathlib.Path) -> task_builder.Bundle:
    (spec := folder / "spec.textproto").write_text(_SPEC)
    options = task_builder.Options(skip_dp_check=True, targets=["tff", "edge"])
    return task_builder.build(spec, options, model=model, output_dir=folder / "bundle")


def two_clients_with(batch: Arrays, folder: pathlib.Path) -> pathlib.Path:
    clients = np.repeat([0, 1], len(next(iter(batch.values()))))
    twice: dict[str, Any] = {name: np.concatenate([each, each]) for name, each in batch.items()}
    np.savez(path := folder / "data.npz", client=clients, **twice)
    return path


def stepped(model: pathlib.Path, batch: Arrays, folder: pathlib.Path) -> dict[str, dict[str, np.ndarray]]:
    """The state_dict after the step, by runtime. The exports stay in the folder."""
    bundle, data = built(model, folder), two_clients_with(batch, folder)
    for runtime in RUNTIMES:
        options = task_builder.SimulationOptions(run_dir=folder / runtime, device_runtime=runtime)
        task_builder.simulate(bundle, data, options)
        for form in ("safetensors", "pt2"):
            task_builder.export(bundle, max((folder / runtime).rglob("*.ckp")), folder / f"{runtime}.{form}")
    return {runtime: read_safetensors(folder / f"{runtime}.safetensors") for runtime in RUNTIMES}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("names", nargs="*", help="only these models")
    arguments = parser.parse_args()
    saved = sorted(path.stem for path in arguments.folder.glob("*.npz") if path.stem != "dropout")
    distances, refused = {}, 0
    for name in arguments.names or saved:
        found = dict(np.load(arguments.folder / f"{name}.npz"))
        with tempfile.TemporaryDirectory() as scratch:
            try:
                after = stepped(arguments.folder / f"{name}.pt2", group(found, "data"), pathlib.Path(scratch))
            except InputError as refusal:
                errors = [each.message for each in refusal.diagnostics if each.severity is Severity.ERROR]
                print(name, "is refused:", *errors, flush=True)
                refused += 1
                continue
            for form in ("safetensors", "pt2"):
                shutil.copy(pathlib.Path(scratch, f"litert.{form}"), arguments.folder / f"{name}.out.{form}")
        distances[name] = [distance(each, group(found, "after")) for each in after.values()]
        print(name, *(f"{each:.1e}" for each in distances[name]), flush=True)
    differing = [name for name, each in distances.items() if not np.max(each) <= TOLERANCE]
    print(
        f"{len(distances) - len(differing)} match; {refused} are refused; {len(differing)} differ", *differing
    )
    return int(bool(differing))


if __name__ == "__main__":
    raise SystemExit(main())
