"""Starts `build_task serve`, and speaks to it by ODP's field numbers, with none of the project's messages."""

import io
import os
import pathlib
import subprocess
import sys
import tarfile

import requests
from google.protobuf import empty_pb2, unknown_fields


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def encode(fields):
    """From {field number: an int, text, bytes, or another such dict}."""
    data = b""
    for number, value in fields.items():
        if isinstance(value, int):
            data += _varint(number << 3) + _varint(value)
        else:
            value = encode(value) if isinstance(value, dict) else value
            value = value.encode() if isinstance(value, str) else value
            data += _varint(number << 3 | 2) + _varint(len(value)) + value
    return data


def field(data, *numbers):
    """The value at this path of field numbers, or None."""
    for number in numbers:
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data or b""))
        data = next((each.data for each in found if each.field_number == number), None)
    return data


def packed(path, mode="w:gz"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        archive.add(path, path.name)
    return buffer.getvalue()


def is_running(pid):
    try:
        return pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Service:
    def __init__(self, *flags, **environment):
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_TOKEN")}
        command = [
            sys.executable,
            "-c",
            "from task_builder.cli import main; main()",
            "serve",
            "--port=0",
            *flags,
        ]
        self.process = subprocess.Popen(
            command, env=inherited | environment, stderr=subprocess.PIPE, text=True
        )
        self.log = ""
        for line in self.process.stderr:
            self.log += line
            if line.startswith("Serving on "):
                self.url = line.split()[-1]
                return
        raise RuntimeError(self.log)

    def ask(self, method, path, body=None, **headers):
        with requests.Session() as session:
            session.trust_env = False
            headers = {"Content-Type": "application/x-protobuf", **headers}
            return session.request(method, self.url + path, data=body, headers=headers, timeout=300)

    def close(self):
        if self.process.returncode is None:
            self.process.terminate()
        if not self.process.stderr.closed:
            self.log += self.process.communicate(timeout=60)[1]
