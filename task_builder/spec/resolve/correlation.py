"""Resolves the fields that shape correlated noise: BLT's buffers, the bands, and what they are fitted to."""

import array
import dataclasses
import itertools
import math

from task_builder.privacy.plan import BltBuffers, PrivacyRequest, Sampling
from task_builder.spec.resolve.section import Section

_MOST_TUNED_ROUNDS = 20_000  # The fit takes a time in proportion.
_REFIT = "remove it, and they are fitted to the task"


def with_correlation(privacy: Section, kind: str, request: PrivacyRequest) -> PrivacyRequest:
    """`kind` is the mechanism's name."""
    buffers = _buffers(privacy, kind)
    if kind not in ("BANDED", "AUTO") and privacy.is_sound("type"):
        privacy.ignore(["bands", "band_coefficients"], f"{kind} has no bands")
    coefficients = _band_coefficients(privacy)
    bands = privacy.message.bands or len(coefficients) or None
    if (
        bands
        and request.sampling is Sampling.POISSON
        and request.max_aggregation_size
        and bands > request.most_groups
    ):
        privacy.error(
            "bands" if privacy.has("bands") else "band_coefficients",
            f"makes {bands:,} groups, but {request.population:,} devices make only {request.most_groups:,} that can "
            f"each fill a round of {request.max_aggregation_size:,}",
            "lower it or over_selection_rate, or remove it to have it chosen",
        )
    is_tuned = _is_tuned(privacy, kind, request.rounds)
    return dataclasses.replace(
        request, blt=buffers, bands=bands, band_coefficients=coefficients, tuned_for_final_model=is_tuned
    )


def _buffers(privacy: Section, kind: str) -> BltBuffers | None:
    names = ["blt_decays", "blt_scales"]
    if kind not in ("BLT", "AUTO") and privacy.is_sound("type"):
        privacy.ignore(names, f"{kind} has no buffers")
    # Rounded to float32, as the aggregator holds them.
    decays, scales = (tuple(array.array("f", getattr(privacy.message, name))) for name in names)
    help = "remove both fields, and they are fitted to the task"
    if len(decays) != len(scales) and privacy.is_sound(*names):
        privacy.error("blt_scales", f"has {len(scales)} entries, and blt_decays has {len(decays)}", help)
    elif sum(scales) > 1:
        privacy.error("blt_scales", "adds up to more than 1, for which no sensitivity is known", help)
    return BltBuffers(decays, scales) if decays else None


def _band_coefficients(privacy: Section) -> tuple[float, ...]:
    name, column, bands = "band_coefficients", tuple(privacy.message.band_coefficients), privacy.message.bands
    if column and bands and bands != len(column):
        privacy.error(name, f"has {len(column)} entries, and bands is {bands}", _REFIT)
    elif math.fsum(value * value for value in column) > 1:
        privacy.error(name, "has a norm above 1, which the accounting takes as its limit", _REFIT)
    elif column and (column[0] < 1e-3 or any(later > first for first, later in itertools.pairwise(column))):
        privacy.error(
            name, "must start at 0.001 or more and never rise, or the noise could grow without end", _REFIT
        )
    return column


def _is_tuned(privacy: Section, kind: str, rounds: int) -> bool:
    name = "noise_tuned_for"
    if kind not in ("BLT", "BANDED", "AUTO") and privacy.is_sound("type"):
        privacy.ignore([name], f"{kind} has no correlation to fit")
    is_tuned = privacy.has(name) and privacy.choice(name, "PREFIX_SUMS") == "FINAL_MODEL"
    if is_tuned and rounds > _MOST_TUNED_ROUNDS:
        privacy.ignore(
            [name], f"the noise is fitted to the final model only up to {_MOST_TUNED_ROUNDS:,} rounds"
        )
        return False
    return is_tuned
