"""The sentences of the privacy statement."""

from collections.abc import Sequence

from task_builder.privacy.conditions import Guarantee
from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.plan import Condition, PrivacyPlan, Sampling
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.spec.task import Task
from task_builder.support.diagnostics import sentence
from task_builder.targets.target import Target, participant

EVALUATION_METRICS = "Evaluation metrics, which are summed over each evaluation round without noise."


def no_guarantee(task: Task) -> str:
    if task.tally:
        return "No privacy guarantee: the statistics get no noise."
    if task.built_training:
        return "No privacy guarantee: updates are averaged without clipping or noise."
    return "No privacy guarantee: this task only evaluates, and its metrics get no noise."


def mechanism(plan: PrivacyPlan) -> str:
    if plan.request.finds_statistics:
        return (
            "Each participant's tally is clipped as one vector, and each sum gets independent Gaussian noise."
        )
    if plan.request.only_evaluates:
        return "Each participant's metrics are clipped as one vector, and each sum gets independent Gaussian noise."
    return plan.mechanism.description


def summary(plan: PrivacyPlan, targets: Sequence[Target], guarantee: Guarantee) -> str:
    request = plan.request
    work = request.work
    rounds = (
        f"1 round of {work} gives" if request.rounds == 1 else f"{request.rounds:,} rounds of {work} give"
    )
    claim = (
        f"{rounds} each {participant(targets)} differential privacy with ε = {at_most(plan.epsilon)} and "
        f"δ = {at_most(request.delta)}, under the listed assumptions"
    )
    if plan.sampling is Sampling.POISSON:
        claim += (
            f", provided that rounds sample at random from {request.population:,}"
            f"{f' in {plan.groups:,} groups' * (plan.groups > 1)} "
            f"(without sampling, ε = {at_most(guarantee.epsilon_without_sampling)})"
        )
    elif any(each.without for each in guarantee.unmet):
        claim += f" and a condition (without it, ε = {at_most(guarantee.epsilon)} and δ = {at_most(guarantee.delta)})"
    if plan.epsilon > request.target_epsilon:
        return f"Over the budget of ε = {exactly(request.target_epsilon)}: {claim}."
    return f"{claim}."


def trust(plan: PrivacyPlan, targets: Sequence[Target]) -> str:
    if plan.request.keyholder_key:
        return (
            "The server's operator and the keyholder must not collude. Devices mask all that they send, so the "
            "operator sees only sums that hold the keyholder's noise. The keyholder sees no update, and what is "
            "released holds the operator's noise too. This task's ε holds against either of them alone, and against "
            "anyone who sees its results. Together they could read each device's update."
        )
    if plan.request.only_evaluates or plan.request.finds_statistics:
        sent, given = ("metrics", "metrics") if plan.request.only_evaluates else ("tally", "statistics")
        text = f"The server is trusted: it sees each participant's {sent} before any noise, and it draws the noise."
        text += "".join(f" {target.trust}" for target in targets if target.trust)
        return f"{text} The guarantee is against anyone who sees the {given} that it gives."
    text = "The server is trusted: its operator sees each update before any noise, and it draws the noise."
    if not all(target.clips_again for target in targets):
        text += " Devices are trusted to clip their own updates."
    text += "".join(
        f" {sentence(t.server)} clips each {t.unit}'s update again." for t in targets if t.clips_again
    )
    text += "".join(f" {target.trust}" for target in targets if target.trust)
    return f"{text} The guarantee is against anyone who sees the models that training produces."


def unit(targets: Sequence[Target]) -> str:
    device = "One device, with all its examples. A person with several devices counts once for each."
    site = (
        "the unit of privacy is a site, with all its records, not a person whose records several sites hold."
    )
    sentences = [f"With {target.title}, {site}" for target in targets if target.unit == "site"]
    return " ".join(sentences if len(sentences) == len(targets) else [device, *sentences])


def _samplers(targets: Sequence[Target]) -> list[Target]:
    return [target for target in targets if Condition.SAMPLING in target.enforces]


def adjacency(plan: PrivacyPlan, targets: Sequence[Target]) -> str:
    if plan.sampling is Sampling.POISSON:
        text = f"Add or remove: the population with one {participant(targets)}, against the same without it."
        for each in _samplers(targets):
            text += (
                f" With {each.title}, which {each.unit}s are connected and answer is not hidden; "
                "only whose updates were used."
            )
            if each.unit == "device":
                text += " A device that is drawn knows it, and so does anyone who can watch its traffic."
        return (
            f"{text} The figures without sampling are for zero-out: its contributions are replaced by zeros, "
            "and whether it took part is not hidden."
        )
    return (
        f"Zero-out: the task with one {participant(targets)}, against the same task with all that it "
        "contributes replaced by zeros. Whether it took part is not hidden."
    )


def accountant(plan: PrivacyPlan) -> str:
    if plan.request.only_evaluates:
        return "All of a participant's evaluations as one Gaussian mechanism, converted exactly to (ε, δ)."
    return _training_accountant(plan) + (
        " The noised metrics are counted with the updates." if plan.metrics else ""
    )


def _training_accountant(plan: PrivacyPlan) -> str:
    if plan.sampling is Sampling.POISSON:
        return (
            "An upper bound from the privacy loss distribution of a Poisson-sampled Gaussian, composed over "
            f"{'the rounds of one group' if plan.groups > 1 else 'the rounds'}. "
            "Where a closed-form bound is lower, as with very little noise, that one is used."
        )
    sensitivity = "the sensitivity of the worst participation pattern"
    if why := plan.strategy.why_only_a_bound(plan.request.rounds, plan.gap, plan.participations):
        sensitivity = f"an upper bound on the sensitivity, {why}"
    return f"All rounds as one Gaussian mechanism, converted exactly to (ε, δ), with {sensitivity}."


def noise(plan: PrivacyPlan, targets: Sequence[Target], figures: PrivacyReport.Noise) -> str:
    total = at_most(figures.largest_prefix_sum_stddev)
    if plan.mechanism.correlated:
        text = (
            f"Each round mixes draws of standard deviation {figures.mean_update_stddev:.4g}, so that its "
            "noise partly cancels that of earlier rounds. A coordinate of the mean update gets "
            f"{figures.first_round_stddev:.4g} in the first round and up to "
            f"{at_most(figures.largest_round_stddev)} later, and the running total of the updates holds "
            f"up to {total}."
        )
    else:
        text = (
            f"Each coordinate of each round's mean update gets independent noise of standard deviation "
            f"{figures.mean_update_stddev:.4g}, which adds up to {total} by the last round."
        )
    if plan.request.keyholder_key:
        text += " These figures are of the operator's and the keyholder's noise together: √2 times what ε counts on."
    if plan.mechanism.adaptive:
        text += " These figures are for the initial clip norm, and scale with the clip norm as it adapts."
    if plan.samples_as_stated and _samplers(targets):
        text += " The sum is always divided by the report goal." + "".join(
            f" {sentence(each.server)} uses however many {each.unit}s it draws, {plan.request.max_aggregation_size:,} "
            "on average from the whole population and with no cap; the noise stays the same."
            for each in _samplers(targets)
        )
    elif figures.over_selection_scale > 1:
        text += (
            " The sum is always divided by the report goal, so over-selection can scale the mean update by "
            f"up to {at_most(figures.over_selection_scale)}; the noise stays the same."
        )
    return text
