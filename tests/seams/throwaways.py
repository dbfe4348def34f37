"""A mechanism, a model format and an encoding that exist only to show what adding one takes."""

MECHANISM = '''
import dataclasses

import numpy as np

from task_builder.privacy.mechanisms.independent import Strategy
from task_builder.privacy.server_steps import round_weights


@dataclasses.dataclass(frozen=True)
class Echo(Strategy):
    """Each round takes back half of the last draw."""

    def sensitivity_squared(self, rounds, gap, participations):
        return float(np.square(self.matrix(rounds)[:, : gap * participations : gap].sum(axis=1)).sum())

    def round_variances(self, rounds):
        return np.minimum(np.arange(rounds), 1) / 4 + 1

    def prefix_variances(self, rounds):
        return np.arange(rounds) / 4 + 1

    def final_variance(self, rounds, server):
        return float(np.square(round_weights(server, rounds) @ np.linalg.inv(self.matrix(rounds))).sum())

    def correlate(self, tf, draw, memory, rounds_done):
        return draw - memory[0] / 2, draw[tf.newaxis]

    def matrix(self, rounds):
        return np.tril(0.5 ** np.subtract.outer(np.arange(rounds), np.arange(rounds)))
'''

FORMAT = '''
"""One dense layer, as JSON."""

import json

from task_builder.models.privacy_record import Place


def recognize(path):
    return path.is_file() and path.read_bytes().startswith(b'{"dense"')


def load(path, file_format, settings, unroll):
    import numpy as np
    import tensorflow as tf

    from task_builder.models.keras.tracing import KerasSource, from_keras
    from task_builder.models.losses.known import CompiledLoss
    from task_builder.models.saving import Origin

    kernel, bias = map(np.array, json.loads(path.read_bytes())["dense"])
    model = tf.keras.Sequential([tf.keras.Input([len(kernel)], name="x"), tf.keras.layers.Dense(len(bias))])
    model.set_weights([kernel, bias])
    return from_keras(KerasSource(model, CompiledLoss(), Origin(file_format)), settings, unroll=unroll)


def write(folder, trainable, non_trainable, output):
    output.write_text(json.dumps({"dense": [each.tolist() for each in trainable]}))


IN_JSON = Place(
    lambda path, text: path.write_text(json.dumps(json.loads(path.read_bytes()) | {"record": text})),
    lambda path: json.loads(path.read_bytes()).get("record") if recognize(path) else None,
)
'''

ENCODING = '''
import numpy as np

from .encodings import Codec


class FixedPoint(Codec):
    """Shifted, so that only a sum that wraps round and is decoded with its count comes out right."""

    sent_as = added_as = "<u8"
    is_readable = False

    def encode(self, upload):
        return np.round(upload * 2.0**24).astype(np.int64).view(np.uint64) + np.uint64(2**63 + 5 * 2**24)

    def decode(self, total, count):
        return (total - np.uint64(count * (2**63 + 5 * 2**24) % 2**64)).view(np.int64) / 2**24
'''

# For each: its one new file, and then the file, the line and the text to put before it, for each entry.
FILES = {
    "task_builder/privacy/mechanisms/echo.py": MECHANISM,
    "task_builder/models/dense_json.py": FORMAT,
    "task_builder/runtime/device/fixed_point.py": ENCODING,
}
ENTRIES = [
    ("protos/task_builder/proto/spec.proto", "    BANDED = ", "    ECHO = 199;\n"),
    (
        "task_builder/privacy/mechanisms/__init__.py",
        "    BANDED = ",
        '    ECHO = _Entry("echo:Echo", "It echoes.")\n',
    ),
    ("task_builder/models/formats.py", "    FUNCTIONAL = ", '    DENSE_JSON = "dense_json"\n'),
    (
        "task_builder/models/formats.py",
        "    Format.FUNCTIONAL: ",
        '    Format.DENSE_JSON: Entry("JSON layer", {".json": Form("dense_json:write", "dense_json:IN_JSON")},'
        ' "dense_json:recognize", "dense_json:load"),\n',
    ),
    ("task_builder/runtime/device/manifest.py", "from .encodings ", "from .fixed_point import FixedPoint\n"),
    ("task_builder/runtime/device/manifest.py", "    FLOAT32 = ", "    FIXED_POINT = FixedPoint()\n"),
]
