"""Every name, argument, flag and proto field of the first release is still there."""

import importlib
import inspect
import json

from google.protobuf import descriptor_pb2

import task_builder
from task_builder.cli.flags import Parser

DOCUMENTED_IMPORTS = {
    "task_builder": "Bundle Diagnostic InputError Options Simulation SimulationOptions TaskBuilderError TaskConfig "
    "TaskReport Upload UploadOptions build check export load_bundle simulate upload",
    "task_builder.proto.service_pb2": "BuildTaskRequest BuildTaskResponse",
    "task_builder.runtime.data": "Clients DataError Split encode_examples open_clients read_examples write_records",
    "task_builder.runtime.schema": "ExampleSchema Feature",
    "task_builder.targets.nvflare.job.filters": "ConvertKeptWeights KeepBaseWeights",
}


def test_the_documented_imports_work():
    for module, names in DOCUMENTED_IMPORTS.items():
        assert all(callable(getattr(importlib.import_module(module), name)) for name in names.split())


def test_a_call_that_worked_still_does(released):
    for name, parameters in json.loads((released / "api.json").read_text()).items():
        now = inspect.signature(getattr(task_builder, name)).parameters
        for index, (parameter, kind, default) in enumerate(parameters):
            assert now[parameter].kind.name == kind
            assert kind == "KEYWORD_ONLY" or list(now)[index] == parameter
            assert default in (None, repr(now[parameter].default))
        added = now.keys() - {parameter for parameter, *_ in parameters}
        assert all(now[parameter].default is not inspect.Parameter.empty for parameter in added)
    assert all(
        hasattr(task_builder.Bundle, name) for name in ("has", "training_process", "evaluation_process")
    )


def test_every_flag_is_still_taken(released):
    for command, flags in json.loads((released / "flags.json").read_text()).items():
        importlib.import_module(f"task_builder.cli.commands.{command}").add_flags(
            parser := Parser(command, "")
        )
        assert set(flags) <= set(parser._flags)


def test_no_proto_field_has_changed(released):
    def entries(scope, messages, enums):
        for enum in enums:
            yield from ((scope, enum.name, value.name, value.number) for value in enum.value)
        for message in messages:
            path = f"{scope}.{message.name}"
            yield from ((path, f.name, f.number, f.type, f.type_name, f.label) for f in message.field)
            yield from entries(path, message.nested_type, message.enum_type)

    for old in descriptor_pb2.FileDescriptorSet.FromString((released / "protos.pb").read_bytes()).file:
        module = importlib.import_module(old.name.removesuffix(".proto").replace("/", ".") + "_pb2")
        module.DESCRIPTOR.CopyToProto(new := descriptor_pb2.FileDescriptorProto())
        assert set(entries("", old.message_type, old.enum_type)) <= set(
            entries("", new.message_type, new.enum_type)
        )
