"""The table of mechanisms. Each names the Strategy, in a file beside this one, that has its mathematics.

The table imports nothing slow, since a spec is checked against it before anything is accounted for.
"""

import dataclasses
import enum
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from task_builder.privacy.mechanisms.independent import Strategy

# The adaptive tree starts afresh after this many rounds, and then at this period.
FIRST_TREE_ROUNDS, LATER_TREE_ROUNDS = 128, 1024
_FIXED = "Updates are clipped to a fixed norm, and"
_CORRELATED = "the sums get Gaussian noise that is correlated"


@dataclasses.dataclass(frozen=True)
class _Entry:
    strategy: str  # As "file:Class".
    description: str  # For the report.
    adaptive: bool = False  # Whether the clip norm follows the updates.
    correlated: bool = True  # Whether later noise partly cancels earlier noise.
    gains_from_sampling: bool = False
    # The spec's fields that fix the strategy's parameters, and what those are called. Without them, it is fitted.
    fields: tuple[str, ...] = ()
    parameters: str = ""


class Mechanism(enum.Enum):
    """Named as in the spec."""

    FIXED_GAUSSIAN = _Entry(
        "independent:Strategy",
        f"{_FIXED} each round's sum gets independent Gaussian noise.",
        correlated=False,
        gains_from_sampling=True,
    )
    TREE_AGGREGATION = _Entry("tree:Tree", f"{_FIXED} {_CORRELATED} across rounds by a binary tree.")
    ADAPTIVE_GAUSSIAN = _Entry(
        "independent:Strategy",
        "Updates are clipped to a norm that follows their median, by a noised count, and each round's sum gets "
        "independent Gaussian noise.",
        adaptive=True,
        correlated=False,
        gains_from_sampling=True,
    )
    ADAPTIVE_TREE = _Entry(
        "tree:RestartingTree",
        f"Updates are clipped, and {_CORRELATED} across rounds by a binary tree. After {FIRST_TREE_ROUNDS} rounds, "
        f"and then every {LATER_TREE_ROUNDS}, the tree restarts and the clip norm moves to a noised estimate of the "
        "updates' median norm.",
        adaptive=True,
    )
    BLT = _Entry(
        "blt:Blt",
        f"{_FIXED} {_CORRELATED} across rounds by a buffered linear Toeplitz matrix, optimised for this task.",
        fields=("blt_decays", "blt_scales"),
        parameters="buffers",
    )
    BANDED = _Entry(
        "banded:Banded",
        f"{_FIXED} {_CORRELATED} across nearby rounds by a banded Toeplitz matrix, optimised for this task.",
        gains_from_sampling=True,
        fields=("bands", "band_coefficients"),
        parameters="bands",
    )

    def __init__(self, entry: _Entry) -> None:
        self.description, self.adaptive, self.correlated = entry.description, entry.adaptive, entry.correlated
        self.gains_from_sampling, self.fields = entry.gains_from_sampling, entry.fields

    @property
    def strategy(self) -> type["Strategy"]:
        return pkgutil.resolve_name(f"{__name__}.{self.value.strategy}")


# The fields that hold fitted numbers. The spec, the report and a server's ledger all have them under these names.
FITTED_FIELDS = tuple(name for each in Mechanism for name in each.fields if name != "bands")
