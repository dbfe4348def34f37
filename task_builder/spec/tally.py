"""The vector that a STATISTICS task adds up, and what each part of it is.

    rows | for a number: Σu, Σ(2u² − 1), histogram, missing | for a category: histogram, other, missing | trees

u is a number clamped and scaled to [−1, 1]. A tree has an entry for each live prefix and each next letter.
"""

import dataclasses
import math
import statistics

from task_builder.privacy.plan import PrivacyPlan
from task_builder.runtime.raw_columns import CATEGORY, LETTERS, NUMBER, Column

FILE = "tally.json"  # In a bundle's model folder.
# A prefix lives, and a word is found, if its noised count is over this many standard deviations.
THRESHOLD = 3.5
RECOUNT_THRESHOLD = 1.0  # In the last round, which drops most of the words that the noise made.
# Of what one row adds to a part. A participant's whole part of a tree has norm 1.
_SQUARED_NORMS = {NUMBER: 3, CATEGORY: 1, LETTERS: 1}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Part:
    column: Column
    bins: int = 0
    categories: tuple[str, ...] = ()  # As the spec spells them.
    most_words: int = 0
    most_prefixes: int = 0

    @property
    def size(self) -> int:
        if self.column.kind == LETTERS:  # Letter 0 ends a word.
            return self.most_prefixes * (len(self.column.alphabet) + 1)
        return self.bins + 3 if self.column.kind == NUMBER else self.column.width


@dataclasses.dataclass(frozen=True)
class Tally:
    parts: tuple[Part, ...]  # In the order of the columns in an example.
    # A participant's sums are divided by this, or by its rows if those are more. None leaves them as they are.
    most_rows: int | None = None

    @property
    def summed(self) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.column.kind != LETTERS)

    @property
    def trees(self) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.column.kind == LETTERS)

    @property
    def summed_size(self) -> int:
        """A task that only looks for words spends nothing on counting rows."""
        return 1 + sum(part.size for part in self.summed) if self.summed else 0

    @property
    def size(self) -> int:
        return self.summed_size + sum(part.size for part in self.trees)

    @property
    def bound(self) -> float:
        """On the L2 norm of what one unit of privacy adds in a round."""
        return math.sqrt(bool(self.summed) + sum(_SQUARED_NORMS[part.column.kind] for part in self.parts))

    @property
    def fewest_rounds(self) -> int:
        return 1 + max((part.column.longest for part in self.trees), default=0)

    def _stddev(self, plan: PrivacyPlan) -> float:
        """Of a round's sum. Each site adds noise of its own."""
        return (
            plan.update_noise_multiplier
            * self.bound
            * math.sqrt(plan.request.report_goal if plan.request.records else 1)
        )

    def count_error(self, plan: PrivacyPlan) -> float:
        """The standard error of a bin or a category, in rows."""
        return self._stddev(plan) * (self.most_rows or 1) / math.sqrt(plan.request.rounds)

    def holders_needed(self, plan: PrivacyPlan) -> float:
        """Who hold no other word, for one to pass the threshold in every round, nine times in ten."""
        return self._stddev(plan) * (
            THRESHOLD + statistics.NormalDist().inv_cdf(0.9 ** (1 / self.fewest_rounds))
        )
