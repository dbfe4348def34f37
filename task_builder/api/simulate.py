"""A whole simulation. Whatever can be refused without TensorFlow is refused before it loads."""

import os
from collections.abc import Callable, Mapping

from task_builder.bundle.reading import Bundle, load_bundle, read_config
from task_builder.local.runs import run_folder
from task_builder.local.runs.options import SimulationOptions
from task_builder.local.runs.run_folder import Simulation
from task_builder.local.runs.scenario import scenario_of
from task_builder.runtime.data_settings import locate
from task_builder.support import toolchain
from task_builder.support.diagnostics import Diagnostic, InputError, printable
from task_builder.support.disk import explaining_full_disk
from task_builder.support.user_files import PathLike


def simulate(
    bundle: Bundle | PathLike,
    data: PathLike,
    options: SimulationOptions | None = None,
    *,
    notify: Callable[[str], None] | None = None,
    on_round: Callable[[int, int, Mapping[str, float]], None] | None = None,
    warn: Callable[[Diagnostic], None] | None = None,
) -> Simulation:
    """Runs a bundle's own round graphs on local data, or resumes such a run.

    Args:
      bundle: A bundle, or its folder. Its files are verified either way.
      data: A table, or a folder with a table or a TFRecord file for each client: see docs/data.md.
      options: The rounds, the seed, the run folder and so on.
      notify: Told what was read and each caveat before the first round, and that a run is being resumed.
      on_round: Told, after each round, its number, the last round's number and its metrics.
      warn: Told each warning about the data before the first round. The result lists them too.

    Raises:
      InputError: The bundle, the data, the options or the run folder are at fault.
    """
    toolchain.require_supported_platform()
    options = options or SimulationOptions()
    opened = load_bundle(bundle)
    config = read_config(opened)
    scenario = scenario_of(opened, config, options)
    require_data(data, options)
    identity = run_folder.identity_of(opened, options)
    folder = run_folder.checked_folder(opened, identity, options.run_dir)

    from task_builder.local.simulate.run import Run

    listener = run_folder.Listener.of(notify, on_round, warn)
    with explaining_full_disk(folder):
        return Run(opened, config, options, scenario, listener).play(data, identity)


def require_data(data: PathLike, options: SimulationOptions) -> None:
    for flag, path in (("--data", data), ("--eval_data", options.eval_data)):
        if path is not None and not os.path.exists(locate(path)[0]):
            help = "give a table, or a folder with a table or a TFRecord file for each client"
            raise InputError.of(f"{flag}: there is nothing at '{printable(os.fspath(path))}'", help)
