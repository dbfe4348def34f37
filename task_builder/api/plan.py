"""Searches a spec's separation and mechanism for the least noise, without TensorFlow.

Each candidate is a change to the spec that goes through the resolver, so the figures are those of `check`.
"""

import contextlib
import fractions
import math
from collections.abc import Iterator, Sequence

from task_builder.api.check import Checked, Options, SpecSource, load_spec, run_front_end
from task_builder.api.plan_changes import (
    changed_spec,
    choice_of,
    differences,
    other_budgets,
    ranked,
    value_of,
    variation,
)
from task_builder.api.plan_sites import plan_sites
from task_builder.privacy.figures import at_most
from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.plan import MOST_CHOSEN_BANDS, PrivacyRequest
from task_builder.privacy.planner import plan_privacy
from task_builder.proto import spec_pb2
from task_builder.report.sections.planning import Choice, Planning
from task_builder.runtime.round.participation import Limits
from task_builder.spec.resolve.limits import RANGES, remove_bad_values
from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.privacy import DEFAULT_INITIAL_CLIP, adapts_clip_norm
from task_builder.spec.resolve.resolver import draft_task, resolve
from task_builder.spec.resolve.serving import as_written, why_no_dropouts
from task_builder.spec.text.editing import Changes
from task_builder.spec.text.spec import Spec
from task_builder.support.diagnostics import Diagnostic, InputError, Severity, error, has_errors
from task_builder.targets import targets_named
from task_builder.targets.target import serving_of

_PRIVACY = "differential_privacy"
_RUNTIME = "federated_learning.learning_process.runtime_config"
_EVALUATION = "federated_learning.evaluation"
_BUDGET = "policies.model_release_policy"
_SEPARATION = "policies.min_separation_policy.minimum_separation"
_TYPE, _SAMPLING, _BANDS = (f"{_PRIVACY}.{name}" for name in ("type", "sampling", "bands"))
_MULTIPLIER = f"{_PRIVACY}.noise_multiplier"
# What follows from the spec's own mechanism, or would get in the way of another.
_REMOVED = (*(name for each in Mechanism for name in each.fields), "init_clip_norm", "clipped_count_stddev")
_WITHIN_A_SITE = (spec_pb2.PrivacyUnit.RECORD, spec_pb2.PrivacyUnit.PERSON)
_TIE = 1.001  # Within this of the least noise, the simpler mechanism wins.


def plan(
    spec: SpecSource, options: Options | None = None, *, available: float = 1.0, dropouts: float | None = None
) -> Planning:
    """Finds the mechanism and the separation that leave the least noise in the model. It writes nothing.

    It keeps max_participations, sampling: NONE and a given noise_multiplier, and shortens only a separation that
    cannot be filled. Where a record or a person is protected, it finds the batch size and the steps instead.

    Args:
      spec: A spec file's path or gs:// URL, or a TaskConfig. A task for devices must have `population_size`.
      options: The targets, which decide whether a server can sample.
      available: The share of the population that every round can count on.
      dropouts: The share of those invited that send nothing. The over-selection is set to make up for them.

    Raises:
      InputError: The spec is at fault, or no round can be filled.
    """
    return plan_spec(load_spec(spec), options or Options(), available, dropouts)


def plan_spec(spec: Spec, options: Options, available: float, dropouts: float | None = None) -> Planning:
    if dropouts is not None and (problem := why_no_dropouts(dropouts)):
        raise InputError(problem)
    if not 0 < available <= 1:
        raise InputError.of(
            f"--available is {available:g}", "give a share above 0 and up to 1: 0.2 means 20% of devices"
        )
    _require_something_to_plan(spec)
    if spec.config.differential_privacy.unit in _WITHIN_A_SITE:
        if available != 1 or dropouts is not None:
            message = "--available and --dropouts have no effect where each site adds its own noise"
            raise InputError.of(message, "leave them out")
        return plan_sites(spec, options)
    # Each candidate has a type of its own, so the resolver never sees the spec's.
    if faults := [each for each in remove_bad_values(changed_spec(spec, {}).config) if each.field == _TYPE]:
        raise InputError(*map(spec.locate, faults))
    # The spec's own separation may be one that cannot be filled.
    probe = {**_cleared(spec.config), _TYPE: "FIXED_GAUSSIAN", _SAMPLING: "NONE", _SEPARATION: 1}
    probe |= dict.fromkeys((_MULTIPLIER, f"{_PRIVACY}.noise_tuned_for"))
    checked = run_front_end(changed_spec(spec, probe), options, None)
    search = _Search(spec, checked, available, dropouts, options.targets)

    def warnings_of(choice: Choice) -> list[Diagnostic]:
        return run_front_end(changed_spec(spec, choice.changes), options, None).warnings.found

    unsampled, notes = search.unsampled({}), list(search.why_not_sampled())
    sampled = [] if notes else search.sampled({})
    if sampled:
        usual = {found.field for found in warnings_of(_ranked(unsampled)[0])}
        if new := [found for found in warnings_of(_ranked(sampled)[0]) if found.field not in usual]:
            least = _ranked(sampled)[0]
            if _ranked([*unsampled, least])[0] is least:
                notes.append(
                    f"With sampling, {least.mechanism} would leave noise of {least.noise.stddev:.3g}. It is left "
                    f"out because {new[0].message}. To allow it, {new[0].help}."
                )
            sampled = []
    choices = _ranked([*unsampled, *sampled])
    if dropouts and not (choices[0].is_sampled or serving_of(targets_named(checked.targets)).over_selects):
        notes.append(
            "The nvflare server invites just the report goal, so a site that drops out shrinks its round."
        )
    bands = _ranked(sampled)[0].bands or 1 if sampled else 0
    request, best = search.request({}), choices[0]
    changed = differences(spec.config, best.changes)
    if request.noise_multiplier and _SEPARATION in best.changes:
        changed.append(
            ("ε, with this noise_multiplier", at_most(search.own_epsilon()), at_most(best.epsilon))
        )
    return Planning(
        name=checked.resolution.task.population_name,
        targets=checked.targets,
        request=request,
        available=available,
        choices=choices,
        variations=[
            variation(label, changes, lambda varied: search.best(varied, bands))
            for label, changes in _variations(request)
        ],
        notes=[*notes, *_notes(spec.config, request, choices[0])],
        warnings=warnings_of(choices[0]),
        changed=changed,
    )


def _require_something_to_plan(spec: Spec) -> None:
    privacy = spec.config.differential_privacy
    if has_errors(spec.problems):
        return  # The front end reports them.
    if spec.config.mode == spec_pb2.TaskMode.EVAL_ONLY:
        found = error(
            "mode is EVAL_ONLY, which has no mechanism to choose", "plan the training task", field="mode"
        )
    elif spec.config.mode == spec_pb2.TaskMode.STATISTICS:
        found = error(
            "mode is STATISTICS, which has no mechanism to choose", "`check` shows its noise", field="mode"
        )
    elif not (privacy.population_size or privacy.unit in _WITHIN_A_SITE):
        message = f"{_PRIVACY}.population_size is unset, and the plan depends on it"
        found = error(
            message, "set it to the number of devices or sites", field=f"{_PRIVACY}.population_size"
        )
    else:
        return
    raise InputError(spec.locate(found))


def _cleared(config: spec_pb2.TaskConfig) -> Changes:
    changes: dict[str, object] = dict.fromkeys(f"{_PRIVACY}.{name}" for name in _REMOVED)
    if adapts_clip_norm(config.differential_privacy):
        changes[f"{_PRIVACY}.clip_norm"] = config.differential_privacy.init_clip_norm or DEFAULT_INITIAL_CLIP
    return changes


def _ranked(choices: Sequence[Choice]) -> list[Choice]:
    return ranked(choices, _TIE)


def _rate(goal: int, share: fractions.Fraction) -> float:
    """The over-selection at which that share makes up the goal, rounded up to the fewest digits that do."""
    digits = 10 ** len(str(goal))
    return math.ceil(fractions.Fraction(math.ceil(goal / share) - goal, goal) * digits) / digits or 1e-9


def _variations(request: PrivacyRequest) -> Iterator[tuple[str, Changes]]:
    for label, path, value in (
        ("Report goal", f"{_RUNTIME}.report_goal", request.report_goal),
        ("Rounds", f"{_BUDGET}.num_max_training_rounds", request.rounds),
    ):
        for other in (value // 2, value * 2):
            if other:
                yield f"{label} {other:,}", {path: other}
    if not request.noise_multiplier:
        yield from other_budgets(request)
    if request.keyholder_key:
        yield "No secure aggregation", {f"{_PRIVACY}.secure_aggregation": None}


def _notes(config: spec_pb2.TaskConfig, request: PrivacyRequest, best: Choice) -> Iterator[str]:
    if adapts_clip_norm(config.differential_privacy) and not request.noise_multiplier:
        yield "The plan has a fixed clip norm, at your initial one. `build_task tune` finds a good one."
    if request.keyholder_key:
        yield (
            "Secure aggregation makes the noise √2 times as large, since the operator and the keyholder each add all "
            f"of it. A report goal of {math.ceil(request.noise_factor * request.report_goal):,} would make up for it."
        )
    if best.bands:
        yield f"For its bands, the server keeps {8 * (best.bands - 1):,} bytes for each trainable parameter."
    is_plain = request.server == type(request.server)()
    privacy = config.differential_privacy
    if Mechanism[best.mechanism].fields and not (
        is_plain or privacy.noise_tuned_for or privacy.noise_multiplier
    ):
        yield "The server has momentum or a schedule, so noise_tuned_for: FINAL_MODEL would lower the noise further."


class _Search:
    def __init__(
        self,
        spec: Spec,
        checked: Checked,
        available: float,
        dropouts: float | None,
        targets: Sequence[str] | None,
    ) -> None:
        """`targets` are those that the caller gave. The choice holds for them, so they go into the spec."""
        self._spec, self._serving = spec, serving_of(targets_named(checked.targets))
        self._options = ResolveOptions(
            population_name=checked.resolution.task.population_name,
            history=checked.history,
            statistics=checked.statistics,
            serving=self._serving,
        )
        self._available = as_written(available)
        self._answering = None if dropouts is None else 1 - as_written(float(dropouts))
        self._privacy, self._gap = spec.config.differential_privacy, value_of(spec.config, _SEPARATION) or 1
        named = (targets if isinstance(targets, str) else ",".join(targets or ())).lower()
        self._targets = {"targets": [name for name in checked.targets if name in named]} if named else {}

    def request(self, varied: Changes) -> PrivacyRequest:
        changes = {**_cleared(self._spec.config), _TYPE: "BLT", **varied}
        draft = draft_task(changed_spec(self._spec, changes), self._options)
        if errors := [each for each in draft.root.findings.diagnostics if each.severity is Severity.ERROR]:
            raise InputError(*errors)
        assert draft.request is not None
        return draft.request

    def _choice(self, changes: Changes) -> Choice:
        """With a type among the changes, the spec's own mechanism gives way."""
        if kind := changes.get(_TYPE):
            changes = {**_cleared(self._spec.config), **changes}
            if kind == "FIXED_GAUSSIAN":
                changes[f"{_PRIVACY}.noise_tuned_for"] = None
        task = resolve(changed_spec(self._spec, changes), self._options).task
        chosen = {_BANDS: task.bands or None} if kind else {}
        return choice_of(self._spec, {**changes, **chosen, **self._targets}, task)

    def _over_selection(self, goal: int) -> Changes:
        """Invites enough that those who answer make up each goal, on average."""
        if self._answering is None or not self._serving.over_selects:
            return {}
        goals = {_RUNTIME: goal}
        if evaluation_goal := value_of(self._spec.config, f"{_EVALUATION}.report_goal"):
            goals[_EVALUATION] = evaluation_goal
        return {f"{path}.over_selection_rate": _rate(each, self._answering) for path, each in goals.items()}

    def unsampled(self, varied: Changes) -> list[Choice]:
        """At the longest separation that fills: a longer one only takes patterns of participation away.

        The trees are left out, since BLT always has less noise.
        """
        varied = {**varied, **self._over_selection(self.request(varied).report_goal)}
        request = self.request(varied)
        pool = math.floor(self._available * request.population)
        if pool < request.report_goal:
            message = f"{pool:,} of the {request.population:,} are available, which cannot fill one round"
            help = "lower report_goal, or raise --available"
            raise InputError(self._spec.locate(error(message, help, field=f"{_RUNTIME}.report_goal")))
        used = request.max_aggregation_size if self._serving.over_selects else request.report_goal
        # While each earlier round's devices rest, the others must still make up a goal.
        gap = min((pool - request.report_goal) // used + 1, request.rounds)
        limits = Limits(gap, request.max_participations)
        if pool < (needed := limits.fewest_participants(request.report_goal, request.rounds, used)):
            message = (
                f"max_participations leaves the {pool:,} that are available short: the rounds need {needed:,}"
            )
            help = "raise it or --available, or lower report_goal or the rounds"
            raise InputError(self._spec.locate(error(message, help, field=f"{_PRIVACY}.max_participations")))
        if gap == request.rounds:  # Each joins once, however long it is.
            gap = max(gap, self._gap)
        if self._privacy.noise_multiplier:  # It has a meaning only with the mechanism that it was found for.
            return [self._choice(varied) if gap >= self._gap else self._shortened(varied, gap)]
        if not self._serving.keeps_separation:  # A longer one would lower the noise, and ε would not hold.
            gap = min(gap, self._gap)
        kinds = ["FIXED_GAUSSIAN", "BLT", *(["BANDED"] if gap > 1 else [])]
        # Unset sampling is NONE, except with BANDED.
        return [
            self._choice(
                {**varied, _SEPARATION: gap, _TYPE: kind}
                | ({_SAMPLING: "NONE"} if kind == "BANDED" or self._privacy.sampling else {})
            )
            for kind in kinds
        ]

    def _shortened(self, varied: Changes, gap: int) -> Choice:
        try:
            return self._choice({**varied, _SEPARATION: gap})
        except InputError as failure:
            message = f"the rounds fill only if minimum_separation is {gap:,} or less, and with that:"
            raise InputError(
                self._spec.locate(error(message, field=_SEPARATION)), *failure.diagnostics
            ) from None

    def own_epsilon(self) -> float:
        """Of the spec as it is, whether or not its rounds can be filled."""
        request = draft_task(self._spec, self._options).request
        found = request and plan_privacy(request, allow_overspend=True)[0]
        return found.epsilon if found else math.inf

    @property
    def _reached(self) -> fractions.Fraction:
        """The share of a sample that sends something."""
        return self._available * (self._answering or 1)

    def why_not_sampled(self) -> Iterator[str]:
        if self._privacy.noise_multiplier:
            yield "The spec gives noise_multiplier, so its mechanism stays. Remove that field to have both chosen."
        elif self._privacy.HasField("secure_aggregation"):
            yield "Sampling is left out: the operator would know who was drawn, so secure aggregation counts on none."
        elif not self._serving.keeps_separation:
            yield "Sampling and a longer separation are left out: they need edge or nvflare as the only servers."
        elif not self._serving.samples:
            yield "Sampling is left out: it needs edge or nvflare as the only serving targets."
        elif self._privacy.sampling == spec_pb2.Sampling.NONE:
            yield "Sampling is left out, since the spec says sampling: NONE."
        elif self._privacy.max_participations:
            yield "Sampling is left out: rounds would shrink as devices reach the spec's max_participations."
        elif self._gap > MOST_CHOSEN_BANDS:
            yield (
                f"Sampling is left out: its rounds fill only at a minimum_separation of {MOST_CHOSEN_BANDS} or less, "
                f"and the spec has {self._gap:,}. Remove that field to have it considered."
            )
        elif float(1 / self._reached - 1) not in RANGES["over_selection_rate"]:
            yield "Sampling is left out: too few devices are available for a sample to fill a round."

    def sampled(self, varied: Changes, bands: int = 0) -> list[Choice]:
        """Draws enough devices that those of them who are available, and answer, make up the goal, on average."""
        request = self.request(varied)
        drawn = math.ceil(request.report_goal / self._reached)
        # Taking turns in groups keeps the spec's separation, if there are enough of them.
        if (groups := request.population // drawn) < min(self._gap, request.rounds):
            return []
        common = {**varied, **self._over_selection(request.report_goal), _SAMPLING: "POISSON"}
        common[f"{_RUNTIME}.over_selection_rate"] = _rate(request.report_goal, self._reached)
        bands = min(bands, groups)
        kinds: list[Changes] = [{_TYPE: "FIXED_GAUSSIAN"}] if bands < 2 and self._gap == 1 else []
        if bands != 1 and groups > 1:
            kinds.append({_TYPE: "BANDED", _BANDS: bands or None})
        found = []
        for kind in kinds:
            with contextlib.suppress(InputError):  # As when δ alone covers so small a sample.
                found.append(self._choice({**common, **kind}))
        return found

    def best(self, varied: Changes, bands: int) -> Choice:
        """With sampling it keeps `bands`, since searching them again gains little and takes a second."""
        return _ranked([*self.unsampled(varied), *(self.sampled(varied, bands) if bands else [])])[0]
