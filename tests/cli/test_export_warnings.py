"""`export` names the TensorFlow ops that a .tflite file needs, and real LiteRT agrees."""

import subprocess
import sys

from task_builder import cli
from task_builder.bundle.contents import initial_weights
from task_builder.models.privacy_record import record_fields
from task_builder.runtime.round.checkpoints import Origin, encode_checkpoint
from tests import builds
from tests.models.builders import layers, sequential

_RUN = """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter("model.tflite")
interpreter.allocate_tensors()
interpreter.invoke()
"""


def export_tflite(model, folder, capfd):
    """Returns what the command wrote to standard error, and a run of the file in LiteRT."""
    spec = builds.make_spec(more="mode: TRAINING_ONLY")
    bundle = builds.build(folder / "bundle", spec, model, targets=["tff"])
    origin = Origin([record_fields(bundle.report.privacy.tasks)])
    (folder / "state.ckp").write_bytes(encode_checkpoint(initial_weights(bundle) | origin.tensors()))
    capfd.readouterr()
    flags = [f"--checkpoint={folder / 'state.ckp'}", f"--output={folder / 'model.tflite'}"]
    assert cli.run(["export", str(bundle.path), *flags]) == 0
    said = capfd.readouterr().err
    # In this process, LiteRT would borrow the ops from TensorFlow.
    return said, subprocess.run([sys.executable, "-c", _RUN], cwd=folder, capture_output=True, text=True)


def test_tensorflow_ops_are_named(tmp_path, capfd):
    members = layers.Hashing(5), layers.Embedding(5, 3), layers.Flatten()
    said, run = export_tflite(sequential(*members, shape=(1,), dtype="string"), tmp_path, capfd)
    assert "model.tflite: warning: " in said and "cannot run it: StringToHashBucketFast\n" in said
    assert run.returncode and "FlexStringToHashBucketFast" in run.stderr


def test_built_in_ops_draw_no_warning(tmp_path, capfd):
    said, run = export_tflite(builds.linear_model(), tmp_path, capfd)
    assert "warning" not in said and run.returncode == 0
