"""Plans the private steps of a task that protects each record or person: their batch size, number and clip norm."""

import math
from collections.abc import Iterator

from task_builder.api.check import Checked, Options, run_front_end
from task_builder.api.plan_changes import (
    changed_spec,
    choice_of,
    differences,
    other_budgets,
    ranked,
    value_of,
    variation,
)
from task_builder.report.sections.planning import Choice, Planning
from task_builder.spec.text.editing import Changes
from task_builder.spec.text.spec import Spec
from task_builder.support.diagnostics import InputError, error

_BATCH, _STEPS = (
    f"policies.dataset_policy.{name}" for name in ("batch_size", "max_training_batches_per_client")
)
_CLIP, _RATE = "differential_privacy.clip_norm", "federated_learning.learning_process.client_learning_rate"
ENOUGH_STEPS = 100  # In a whole task. At the same total length, more of them add no noise.
_DRAWN_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
# Drawing everyone has the least noise, and the most work. Within this of it, the smallest batch wins.
_TIE = 1.05


def plan_sites(spec: Spec, options: Options) -> Planning:
    if spec.config.differential_privacy.noise_multiplier:
        field = "differential_privacy.noise_multiplier"
        message = f"{field} is set, and another batch size or more steps would change its ε"
        raise InputError(spec.locate(error(message, "remove it, and the noise is calibrated", field=field)))

    def checked(changes: Changes) -> Checked:
        return run_front_end(changed_spec(spec, changes), options, None)

    def choice(changes: Changes) -> Choice:
        return choice_of(spec, changes, checked(changes).resolution.task)

    common = _steps_and_clip(spec)
    # No batch may be larger than a site, whose size only the resolver knows. A batch of 1 fits any.
    probe = checked({**common, _BATCH: 1})
    training = probe.resolution.task.training
    assert training and training.privacy and training.privacy.request.records
    request, size = training.privacy.request, training.privacy.request.records.records_per_site
    if (
        0 < (own := value_of(spec.config, _STEPS) or 0) < common[_STEPS]
    ):  # A round then goes as far as before.
        common[_RATE] = float(f"{training.client_optimizer.learning_rate * own / common[_STEPS]:.3g}")
    batches = sorted({math.ceil(share * size) for share in _DRAWN_SHARES})
    choices = ranked([choice({**common, _BATCH: batch}) for batch in batches], _TIE)
    best = choices[0].changes
    return Planning(
        name=probe.resolution.task.population_name,
        targets=probe.targets,
        request=request,
        available=1.0,
        choices=choices,
        variations=[variation(label, {**best, **other}, choice) for label, other in other_budgets(request)],
        notes=list(_notes(best)),
        warnings=checked(best).warnings.found,
        changed=differences(spec.config, best),
    )


def first_clip_norm(columns: int) -> float:
    """For a classifier of so many raw columns, or 0 if it reads none.

    A scaled number or a category adds about 1 to an input's squared norm, and so does the bias. A linear model's
    gradient is that input times its error, so this clips an example once the error is over a half.
    """
    return math.sqrt(columns + 1) / 2 if columns else 1.0


def _steps_and_clip(spec: Spec) -> dict[str, float]:
    rounds = max(spec.config.policies.model_release_policy.num_max_training_rounds, 1)
    return {
        _STEPS: max(value_of(spec.config, _STEPS) or 0, math.ceil(ENOUGH_STEPS / rounds)),
        _CLIP: value_of(spec.config, _CLIP) or float(f"{first_clip_norm(len(spec.config.data.columns)):.2g}"),
    }


def _notes(changes: Changes) -> Iterator[str]:
    yield "A larger batch has less noise and takes longer. The plan has the smallest within 5% of the least noise."
    if _RATE in changes:
        yield f"The plan has at least {ENOUGH_STEPS} steps in all, and shorter ones, so that a round goes as far."
    origin = "a first guess" if _CLIP in changes else "the spec's"
    yield f"The clip norm is {origin}. The best one depends on the data: `build_task tune` finds it."
