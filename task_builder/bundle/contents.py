"""A bundle's round graphs, and the weights that they start from."""

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.models.saving import WEIGHTS_FILE, read_weights
from task_builder.runtime.round import graphs
from task_builder.runtime.round.runner import Values
from task_builder.support.diagnostics import InputError, Location, error


def read_round(bundle: Bundle, phase: str) -> graphs.Round:
    if not bundle.has(layout.ROUNDS, phase):
        help = f"build it with a mode that includes {phase}"
        raise InputError(error(f"the bundle has no {phase} round", help, location=Location(str(bundle.path))))
    return graphs.load_round(bundle.path / layout.ROUNDS / phase)


def initial_weights(bundle: Bundle) -> Values:
    """By their names in the state. Runner.initialize makes a whole state of them."""
    return graphs.named_weights(*read_weights(bundle.path / layout.MODEL / WEIGHTS_FILE))
