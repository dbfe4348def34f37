"""Writes the job folder: NVFlare's configuration, the rounds' graphs, and a copy of the code that runs them."""

import dataclasses
import json
import pathlib
from typing import Any

import numpy as np

import task_builder
from task_builder.compiler.phases import Compiled, Emitted
from task_builder.runtime.graphs import save_round
from task_builder.runtime.server.rules import WEIGHTS, Rules
from task_builder.targets.nvflare.job.settings import ASSETS, TRAIN, VALIDATE
from task_builder.targets.nvflare.rules import identity, job_rules

# The copied modules keep their places under this package, so that their relative imports hold.
PACKAGE = "federated_job"
_COPIED = ("runtime", "targets/nvflare/job")
_JOB = f"{PACKAGE}.targets.nvflare.job"
_EXPORTS = f"from {_JOB}.decorators import evaluate, train\n"


def emit(compiled: Compiled, folder: pathlib.Path) -> Emitted:
    task, loss = compiled.task, compiled.model.loss_name
    rules = dataclasses.replace(job_rules(task), identity=identity(task, compiled.weights, loss))
    assets = folder / "app" / ASSETS
    for name, phase in compiled.phases.items():
        save_round(phase.round, assets / name)
    np.savez(assets / WEIGHTS, **compiled.weights)
    rules.save(assets)
    task.data.save(assets)
    _copy_code(folder / "app" / "custom" / PACKAGE)
    for name, content in _configuration(rules).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    return Emitted()


def _copy_code(package: pathlib.Path) -> None:
    root = pathlib.Path(task_builder.__file__).parent
    for source in (path for part in _COPIED for path in (root / part).rglob("*.py")):
        copy = package / source.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source.read_bytes())
    for folder in [path for path in package.rglob("*") if path.is_dir()]:
        (folder / "__init__.py").touch()
    (package / "__init__.py").write_text(_EXPORTS, encoding="utf-8")


def _configuration(rules: Rules) -> dict[str, Any]:
    def component(path: str, **args: str) -> dict[str, Any]:
        return {"path": f"{_JOB}.{path}", "args": args}

    def training_filter(path: str, **args: str) -> list[dict[str, Any]]:
        return [{"tasks": [TRAIN], "filters": [component(f"filters.{path}", **args)]}]

    tasks = [TRAIN, VALIDATE]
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
            "workflows": [{"id": "rounds", **component("controller.RoundsController")}],
        },
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": tasks, "executor": component("executor.SiteExecutor")}],
            "task_data_filters": training_filter("KeepBaseWeights"),
            "task_result_filters": training_filter("ConvertKeptWeights", direction="weights_to_diff"),
        },
    }
