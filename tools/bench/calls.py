"""The rows that time calls within one process. Run as a module, it measures one group of them."""

import dataclasses
import importlib.util
import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import task_builder
from tools.bench import inputs
from tools.bench.rounds import BATCH, made_up
from tools.bench.timing import Figure, Row, and_also, at_most, call, faster, in_turns

DEVICE_EXAMPLES = 300


def calibration(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    import dp_accounting

    from task_builder.privacy.mechanisms import Mechanism
    from task_builder.privacy.plan import PrivacyRequest, Sampling
    from task_builder.privacy.planner import plan_privacy

    noise = {}
    request = PrivacyRequest(
        Mechanism.FIXED_GAUSSIAN,
        1000,
        0,
        None,
        Sampling.POISSON,
        3_000_000,
        2,
        2,
        10,
        1 / 3e6,
        None,
        0.1,
        None,
    )

    def ours() -> None:
        for name, module in list(sys.modules.items()):  # Or every run but the first would be a look-up.
            for value in vars(module).values() if name.startswith("task_builder.") else ():
                getattr(value, "cache_clear", lambda: None)()
        plan, _ = plan_privacy(request, allow_overspend=False)
        assert plan is not None
        noise["ours"] = plan.noise_multiplier

    def event(multiplier: float) -> Any:
        one = dp_accounting.PoissonSampledDpEvent(
            request.sampling_probability, dp_accounting.GaussianDpEvent(multiplier)
        )
        return dp_accounting.SelfComposedDpEvent(one, request.rounds)

    def theirs() -> None:
        noise["theirs"] = dp_accounting.calibrate_dp_mechanism(
            dp_accounting.pld.PLDAccountant, event, 10, request.delta
        )

    (figure,) = in_turns([call(ours)], repeats)
    row = faster("Calibration, against dp-accounting's", figure, call(theirs)(), 100)
    extra = noise["ours"] / noise["theirs"] - 1
    yield and_also(row, f"{extra:+.4%} noise", "≤ +0.5%", extra <= 0.005)


def _device_inputs(bundle: task_builder.Bundle, folder: pathlib.Path) -> tuple[pathlib.Path, pathlib.Path]:
    from task_builder.bundle.contents import initial_weights, read_round
    from task_builder.runtime.data import encode_examples, write_records
    from task_builder.runtime.round.checkpoints import encode_checkpoint
    from task_builder.runtime.round.runner import Runner

    with Runner(read_round(bundle, "training")) as runner:
        broadcast, schema = runner.broadcast(runner.initialize(initial_weights(bundle))), runner.round.schema
    (folder / "broadcast").write_bytes(encode_checkpoint(broadcast))
    write_records(folder / "records", encode_examples(schema, made_up(schema, DEVICE_EXAMPLES)))
    return folder / "broadcast", folder / "records"


def device(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    if inputs.ODP_SAMPLE.is_dir():
        yield _against_odps_plan(folder, repeats)


def _against_odps_plan(folder: pathlib.Path, repeats: int) -> Row:
    """Both run in the outside check's device, which can survive the iterators in ODP's plan."""
    found = importlib.util.spec_from_file_location(
        "odp_round", inputs.ODP_SAMPLE.parent / "tools" / "odp_round.py"
    )
    assert found is not None and found.loader is not None
    odp_round = importlib.util.module_from_spec(found)
    found.loader.exec_module(odp_round)

    spec, model = inputs.sample(folder)
    options = task_builder.Options(targets=["odp"])
    bundle = task_builder.build(spec, options, model=model, output_dir=folder / "sample")
    broadcast, records = _device_inputs(bundle, folder)
    their_plans = inputs.ODP_SAMPLE / "plans"
    server = odp_round.server_for((their_plans / "plan.pb").read_bytes())
    their_broadcast = server.broadcast((their_plans / "initial_state.server.ckp").read_bytes())
    our_broadcast = broadcast.read_bytes()
    plans = [
        (place / "client_only_plan.pb").read_bytes() for place in (bundle.path / "odp/training", their_plans)
    ]
    our_device, their_device = map(odp_round.Device, plans)
    measures = [
        call(lambda: our_device.run(our_broadcast, records)),
        call(lambda: their_device.run(their_broadcast, records)),
    ]
    ours, theirs = in_turns(measures, 3 * repeats)
    row = faster("The sample's flatbuffer on 300 examples, against ODP's", ours, theirs, 1)
    return and_also(
        row, f"{len(plans[0]):,} bytes against {len(plans[1]):,}", "smaller", len(plans[0]) < len(plans[1])
    )


_DEVICE_SCRIPT = """
import sys, numpy, task_builder
broadcast = numpy.fromfile(sys.argv[1] + "/first_broadcast.bin", "<f4")
task_builder.DeviceClient(sys.argv[1]).run(broadcast, {"x": numpy.random.rand(25, 784), "y": [1] * 25})
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def device_client(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    import tensorflow as tf

    from task_builder.bundle.contents import initial_weights, read_round
    from task_builder.proto import plan_pb2
    from task_builder.runtime.data import encode_examples, write_records
    from task_builder.runtime.round.checkpoints import encode_checkpoint
    from task_builder.runtime.round.runner import Runner
    from task_builder.targets.odp.phone import DeviceRunner

    spec = inputs.write_spec(folder / "client.textproto", batch_size=BATCH)
    options = task_builder.Options(targets=["litert", "odp"])
    bundle = task_builder.build(spec, options, model=folder / "mlp.keras", output_dir=folder / "client")
    with Runner(read_round(bundle, "training")) as runner:
        values, schema = runner.broadcast(runner.initialize(initial_weights(bundle))), runner.round.schema
    examples, paths = made_up(schema, 25), [folder / name for name in ("broadcast", "records", "update")]
    paths[0].write_bytes(encode_checkpoint(values))
    write_records(paths[1], encode_examples(schema, examples))
    plan = plan_pb2.ClientOnlyPlan.FromString((bundle.path / "odp/training/client_only_plan.pb").read_bytes())
    phone, client = (
        DeviceRunner(plan.tflite_graph),
        task_builder.DeviceClient(bundle.path / "litert/training"),
    )
    broadcast = client.manifest.broadcast.pack(values)
    measures = [
        call(lambda: client.run(broadcast, examples)),
        call(lambda: phone.run(paths[0], paths[1], paths[2])),
    ]
    ours, theirs = in_turns(measures, 9 * repeats)
    script = [sys.executable, "-c", _DEVICE_SCRIPT, str(bundle.path / "litert/training")]
    peak = int(subprocess.run(script, capture_output=True, check=True).stdout) / 1024
    row = at_most(
        "The device client on 25 examples, against the ODP flatbuffer",
        Figure(ours.seconds, peak),
        theirs,
        0.2,
    )
    yield and_also(row, f"{peak:.0f} MiB", "< 100 MiB", peak < 100)

    base = tf.keras.applications.MobileNetV2((96, 96, 3), include_top=False, weights=None, pooling="avg")
    base.trainable = False
    model = tf.keras.Sequential([base, tf.keras.layers.Dense(10)])
    model.compile(loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    built = task_builder.build(
        spec, task_builder.Options(targets=["litert"]), model=model, output_dir=folder / "head"
    )
    assert not [each for each in built.report.diagnostics if each.field == "model"]
    sizes = built.report.device_programs[0]
    moved = f"{sizes.bytes_down / 1e3:.0f} kB down, {sizes.bytes_up / 1e3:.0f} kB up"
    met = max(sizes.bytes_down, sizes.bytes_up) < 200_000
    yield Row(
        "A round of a frozen MobileNetV2 with a new head",
        moved,
        "",
        f"{sizes.bytes_once / 1e6:.1f} MB once",
        "< 200 kB each way",
        met,
        call(lambda: None)().peak_mib,
    )


# By group, the module with the function of that name. It is imported alone: TensorFlow reads its settings as it
# loads, and whatever else is loaded adds to a row's memory.
_MODULES = {
    "calibration": "calls",
    "device": "calls",
    "device_client": "calls",
    "edge": "edge",
    "ledger": "ledger",
    "private_steps": "private_steps",
    "secure": "secure",
}

if __name__ == "__main__":
    _, group, scratch, times = sys.argv
    measure = getattr(importlib.import_module(f"tools.bench.{_MODULES.get(group, 'rounds')}"), group)
    rows = [dataclasses.asdict(row) for row in measure(pathlib.Path(scratch), int(times))]
    pathlib.Path(scratch, "rows.json").write_text(json.dumps(rows))
    os._exit(0)  # TFF's executor would be waited for.
