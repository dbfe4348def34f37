"""A whole search. Whatever can be refused without TensorFlow is refused before it loads."""

import contextlib
import pathlib
from collections.abc import Callable

from task_builder.api.build import local_model
from task_builder.api.check import Options, SpecSource, report_of, run_front_end
from task_builder.api.simulate import require_data
from task_builder.bundle import layout
from task_builder.bundle.manifest import content_hash
from task_builder.local.runs import run_folder
from task_builder.local.runs.options import DEFAULT_COHORT, TuneOptions
from task_builder.local.runs.scenario import training_scenario
from task_builder.local.tune.results import Trial, Tuning
from task_builder.spec.text.writing import SpecOutput
from task_builder.support import toolchain
from task_builder.support.diagnostics import Diagnostic, InputError
from task_builder.support.disk import explaining_full_disk
from task_builder.support.user_files import PathLike, user_path


def tune(
    spec: SpecSource,
    data: PathLike,
    options: TuneOptions | None = None,
    *,
    model: PathLike | None = None,
    notify: Callable[[str], None] | None = None,
    on_round: Callable[[int, int, int], None] | None = None,
    on_trial: Callable[[Trial, Tuning], None] | None = None,
    warn: Callable[[Diagnostic], None] | None = None,
) -> Tuning:
    """Searches the clip norm and both learning rates in simulation, or resumes such a search.

    Where a record or a person is protected, it searches the batch size and the steps, and keeps the server's rate.

    Tuning on private data spends privacy that no report's ε covers.

    Args:
      spec: A spec file's path or gs:// URL, or a TaskConfig.
      data: As for `simulate`. Without `eval_data`, a fifth of its clients, or of each site, are held out.
      options: The number of trials, the storage and so on.
      model: A path or gs:// URL, used in place of the spec's model.path.
      notify: Told what was read and each caveat, and that a search is being resumed.
      on_round: Told, after each round, the trial's number, the round's and the last round's.
      on_trial: Told of each trial that this call finishes, with the search so far.
      warn: Told each warning about the spec, the model and the data before the first trial.

    Raises:
      InputError: The input is at fault, every trial diverged, or `output` changed during the search.
    """
    toolchain.require_supported_platform()
    options, notify, warn = options or TuneOptions(), notify or (lambda _: None), warn or (lambda _: None)
    checked = run_front_end(spec, Options(targets=options.targets), model)
    task = checked.resolution.task
    with checked.warnings.told_with_errors(), contextlib.ExitStack() as stack:
        if task.tally or not task.built_training:
            help = "use mode: TRAINING_AND_EVAL or TRAINING_ONLY"
            raise InputError.of(
                f"a task of mode {task.mode.name} trains nothing, so it has nothing to tune",
                help,
                field="mode",
            )
        # Sites that each add noise of their own cannot be stood in for.
        goal = task.built_training.cohort.report_goal
        cohort = options.cohort or (goal if task.unit.within_a_site else min(goal, DEFAULT_COHORT))
        scenario = training_scenario(report_of(checked), checked.resolution.config, options.rounds, cohort)
        require_data(data, options.for_simulation())
        run_folder.check_place(runs := pathlib.Path(options.for_simulation().run_dir or "runs"))
        output = None
        # The search itself writes the run folder's spec.
        if options.output and not (
            options.run_dir and user_path(options.output).resolve() == (runs / layout.SPEC).resolve()
        ):
            output = SpecOutput.claim(options.output, checked.spec, spec, "tune")
        source = stack.enter_context(local_model(task.model.path, from_spec=model is None))
        if source is not task.model.path:  # Only now can its privacy record be read.
            checked = run_front_end(spec, Options(targets=options.targets), model, source)
        held = stack.pop_all()
    with held, explaining_full_disk(runs):
        for found in checked.warnings.found:
            warn(found)
        toolchain.ensure_tff(notify)
        from task_builder.local.tune.tuner import Tuner

        tuner = Tuner(
            checked.spec,
            checked.resolution,
            options,
            scenario,
            notify,
            on_round or (lambda *_: None),
            on_trial or (lambda *_: None),
            warn,
        )
        return tuner.search(source, checked.model_hash or content_hash(source), data, output)
