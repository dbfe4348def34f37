"""build_task check"""

import argparse

import task_builder
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser
from task_builder.cli.reporting import add_format_flag, show_report
from task_builder.targets import DEFAULT_TARGETS, TARGETS


def add_flags(parser: Parser) -> None:
    """These are the build's flags too, so that `check` can be put in front of them."""
    parser.flag("config", "the spec: a path or gs:// URL", "task_config", required=True, metavar="SPEC")
    parser.flag("saved_model", "the model to build, in place of the spec's model.path", metavar="MODEL")
    parser.flag("population_name", "used in place of the spec's", metavar="NAME")
    parser.flag(
        "targets", f"some of {','.join(TARGETS)} (default: %(default)s)", default=",".join(DEFAULT_TARGETS)
    )
    add_format_flag(parser)
    parser.switch("strict", "treat warnings as errors")
    parser.switch("skip_dp_check", "allow noise that overspends the budget; the report gives the real ε")
    parser.switch("skip_dp_aggregator", "neither clip nor add noise; the report claims no guarantee")
    parser.switch("skip_flex_ops_check", "allow ops that a stock Android phone lacks")
    parser.switch("build_artifact_only", "require the spec's artifact_building URLs")


def options_from(flags: argparse.Namespace) -> "task_builder.Options":
    return task_builder.Options(
        targets=flags.targets.split(","),
        population_name=flags.population_name,
        skip_dp_check=flags.skip_dp_check,
        skip_dp_aggregator=flags.skip_dp_aggregator,
        skip_flex_ops_check=flags.skip_flex_ops_check,
        build_artifact_only=flags.build_artifact_only,
        strict=flags.strict,
    )


def run(flags: argparse.Namespace, console: Console) -> None:
    show_report(task_builder.check(flags.config, options_from(flags)), flags.format, console)
