"""Writes the job folder: NVFlare's configuration, the rounds' graphs, and a copy of the code that runs them."""

import dataclasses
import hashlib
import json
import pathlib
from typing import Any

import numpy as np

import task_builder
from task_builder.runtime.graphs import save_round
from task_builder.targets.compiled import Compiled, Emitted
from task_builder.targets.nvflare import fitness
from task_builder.targets.nvflare.job import rules as job_files
from task_builder.targets.nvflare.job.rules import EvaluationRules, Rules, TrainingRules
from task_builder.task import Algorithm, Task

# The copied modules keep their places under this package, so that their relative imports hold.
PACKAGE = "federated_job"
_COPIED = ("runtime", "targets/nvflare/job")
_JOB = f"{PACKAGE}.targets.nvflare.job"
_EXPORTS = f"from {_JOB}.decorators import evaluate, train\n"


def emit(compiled: Compiled, folder: pathlib.Path) -> Emitted:
    rules = job_rules(compiled.task)
    warnings = fitness.check(compiled.task, rules)

    assets = folder / "app" / job_files.ASSETS
    for name, phase in compiled.phases.items():
        save_round(phase.round, assets / name)
    np.savez(assets / job_files.WEIGHTS, **compiled.weights)
    dataclasses.replace(rules, identity=_identity(rules, assets)).save(assets)
    _copy_code(folder / "app" / "custom" / PACKAGE)
    for name, content in _configuration(rules).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    return Emitted(warnings)


def job_rules(task: Task) -> Rules:
    return Rules(
        name=task.population_name,
        training=_training(task),
        evaluation=_evaluation(task),
        batch_size=task.batch_size,
        max_batches=task.max_batches,
        min_example_count=task.min_example_count,
    )


def _training(task: Task) -> TrainingRules | None:
    if not (training := task.built_training):
        return None
    plan = training.privacy
    odds = None
    if plan and plan.samples_as_stated:
        odds = (plan.request.max_aggregation_size, plan.request.population)
    return TrainingRules(
        rounds=task.rounds,
        report_goal=training.cohort.report_goal,
        gap=plan.gap if plan else max(task.minimum_separation, 1),
        max_participations=plan.participations if plan else task.rounds,
        sampling_odds=odds,
        release_only_noised_values=training.release_only_noised_values,
        epochs=1 if training.algorithm is Algorithm.FED_SGD else training.client_epochs,
    )


def _evaluation(task: Task) -> EvaluationRules | None:
    if not task.evaluation:
        return None
    return EvaluationRules(task.evaluation.cohort.report_goal, task.evaluation.every_rounds)


def _identity(rules: Rules, assets: pathlib.Path) -> str:
    """Names the training that a ledger accounts for. Building it again, or evaluating differently, keeps it."""
    digest = hashlib.sha256(repr(rules.training).encode())
    for path in [assets / job_files.WEIGHTS, *sorted((assets / job_files.TRAINING).glob("*"))]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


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
        return [{"tasks": [job_files.TRAIN], "filters": [component(f"filters.{path}", **args)]}]

    tasks = [job_files.TRAIN, job_files.VALIDATE]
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
