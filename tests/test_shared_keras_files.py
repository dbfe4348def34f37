"""Keras files from beside the checkout, against what the Keras that saved them gave."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import task_builder
from task_builder.support.diagnostics import InputError
from tests.outside import SHARED, needs_shared

pytestmark = [pytest.mark.slow, needs_shared]
CASES = SHARED / "cases" / "keras"
REFUSALS = {
    "mismatched_activation": "ends in a sigmoid, but categorical_crossentropy is for a softmax",
    "softmax_one_unit": "ends in a softmax over one unit",
}


def built(case, folder):
    text = (case / "spec.textproto").read_text().replace("sampling: NONE", "exact_metrics: true")
    (spec := folder / "spec.textproto").write_text(text)
    options = task_builder.Options(skip_dp_check=True, targets=["tff", "edge"])
    return task_builder.build(spec, options, model=next(case.glob("model.*")), output_dir=folder / "bundle")


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.glob("*/")))
def test_a_round_and_its_export_give_what_keras_gave(tmp_path, name):
    case = CASES / name
    if name in REFUSALS:
        with pytest.raises(InputError, match=REFUSALS[name]):
            built(case, tmp_path)
        return
    bundle, figures, data = built(case, tmp_path), np.load(case / "keras.npz"), np.load(case / "data.npz")
    metrics = {"train/loss": "before_loss", "eval/loss": "after_loss", "eval/accuracy": "after_accuracy"}
    expected = {metric: float(figures[key]) for metric, key in metrics.items() if key in figures}
    for runtime in ("tensorflow", "litert"):
        options = task_builder.SimulationOptions(rounds=1, run_dir=tmp_path / runtime, device_runtime=runtime)
        run = task_builder.simulate(bundle, case / "data.npz", options)
        found = {metric: run.metrics[metric][0][1] for metric in expected}
        assert found == pytest.approx(expected, abs=1e-4)

        checkpoint, output = max((tmp_path / runtime).rglob("*.ckp")), tmp_path / f"{runtime}.tflite"
        assert task_builder.export(bundle, checkpoint, output) == ()
        predict = Interpreter(str(output)).get_signature_runner()
        inputs = {key: data[key].astype(each["dtype"]) for key, each in predict.get_input_details().items()}
        np.testing.assert_allclose(
            predict(**inputs)["output_0"], figures["predictions_after_round"], rtol=0, atol=1e-4
        )
