"""A whole rehearsal. Whatever can be refused without TensorFlow is refused before it loads."""

import dataclasses
import importlib.util
import time
from collections.abc import Callable, Mapping

from task_builder.api.simulate import require_data
from task_builder.bundle.reading import Bundle, load_bundle, read_config
from task_builder.local.runs import run_folder
from task_builder.local.runs.options import EDGE, RehearsalOptions
from task_builder.local.runs.run_folder import Simulation
from task_builder.local.runs.scenario import scenario_of
from task_builder.support import toolchain
from task_builder.support.diagnostics import Diagnostic, InputError, TaskBuilderError
from task_builder.support.disk import explaining_full_disk
from task_builder.support.user_files import PathLike, user_path
from task_builder.targets.nvflare.admin.job_folder import choose_job


def rehearse(
    bundle: Bundle | PathLike,
    data: PathLike,
    options: RehearsalOptions | None = None,
    *,
    notify: Callable[[str], None] | None = None,
    on_round: Callable[[int, int, Mapping[str, float]], None] | None = None,
    warn: Callable[[Diagnostic], None] | None = None,
) -> Simulation:
    """Runs a bundle's `edge` or `nvflare` job on a real NVFlare on this machine, or resumes such a run.

    With `options.app`, it goes on serving the app after the last round, and returns at a KeyboardInterrupt.

    Args:
      bundle: A bundle, or its folder. Its files are verified either way.
      data: As for `simulate`. Each of its clients becomes a device, or a site.
      options: The rounds, the run folder, the browsers to wait for and so on.
      notify: Told what was read, each caveat, each stage of the start, and the address for browsers.
      on_round: Told a round's number, the last round's number and the metrics, after its training and again
        after its evaluation.
      warn: Told each warning about the data before the first round. The result lists them too.

    Raises:
      InputError: The bundle, the data, the options or the run folder are at fault.
      TaskBuilderError: NVFlare or the job failed. The rounds that were done are kept.
    """
    toolchain.require_supported_platform()
    options = options or RehearsalOptions()
    opened = load_bundle(bundle)
    if options.app:
        options = _for_app(opened, options, options.app)
    shared = options.for_simulation()
    job = choose_job(opened, EDGE if options.browsers or options.app else options.target)
    config = read_config(opened)
    scenario = scenario_of(opened, config, shared)
    require_data(data, shared)
    identity = {
        **run_folder.identity_of(opened, shared),
        run_folder.COMMAND: "rehearse",
        "--target": job.target,
    }
    folder = run_folder.checked_folder(opened, identity, shared.run_dir)
    if not importlib.util.find_spec("nvflare"):
        raise TaskBuilderError.of("a rehearsal needs NVFlare", "install task_builder[nvflare]")

    from task_builder.local.rehearse.run import Rehearsal

    listener = run_folder.Listener.of(notify, on_round, warn)
    with explaining_full_disk(folder):
        return Rehearsal(opened, config, job.target, job.rules, options, scenario, listener).play(
            data, identity
        )


def _for_app(bundle: Bundle, options: RehearsalOptions, app: PathLike) -> RehearsalOptions:
    """Each start is a new trial, unless the options name a run."""
    if not (user_path(app) / "index.html").is_file():
        help = "give the folder that your bundler writes, such as dist"
        raise InputError.of("--app is not a folder with an index.html", help, at=app)
    new = f"runs/{bundle.report.task.population_name}-app-{time.strftime('%Y%m%d-%H%M%S')}"
    return dataclasses.replace(options, run_dir=options.run_dir or new)
