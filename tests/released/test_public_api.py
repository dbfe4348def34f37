"""Every name, argument, flag and proto field of each release is still there."""

import importlib
import inspect
import json
import pathlib
import re
import subprocess
import sys

from google.protobuf import descriptor_pb2

import task_builder
from task_builder.cli.flags import Parser
from tests import builds

DOCUMENTED_IMPORTS = {
    "task_builder": "Bundle Diagnostic InputError Options Simulation SimulationOptions TaskBuilderError TaskConfig "
    "TaskReport Upload UploadOptions build check export load_bundle simulate upload",
    "task_builder.proto.service_pb2": "BuildTaskRequest BuildTaskResponse",
    "task_builder.runtime.data": "Clients DataError DataSettings Split encode_examples open_clients read_examples "
    "write_records",
    "task_builder.runtime.schema": "ExampleSchema Feature",
    "task_builder.targets.nvflare.job.filters": "ConvertKeptWeights KeepBaseWeights",
}
# Unset targets now mean the spec's, or else tff and edge.
CHANGED_DEFAULTS = {("Options", "targets"), ("TuneOptions", "targets")}
# "auto" is the loss, unless the spec has a field that no earlier release had.
CHANGED_DEFAULTS |= {("TuneOptions", "metric")}
PACKAGE = pathlib.Path(task_builder.__file__).parent


def test_the_documented_imports_work():
    for module, names in DOCUMENTED_IMPORTS.items():
        assert all(callable(getattr(importlib.import_module(module), name)) for name in names.split())


def test_a_call_that_worked_still_does(each_release):
    for name, parameters in json.loads((each_release / "api.json").read_text()).items():
        now = inspect.signature(getattr(task_builder, name)).parameters
        for index, (parameter, kind, default) in enumerate(parameters):
            assert now[parameter].kind.name == kind
            assert kind == "KEYWORD_ONLY" or list(now)[index] == parameter
            assert default in (None, repr(now[parameter].default)) or (name, parameter) in CHANGED_DEFAULTS
        added = now.keys() - {parameter for parameter, *_ in parameters}
        assert all(now[parameter].default is not inspect.Parameter.empty for parameter in added)
    assert all(
        hasattr(task_builder.Bundle, name) for name in ("has", "training_process", "evaluation_process")
    )


def test_the_packages_names_and_the_environment_variables_are_still_there(second_release):
    names = json.loads((second_release / "names.json").read_text())
    assert all(getattr(task_builder, name) for name in names["package"])
    assert list(inspect.signature(task_builder.DeviceClient.run).parameters)[1:4] == [
        "broadcast",
        "examples",
        "seed",
    ]
    code = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    assert set(names["variables"]) <= set(re.findall(r'"(TASK_BUILDER_\w+)"', code))


def test_the_browser_package_keeps_its_exports():
    lists = re.findall(r"export \{(.*?)\}", (PACKAGE / "browser/index.js").read_text(), re.DOTALL)
    assert {"DeviceClient", "DeviceError", "joinTask"} <= set(re.findall(r"\w+", " ".join(lists)))


def test_a_job_gives_a_sites_script_the_same_names(tmp_path):
    bundle = builds.build(tmp_path / "bundle", builds.make_spec(), targets=["nvflare"])
    script = """
from federated_job import evaluate, train
from federated_job.targets.nvflare.job.filters import ConvertKeptWeights, KeepBaseWeights
"""
    subprocess.run([sys.executable, "-Bc", script], cwd=bundle.path / "nvflare/app/custom", check=True)


def test_every_flag_is_still_taken(each_release):
    for command, flags in json.loads((each_release / "flags.json").read_text()).items():
        importlib.import_module(f"task_builder.cli.commands.{command}").add_flags(
            parser := Parser(command, "")
        )
        assert set(flags) <= set(parser._flags)


def test_no_proto_field_has_changed(each_release):
    def entries(scope, messages, enums):
        for enum in enums:
            yield from ((scope, enum.name, value.name, value.number) for value in enum.value)
        for message in messages:
            path = f"{scope}.{message.name}"
            yield from ((path, f.name, f.number, f.type, f.type_name, f.label) for f in message.field)
            yield from entries(path, message.nested_type, message.enum_type)

    for old in descriptor_pb2.FileDescriptorSet.FromString((each_release / "protos.pb").read_bytes()).file:
        module = importlib.import_module(old.name.removesuffix(".proto").replace("/", ".") + "_pb2")
        module.DESCRIPTOR.CopyToProto(new := descriptor_pb2.FileDescriptorProto())
        assert set(entries("", old.message_type, old.enum_type)) <= set(
            entries("", new.message_type, new.enum_type)
        )
