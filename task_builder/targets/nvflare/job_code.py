"""All of a job but its assets: NVFlare's configuration, and the code. `approve` writes them again to compare."""

import json
import pathlib
from collections.abc import Sequence
from typing import Any

from task_builder.runtime.edge.programs import LITERT
from task_builder.runtime.server.rules import Rules
from task_builder.targets.nvflare.carried_code import code_for
from task_builder.targets.nvflare.job.settings import POLL, TRAIN, VALIDATE

# The copied modules keep their places under this package, so that their relative imports hold.
PACKAGE = "federated_job"
_JOB = f"{PACKAGE}.targets.nvflare.job"
_SITE_MODULES = ("controller", "executor", "filters", "decorators", "reporter")
_EDGE_MODULES = ("edge_root", "edge_node", "reporter")
_EXPORTS = f"from {_JOB}.decorators import evaluate, train\n"
_REPORTER = {"id": "progress", "path": f"{_JOB}.reporter.ProgressReporter", "args": {}}


def write_site_code(folder: pathlib.Path, rules: Rules) -> None:
    _copy_code(folder, _SITE_MODULES, _EXPORTS)
    _write_configuration(folder, _configuration(rules))


def write_edge_code(folder: pathlib.Path, rules: Rules) -> None:
    _copy_code(folder, _EDGE_MODULES)
    _write_configuration(folder, _edge_configuration(rules))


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
