"""Device programs for tests, with the upload that the round's own graph gives."""

import numpy as np

import task_builder
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.runtime.data import encode_examples
from task_builder.runtime.device.client import in_litert
from task_builder.runtime.round.runner import Runner


class PythonRuntime:
    """Each runtime has these two methods, and raises DeviceError with the client's message."""

    def run(self, folder, broadcast, examples):
        return task_builder.DeviceClient(folder).run(broadcast, examples)

    def call(self, folder, signature, inputs):
        """One signature, past the client's checks. Returns its outputs."""
        return in_litert((folder / "program.tflite").read_bytes())(signature, inputs)


class Case:
    def __init__(self, bundle, phase="training"):
        self.folder = bundle.path / "litert" / phase
        self.manifest = task_builder.DeviceClient(self.folder).manifest
        # Kept, because importing a graph takes longer than running it.
        self.runner = Runner(read_round(bundle, phase))
        self.values = self.runner.broadcast(self.runner.initialize(initial_weights(bundle)))
        self.broadcast = self.manifest.broadcast.pack(self.values)

    def examples(self, count):
        generator = np.random.default_rng(0)
        return {
            each.name: generator.random((count, *each.shape), np.float32)
            if each.dtype == "float32"
            else generator.integers(0, 2, (count, *each.shape))
            for each in self.manifest.features
        }

    def expected(self, examples):
        return self.manifest.upload.pack(
            self.runner.client(self.values, encode_examples(self.runner.round.schema, examples))
        )

    def update(self, upload):
        parts = self.manifest.upload.unpack(upload)
        return np.concatenate([value for name, value in parts.items() if "model_update" in name]).astype(
            np.float64
        )

    def assert_agrees(self, runtime, count):
        examples = self.examples(count)
        upload = runtime.run(self.folder, self.broadcast, examples)
        np.testing.assert_allclose(upload, self.expected(examples), rtol=1e-5, atol=1e-5)
        return upload
