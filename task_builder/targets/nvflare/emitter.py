"""Writes a job folder, for sites or for devices: the graphs, the weights and the rules, with their code."""

import dataclasses
import json
import pathlib
import shutil

import numpy as np

from task_builder.bundle import layout
from task_builder.compiler.phases import Compiled, Emitted
from task_builder.models.privacy_record import parse_record
from task_builder.runtime.device.manifest import FIRST_BROADCAST
from task_builder.runtime.device.terms import TERMS
from task_builder.runtime.edge.programs import LITERT
from task_builder.runtime.round.graphs import save_round
from task_builder.runtime.server.rules import WEIGHTS, Rules
from task_builder.targets.nvflare.device_terms import device_terms
from task_builder.targets.nvflare.job.settings import ASSETS
from task_builder.targets.nvflare.job_code import write_edge_code, write_site_code
from task_builder.targets.nvflare.rules import costs_by_round, identity, job_rules, record_rules, terms


def emit(compiled: Compiled, folder: pathlib.Path) -> Emitted:
    rules = _write_job(compiled, folder)
    compiled.task.data.save(folder / "app" / ASSETS)
    write_site_code(folder, rules)
    return Emitted()


def emit_edge(compiled: Compiled, folder: pathlib.Path) -> Emitted:
    """The litert target has been emitted beside `folder`."""
    rules = _write_job(compiled, folder)
    programs = folder / "app" / ASSETS / LITERT
    shutil.copytree(folder.with_name(LITERT), programs, ignore=shutil.ignore_patterns(FIRST_BROADCAST))
    if stated := device_terms(compiled, rules, programs):
        (programs / TERMS).write_text(stated.to_json(), encoding="utf-8")
    write_edge_code(folder, rules)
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
