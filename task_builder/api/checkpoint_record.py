"""Which task made a checkpoint, and so which privacy record a model with its weights may carry."""

import copy
import hashlib
import json
import os
import pathlib
from collections.abc import Mapping, Sequence

import numpy as np

from task_builder.bundle.reading import Bundle
from task_builder.local.runs import run_folder
from task_builder.models.privacy_record import parse_record
from task_builder.privacy.figures import at_most
from task_builder.privacy.totals import simulated
from task_builder.proto.privacy_report_pb2 import TaskRecord
from task_builder.report.statement.restating import bundle_records
from task_builder.report.statement.verdict import unit_of
from task_builder.runtime.round import graphs
from task_builder.runtime.round.checkpoints import SIMULATION, CheckpointError, Origin
from task_builder.runtime.server.ledger import is_checkpoint_of
from task_builder.runtime.stored import NewerFormatError
from task_builder.support.diagnostics import Diagnostic, InputError, Location, error, quoted, warning
from task_builder.targets.nvflare.admin.job_folder import JOB_TARGETS, choose_job

_OWN_BUNDLE = (
    "give the bundle that made it. If that is gone, build the same spec again as it was, "
    "with the same model and targets"
)


def checkpoint_record(
    bundle: Bundle, state: Mapping[str, np.ndarray], path: pathlib.Path | None
) -> tuple[list[TaskRecord], tuple[Diagnostic, ...]]:
    """The tasks behind the state's weights, oldest first, and warnings. Refuses a state of another task.

    `path` is the checkpoint's file. Without one, the state is known to be from the ledger of the bundle's job.
    """
    place, tasks = Location(os.fspath(path)) if path else None, bundle_records(bundle)
    job = next((choose_job(bundle, name).rules for name in JOB_TARGETS if bundle.has(name)), None)
    path = path.resolve() if path else None
    is_marked = any(name.startswith(SIMULATION) for name in state)
    is_simulated = is_marked or bool(path and _is_rehearsed(path))

    key, builds = _origin(state, place)
    if builds:
        own = next((build for build in builds if build[-1].id == tasks[-1].id), None)
        if not own and key not in (run_folder.bundle_key(bundle), job and job.key):
            message = (
                f"the checkpoint is of another task than this bundle's: it is from {_described(builds[-1][-1])}, "
                f"and the bundle is of {_described(tasks[-1])}"
            )
            raise InputError(error(message, _OWN_BUNDLE, location=place))
        tasks = _merged(own or builds[-1], builds)
    elif path:
        is_in_run = is_marked and path.match("checkpoints/round_*.ckp")
        shown = _is_in_run_of(path, bundle) if is_in_run else is_checkpoint_of(path, job)
        if shown is None:
            return _unknown(tasks[-1], state, place, is_simulated=is_simulated)
        if not shown:
            witness = "run folder" if is_in_run else "ledger"
            message = (
                f"the checkpoint is of another task than this bundle's, as the {witness} beside it shows"
            )
            help = "give the bundle that made it. A copy in another folder exports with no guarantee"
            raise InputError(error(message, help, location=place))
        # That ledger does not say whether its job sent exact metrics, and a rebuild may send none at the same noise.
        privacy = bundle.report.privacy
        if bundle.manifest.format_version > 2 and not (
            privacy.HasField("metrics") or unit_of(bundle.report).within_a_site
        ):
            tasks[-1] = copy.deepcopy(tasks[-1])
            tasks[-1].releases_exact_values = True
    return [*tasks[:-1], simulated(tasks[-1]) if is_simulated else tasks[-1]], ()


def _origin(state: Mapping[str, np.ndarray], place: Location | None) -> tuple[str, list[list[TaskRecord]]]:
    try:
        origin = Origin.of(state) or Origin([])
        return origin.key, [parse_record(json.dumps(each)) for each in origin.builds]
    except NewerFormatError:
        message, help = "a newer task_builder's task wrote the checkpoint", "upgrade task_builder"
    except (CheckpointError, ValueError):
        message, help = "the name of the checkpoint's task is damaged", "restore it from a good copy"
    raise InputError(error(message, help, location=place))


def _described(task: TaskRecord) -> str:
    guarantee = "no guarantee" if task.no_guarantee else f"ε = {at_most(task.epsilon)}"
    return f"{quoted(task.name)} (id {quoted(task.id[:8])}, {guarantee})"


def _merged(own: Sequence[TaskRecord], builds: Sequence[Sequence[TaskRecord]]) -> list[TaskRecord]:
    """Builds that share a ledger have one noise, but may list other earlier tasks, or release other values."""
    earlier = {task.id: task for build in (*builds, own) for task in build[:-1]}
    last = copy.deepcopy(own[-1])
    last.releases_exact_values = any(build[-1].releases_exact_values for build in builds)
    if len(earlier) > len(own) - 1:
        last.ClearField("total_so_far")
    return [*earlier.values(), last]


def _is_rehearsed(path: pathlib.Path) -> bool:
    """A rehearsal's server keeps its ledgers in <run folder>/server/<population>/<identity>."""
    return path.match("server/*/*/*") and (path.parents[3] / run_folder.DESCRIPTION).is_file()


def _is_in_run_of(path: pathlib.Path, bundle: Bundle) -> bool | None:
    """None if the folder does not say."""
    try:
        with run_folder.reading(path.parents[1]) as fields:
            return fields["identity"]["bundle"] == run_folder.bundle_key(bundle)
    except InputError:
        return None


def _unknown(
    task: TaskRecord, state: Mapping[str, np.ndarray], place: Location | None, *, is_simulated: bool
) -> tuple[list[TaskRecord], tuple[Diagnostic, ...]]:
    """The bundle's earlier tasks are left out, since they need not be the checkpoint's."""
    weights = (value.tobytes() for name, value in sorted(state.items()) if name.startswith(graphs.WEIGHTS))
    record = TaskRecord(
        id=hashlib.sha256(b"".join(weights)).hexdigest()[:32],
        name=task.name,
        no_guarantee="nothing shows which task made its checkpoint",
    )
    if is_simulated or task.no_guarantee:  # Knowing the task would give it no ε either.
        return [simulated(record) if is_simulated else record], ()
    message = (
        "the checkpoint does not name its task, and no ledger beside it shows whose it is, "
        "so the model has no known privacy guarantee"
    )
    help = "if a job wrote it, export it from a folder <population_name>/<identity>/ that has its ledger"
    return [record], (warning(message, help, location=place),)
