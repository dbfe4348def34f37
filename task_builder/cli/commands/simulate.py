"""build_task simulate"""

import argparse

from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, from_flags
from task_builder.cli.run_display import played, show_run
from task_builder.local.runs.options import DEVICE_RUNTIMES, SimulationOptions
from task_builder.runtime.round.kernels import set_tensorflow_defaults


def add_data_flags(parser: Parser) -> None:
    """`rehearse` has these too."""
    parser.add_argument("bundle", metavar="BUNDLE")
    add_reading_flags(parser, held_out="the training clients")
    parser.flag("rounds", "the round to stop after (default: the task's last)", type=int, metavar="N")
    parser.flag("run_dir", "where the run is kept, and resumed from (default: under runs/)", metavar="FOLDER")


def add_reading_flags(parser: Parser, *, held_out: str) -> None:
    flag = parser.flag
    flag("data", "a table, or a folder with a table or a TFRecord file for each client", required=True)
    flag("eval_data", f"held-out data to evaluate on (default: {held_out})", metavar="DATA")
    flag(
        "client_column",
        "the column that says whose example a row is (default: the spec's, or %(default)s)",
        default=SimulationOptions.client_column,
        metavar="NAME",
    )
    flag("encoding", "that of the data's text, such as cp1251 (default: a guess)", metavar="NAME")
    flag("split", "pool the data and deal it out to N clients", type=int, metavar="N")
    flag("label_skew", "skew the split: 0.1 is a few classes a client, 100 all", type=float, metavar="ALPHA")


def add_flags(parser: Parser) -> None:
    add_data_flags(parser)
    flag = parser.flag
    flag("cohort", "let N clients stand in for the report goal; not private", type=int, metavar="N")
    flag(
        "dropouts",
        "over-select as the server does, and let this share of those invited send nothing",
        type=float,
        metavar="SHARE",
    )
    flag("seed", "make the run repeatable; not private", type=int, metavar="N")
    parser.switch(
        "baselines", "also train without noise, on the pooled data and at each site alone, and compare"
    )
    flag(
        "device_runtime",
        "litert runs the device program, and tflite ODP's flatbuffer (default: %(default)s)",
        choices=DEVICE_RUNTIMES,
        default=SimulationOptions.device_runtime,
    )


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.api.simulate import simulate

    options = from_flags(SimulationOptions, flags)
    set_tensorflow_defaults()
    simulation = played(simulate, flags, options, console)
    label = " (seeded: not private)" if options.seed is not None else ""
    show_run(
        f"Simulated {simulation.rounds:,} round{'s' * (simulation.rounds > 1)}{label}.", simulation, console
    )
