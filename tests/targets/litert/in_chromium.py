"""The browser client, with the methods of `PythonRuntime`."""

import base64

import numpy as np

from task_builder import DeviceError

# Playwright passes a long list slowly, so vectors travel in base64.
_SCRIPT = """async ({signature, inputs, examples}) => {
  const { DeviceClient, DeviceError } = await import("task_builder");
  const { Program } = await import("/task_builder/program.js");
  const kinds = { float32: Float32Array, int32: Int32Array };
  const mapped = (record, change) => Object.fromEntries(Object.entries(record).map(([k, v]) => [k, change(v)]));
  const given = mapped(inputs, ([dtype, text]) => new kinds[dtype](Uint8Array.fromBase64(text).buffer));
  const encoded = (each) => [each instanceof Int32Array ? "int32" : "float32", new Uint8Array(each.buffer).toBase64()];
  let loaded;
  try {
    if (signature) {
      loaded = await Program.compile(await (await fetch("/program/program.tflite")).bytes());
      return { outputs: mapped(await loaded.call(signature, given), encoded) };
    }
    loaded = await DeviceClient.load("/program");
    return { outputs: { upload: encoded(await loaded.run(given.broadcast, examples)) } };
  } catch (failure) {
    if (failure instanceof DeviceError) return { refusal: failure.message };
    throw failure;
  } finally {
    loaded?.delete();
  }
}"""


class ChromiumRuntime:
    def __init__(self, page, files):
        self.page, self.files = page, files

    def serve(self, folder):
        """Puts the folder at /program."""
        self.files.clear()
        self.files.update({f"/program/{path.name}": path.read_bytes() for path in folder.iterdir()})

    def run(self, folder, broadcast, examples):
        rows = {name: np.asarray(values).tolist() for name, values in examples.items()}
        return self._evaluate(folder, {"broadcast": broadcast}, examples=rows)["upload"]

    def call(self, folder, signature, inputs):
        return self._evaluate(folder, inputs, signature=signature)

    def _evaluate(self, folder, inputs, **more):
        self.serve(folder)
        encoded = {name: [each.dtype.name, base64.b64encode(each).decode()] for name, each in inputs.items()}
        answer = self.page.evaluate(_SCRIPT, {"inputs": encoded, **more})
        if "refusal" in answer:
            raise DeviceError(answer["refusal"])
        return {
            name: np.frombuffer(base64.b64decode(text), dtype)
            for name, (dtype, text) in answer["outputs"].items()
        }
