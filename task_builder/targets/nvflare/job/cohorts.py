"""Decides which sites a round uses."""

import secrets
from collections.abc import Iterable, Mapping

from .ledger import Participation
from .rules import TrainingRules


def free_sites(
    sites: Iterable[str], history: Mapping[str, Participation], index: int, rules: TrainingRules
) -> list[str]:
    """Those that may join round `index`, least used first, which keeps the most sites free for later rounds."""
    never = Participation(count=0, last_round=-rules.gap)
    entries = {site: history.get(site, never) for site in sites}
    free = [
        site
        for site, entry in entries.items()
        if index - entry.last_round >= rules.gap and entry.count < rules.max_participations
    ]
    return sorted(free, key=lambda site: (entries[site].count, entries[site].last_round, site))


def poisson_sample(sites: Iterable[str], odds: tuple[int, int]) -> list[str]:
    """One draw for each site, from the operating system's entropy.

    The caller must use whatever comes out, even nobody: drawing again, or capping the size, would make a site's
    chance depend on the others, and the accountant's ε would not hold.
    """
    chosen, population = odds
    return [site for site in sites if secrets.randbelow(population) < chosen]
