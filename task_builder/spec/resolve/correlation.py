"""Resolves the fields that shape correlated noise: each mechanism's parameters, and what they are fitted to."""

import dataclasses

from task_builder.privacy.mechanisms import FITTED_FIELDS, Mechanism
from task_builder.privacy.plan import Parameters, PrivacyRequest, Sampling
from task_builder.spec.resolve.section import Section

_MOST_TUNED_ROUNDS = 20_000  # The fit takes a time in proportion.


def with_correlation(privacy: Section, kind: str, request: PrivacyRequest) -> PrivacyRequest:
    """`kind` is the mechanism's name."""
    stated = {each: _parameters(privacy, kind, each) for each in Mechanism if each.fields}
    # Given coefficients are as many as the bands.
    name, column = next(iter(stated[Mechanism.BANDED]), ("bands", ()))
    bands = privacy.message.bands or len(column) or None
    if (
        bands
        and request.sampling is Sampling.POISSON
        and request.max_aggregation_size
        and bands > request.most_groups
    ):
        privacy.error(
            "bands" if privacy.has("bands") else name,
            f"makes {bands:,} groups, but {request.population:,} devices make only {request.most_groups:,} that can "
            f"each fill a round of {request.max_aggregation_size:,}",
            "lower it or over_selection_rate, or remove it to have it chosen",
        )
    is_tuned = _is_tuned(privacy, kind, request.rounds)
    return dataclasses.replace(
        request, parameters=sum(stated.values(), ()), bands=bands, tuned_for_final_model=is_tuned
    )


def _parameters(privacy: Section, kind: str, mechanism: Mechanism) -> Parameters:
    if kind not in (mechanism.name, "AUTO") and privacy.is_sound("type"):
        privacy.ignore(list(mechanism.fields), f"{kind} has no {mechanism.value.parameters}")
    names = [name for name in mechanism.fields if name in FITTED_FIELDS]
    parameters = tuple((name, tuple(getattr(privacy.message, name))) for name in names if privacy.has(name))
    if parameters and privacy.is_sound(*names):
        for problem in mechanism.strategy.problems(parameters, privacy.message.bands):
            privacy.error(*problem)
    return parameters


def _is_tuned(privacy: Section, kind: str, rounds: int) -> bool:
    name = "noise_tuned_for"
    if kind != "AUTO" and not Mechanism[kind].fields and privacy.is_sound("type"):
        privacy.ignore([name], f"{kind} has no correlation to fit")
    is_tuned = privacy.has(name) and privacy.choice(name, "PREFIX_SUMS") == "FINAL_MODEL"
    if is_tuned and rounds > _MOST_TUNED_ROUNDS:
        privacy.ignore(
            [name], f"the noise is fitted to the final model only up to {_MOST_TUNED_ROUNDS:,} rounds"
        )
        return False
    return is_tuned
