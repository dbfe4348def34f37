"""The browser client, with the methods of `PythonRuntime`."""

import numpy as np

from task_builder import DeviceError

# Vectors travel by HTTP, since Playwright passes large values slowly. Only their types go through it.
_SCRIPT = """async ({signature, types, examples}) => {
  const { DeviceClient, DeviceError } = await import("task_builder");
  const { Program } = await import("/task_builder/program.js");
  const { liteRtOnPage } = await import("/task_builder/litert_on_page.js");
  const inputs = {};
  for (const [name, type] of Object.entries(types)) {
    const buffer = await (await fetch(`/inputs/${name}`)).arrayBuffer();
    inputs[name] = type === "int32" ? new Int32Array(buffer) : new Float32Array(buffer);
  }
  let loaded, outputs;
  try {
    if (signature) {
      const flatbuffer = await (await fetch("/program/program.tflite")).bytes();
      loaded = await Program.compile(flatbuffer, await liteRtOnPage());
      outputs = await loaded.call(signature, inputs);
    } else {
      loaded = await DeviceClient.load("/program");
      outputs = { upload: await loaded.run(inputs.broadcast, examples) };
    }
  } catch (failure) {
    if (failure instanceof DeviceError) return { refusal: failure.message };
    throw failure;
  } finally {
    loaded?.delete();
  }
  for (const [name, vector] of Object.entries(outputs)) {
    await fetch(`/outputs/${name}`, { method: "PUT", body: new Blob([vector]) });
    outputs[name] = vector instanceof Int32Array ? "int32" : "float32";
  }
  return { types: outputs };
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
        self.files.update({f"/inputs/{name}": vector.tobytes() for name, vector in inputs.items()})
        types = {name: vector.dtype.name for name, vector in inputs.items()}
        answer = self.page.evaluate(_SCRIPT, {"types": types, **more})
        if "refusal" in answer:
            raise DeviceError(answer["refusal"])
        return {
            name: np.frombuffer(self.files[f"/outputs/{name}"], dtype)
            for name, dtype in answer["types"].items()
        }
