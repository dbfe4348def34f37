"""Writes a job folder, for sites or for devices: NVFlare's configuration, the graphs, and the code that runs them."""

import dataclasses
import json
import pathlib
import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np

from task_builder.bundle import layout
from task_builder.compiler.phases import Compiled, Emitted
from task_builder.models.privacy_record import parse_record
from task_builder.runtime.device.manifest import FIRST_BROADCAST
from task_builder.runtime.device.terms import TERMS
from task_builder.runtime.edge.programs import LITERT
from task_builder.runtime.round.graphs import save_round
from task_builder.runtime.server.rules import WEIGHTS, Rules
from task_builder.targets.nvflare.carried_code import code_for
from task_builder.targets.nvflare.device_terms import device_terms
from task_builder.targets.nvflare.job.settings import ASSETS, POLL, TRAIN, VALIDATE
from task_builder.targets.nvflare.rules import costs_by_round, identity, job_rules, record_rules, terms

# The copied modules keep their places under this package, so that their relative imports hold.
PACKAGE = "federated_job"
_JOB = f"{PACKAGE}.targets.nvflare.job"
_SITE_MODULES = ("controller", "executor", "filters", "decorators", "reporter")
_EDGE_MODULES = ("edge_root", "edge_node", "reporter")
_EXPORTS = f"from {_JOB}.decorators import evaluate, train\n"
_REPORTER = {"id": "progress", "path": f"{_JOB}.reporter.ProgressReporter", "args": {}}


def emit(compiled: Compiled, folder: pathlib.Path) -> Emitted:
    rules = _write_job(compiled, folder)
    compiled.task.data.save(folder / "app" / ASSETS)
    write_site_code(folder, rules)
    return Emitted()


def write_site_code(folder: pathlib.Path, rules: Rules) -> None:
    """All of a job for sites but its assets."""
    _copy_code(folder, _SITE_MODULES, _EXPORTS)
    _write_configuration(folder, _configuration(rules))


def emit_edge(compiled: Compiled, folder: pathlib.Path) -> Emitted:
    """The litert target has been emitted beside `folder`."""
    rules = _write_job(compiled, folder)
    programs = folder / "app" / ASSETS / LITERT
    shutil.copytree(folder.with_name(LITERT), programs, ignore=shutil.ignore_patterns(FIRST_BROADCAST))
    if stated := device_terms(compiled, rules, programs):
        (programs / TERMS).write_text(stated.to_json(), encoding="utf-8")
    _copy_code(folder, _EDGE_MODULES)
    _write_configuration(folder, _edge_configuration(rules))
    return Emitted()


def _write_job(compiled: Compiled, folder: pathlib.Path) -> Rules:
    task, loss = compiled.task, compiled.model.loss_name
    vocabularies = [lookup.digest for lookup in compiled.model.lookups]
    rules = dataclasses.replace(
        job_rules(task), identity=identity(task, compiled.weights, loss, vocabularies)
    )
    own = folder.with_name(layout.PRIVACY_RECORD).read_bytes()
    rules = dataclasses.replace(rules, records=record_rules(task, rules.key), privacy_record=json.loads(own))
    if plan := task.privacy:
        rules = dataclasses.replace(rules, terms=terms(plan, parse_record(own)), costs=costs_by_round(plan))
    assets = folder / "app" / ASSETS
    for name, phase in compiled.phases.items():
        save_round(phase.round, assets / name)
    np.savez(assets / WEIGHTS, **compiled.weights)
    rules.save(assets)
    return rules


def _write_configuration(folder: pathlib.Path, files: dict[str, Any]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _copy_code(job: pathlib.Path, modules: Sequence[str], exports: str = "") -> None:
    package = job / "app" / "custom" / PACKAGE
    files = code_for(f"targets/nvflare/job/{name}.py" for name in modules) | {"__init__.py": exports.encode()}
    for name, code in files.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_bytes(code)


def _component(path: str, **args: str) -> dict[str, Any]:
    return {"path": f"{_JOB}.{path}", "args": args}


def _edge_configuration(rules: Rules) -> dict[str, Any]:
    workflow = {
        "id": "rounds",
        "path": "nvflare.edge.controllers.sage.ScatterAndGatherForEdge",
        "args": {"num_rounds": 1, "task_name": TRAIN, "update_interval": 0.1},
    }
    return {
        "meta.json": {
            "name": rules.name,
            "edge_method": LITERT,
            "deploy_map": {"app": ["@ALL"]},
            "min_clients": 1,
            "resource_spec": {},
        },
        "app/config/config_fed_server.json": {
            "format_version": 2,
            "components": [{"id": "assessor", **_component("edge_root.RoundsAssessor")}, _REPORTER],
            "workflows": [workflow],
        },
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": [TRAIN], "executor": _component("edge_node.NodeExecutor")}],
        },
    }


def _configuration(rules: Rules) -> dict[str, Any]:
    def training_filter(path: str, **args: str) -> list[dict[str, Any]]:
        return [{"tasks": [TRAIN], "filters": [_component(f"filters.{path}", **args)]}]

    tasks = [POLL, TRAIN, VALIDATE]
    return {
        "meta.json": {
            "name": rules.name,
            "deploy_map": {"app": ["@ALL"]},
            "min_clients": rules.sites_needed,
            "resource_spec": {},
        },
        "app/config/config_fed_server.json": {
            "format_version": 2,
            "server": {"task_request_interval": 0.2},
            "workflows": [{"id": "rounds", **_component("controller.RoundsController")}],
            "components": [_REPORTER],
        },
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": tasks, "executor": _component("executor.SiteExecutor")}],
            "task_data_filters": training_filter("KeepBaseWeights"),
            "task_result_filters": training_filter("ConvertKeptWeights", direction="weights_to_diff"),
        },
    }
