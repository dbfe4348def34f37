"""The rows that time whole commands."""

import pathlib
import sys
from collections.abc import Callable, Iterator

from tools import soak_service
from tools.bench import inputs
from tools.bench.timing import Figure, Row, and_also, at_most, call, command, in_turns

BUILD_TASK = pathlib.Path(sys.executable).with_name("build_task")


def _build(
    folder: pathlib.Path, spec: pathlib.Path, model: pathlib.Path, targets: str = "tff,odp"
) -> Callable[[], Figure]:
    places = "--config", spec, "--saved_model", model, "--output_dir", folder / "bundle"
    return command(BUILD_TASK, *places, "--targets", targets)


def start_up(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    spec, model = inputs.sample(folder)
    (folder / "broken.textproto").write_text("policies { dataset_policy { batch_size: 3 }")
    digits = inputs.PLANS / "digits/spec.textproto", folder / "digits/model.keras"
    goals = {
        "Cold build of the sample": (_build(folder, spec, model), 1.7),
        "Cold build of plans/digits for `tff,edge`": (_build(folder, *digits, "tff,edge"), 1.3),
        "Cold build of a 50-layer model": (_build(folder, spec, folder / "50_layers.keras"), 3),
        "`check` on the sample": (command(BUILD_TASK, "check", "--config", spec), 0.25),
        "`--help`": (command(BUILD_TASK, "--help"), 0.06),
        "A spec with a syntax error": (
            command(BUILD_TASK, "--config", folder / "broken.textproto", status=2),
            0.06,
        ),
    }
    # Without Python's shutdown, which build_task skips too.
    importing = command(sys.executable, "-c", "import os, tensorflow_federated; os._exit(0)")
    baseline, *figures = in_turns([importing, *(measure for measure, _ in goals.values())], repeats)
    for (name, (_, limit)), figure in zip(goals.items(), figures, strict=True):
        yield at_most(f"{name}, against importing TFF", figure, baseline, limit)


def warm_service(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    spec, model = inputs.sample(folder)
    body = soak_service.request_body(spec, model, str(folder / "served"))
    with soak_service.serving(model, str(folder / "served"), workers=1) as (server, url):
        request = call(lambda: soak_service.post_build(url, body))
        request()
        warm, cold = in_turns([request, _build(folder, spec, model)], repeats)
        resident = sum(soak_service.resident_mib(server))
    yield at_most("A build in a warm `serve`, against a cold one", Figure(warm.seconds, resident), cold, 0.5)


def largest(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    spec = inputs.write_spec(folder / "largest.textproto", mechanism="BLT", separation=100)
    figure = _build(folder, spec, folder / "25M.keras")()
    name = "Build of 25M parameters with BLT"
    yield Row(name, f"{figure.seconds:.3g} s", "", "", "< 5 GiB", figure.peak_mib < 5120, figure.peak_mib)


def recurrent(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    spec = inputs.write_spec(folder / "recurrent.textproto")
    builds = [_build(folder, spec, folder / f"{n}_steps.keras", "tff,nvflare") for n in (20, 200)]
    short, long = in_turns(builds, repeats)
    yield at_most("Build for `tff,nvflare`, from an LSTM of 20 steps to 200", long, short, 2)


def scaling(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    spec, model = inputs.sample(folder)
    pairs = {
        "100 to 1,000 tensors": [_build(folder, spec, folder / f"{n}_layers.keras") for n in (50, 500)],
        "2.5M to 25M parameters": [_build(folder, spec, folder / f"{n}.keras") for n in ("2.5M", "25M")],
    }
    specs = (
        inputs.write_spec(folder / f"{n}.textproto", mechanism="BLT", rounds=n, separation=100)
        for n in (1000, 10_000)
    )
    pairs["1,000 to 10,000 rounds with BLT"] = [_build(folder, each, model) for each in specs]
    for name, measures in pairs.items():
        usual, large = in_turns(measures, repeats)
        growth = large.peak_mib / usual.peak_mib
        row = at_most(f"Build, from {name}", large, usual, 3 if "tensors" in name else 10)
        yield and_also(
            row, f"{growth:.1f}× the memory", "≤ 10× and 4 GiB", growth <= 10 and large.peak_mib < 4096
        )
