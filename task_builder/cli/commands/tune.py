"""build_task tune"""

import argparse
import dataclasses
import json
import shlex

import task_builder
from task_builder.cli.commands.check import add_spec_flags
from task_builder.cli.commands.simulate import add_reading_flags
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag, from_flags
from task_builder.local.runs.options import DEFAULT_COHORT, TuneOptions
from task_builder.local.tune.results import Trial, Tuning
from task_builder.runtime.round.kernels import set_tensorflow_defaults


def add_flags(parser: Parser) -> None:
    add_spec_flags(parser)
    add_reading_flags(parser, held_out="a fifth of the clients, or of each site")
    flag = parser.flag
    flag(
        "trials",
        "stop once the study has N finished trials (default: %(default)s)",
        type=int,
        default=TuneOptions.trials,
        metavar="N",
    )
    flag("minutes", "start no trial after this long", type=float, metavar="N")
    flag(
        "metric",
        "the held-out score to improve (default: loss, or auc-roc where a rare outcome needs it)",
        default=TuneOptions.metric,
        metavar="NAME",
    )
    flag("rounds", "the round that a trial stops after (default: the task's last)", type=int, metavar="N")
    flag(
        "cohort",
        f"let N clients stand in for the report goal (default: {DEFAULT_COHORT})",
        type=int,
        metavar="N",
    )
    flag(
        "seed",
        "of the trials and the search (default: %(default)s)",
        type=int,
        default=TuneOptions.seed,
        metavar="N",
    )
    flag("storage", "a database that several machines share (default: one in the run folder)", metavar="URL")
    flag("run_dir", "where the search is kept, and resumed from (default: under runs/)", metavar="FOLDER")
    flag("output", "where the best spec goes (default: in the run folder)", metavar="SPEC")
    add_format_flag(parser)


def run(flags: argparse.Namespace, console: Console) -> None:
    options = from_flags(TuneOptions, flags)
    console.after_interruption = "every finished trial is kept; run the same command again to resume"
    set_tensorflow_defaults()
    console.progress("Loading the model and the data")

    def show_round(trial: int, number: int, last: int) -> None:
        if console.err.isatty() or console.interrupted:
            console.progress(f"Trial {trial}, round {number}/{last}")

    tuning = task_builder.tune(
        flags.config,
        flags.data,
        options,
        model=flags.saved_model,
        notify=lambda sentence: console.tell(f"note: {sentence}"),
        on_round=show_round,
        on_trial=lambda trial, so_far: console.tell(_line(trial, so_far, options.trials)),
        warn=lambda found: console.tell(str(found)),
    )
    for found in tuning.warnings:
        console.tell(str(found))
    console.show(_as_json(tuning) if flags.format == "json" else _as_text(tuning, flags))


def _line(trial: Trial, tuning: Tuning, most: int) -> str:
    goal, value = tuning.goal, tuning.goal.value(trial)
    settings = "  ".join(
        f"{name.replace('_learning', '').replace('max_training_batches_per_client', 'steps')} {each:<8g}"
        for name, each in trial.settings.items()
    )
    result = f"{trial.outcome}" + ("" if value is None else f", {goal.metric} {value:.4g}")
    return f"[{len(tuning.trials)}/{most}] trial {trial.number:<3} {settings}  {result}" + (
        ", the best so far" * (trial == tuning.best)
    )


def _as_text(tuning: Tuning, flags: argparse.Namespace) -> str:
    from task_builder.local.tune.page import summary
    from task_builder.report.render.terminal import render_sections

    build = ["build_task", "--config", str(tuning.spec)]
    for name in ("saved_model", "targets"):
        if isinstance(given := getattr(flags, name), str):
            build += [f"--{name}", given]
    places = f"Spec: {tuning.spec}\nReport: {tuning.path / 'report.html'}\nBuild it with: {shlex.join(build)}"
    return f"{render_sections([summary(tuning)])}\n\n{places}"


def _as_json(tuning: Tuning) -> str:
    fields = {
        "spec": str(tuning.spec),
        "run_dir": str(tuning.path),
        "study": tuning.study,
        "metric": tuning.goal.metric,
        "best": tuning.best and dataclasses.asdict(tuning.best),
        "trials": [dataclasses.asdict(each) for each in tuning.trials],
        "caveats": tuning.caveats,
    }
    return json.dumps(fields, indent=2)
