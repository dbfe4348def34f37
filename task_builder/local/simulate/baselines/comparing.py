"""Trains the baselines of a run, and judges them and the run's model on the same held-out people."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import scipy.special

from task_builder.bundle.reading import Bundle
from task_builder.local.runs.datasets import Datasets
from task_builder.local.runs.recalibration import Recalibration
from task_builder.local.simulate.baselines.fitting import Fit, Fitter
from task_builder.local.simulate.baselines.judging import Outcomes, judge
from task_builder.local.simulate.baselines.lbfgs import MOST_STEPS
from task_builder.local.simulate.baselines.plain_model import PlainModel, Rows, features_of, flat
from task_builder.local.simulate.player import misfit
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.report.sections import baselines as names
from task_builder.report.sections.baselines import Baselines
from task_builder.runtime.data import Clients
from task_builder.runtime.data.records import values_of
from task_builder.runtime.round import graphs
from task_builder.runtime.round.runner import MISFITS, Values
from task_builder.runtime.schema import ExampleSchema
from task_builder.support.diagnostics import InputError


class Comparison:
    """It is made before the first round, so that what it refuses costs no time."""

    def __init__(self, bundle: Bundle, config: TaskConfig, round_: graphs.Round, datasets: Datasets) -> None:
        self._round, self._sites, self._is_split = round_, list(datasets.training.ids), datasets.is_split
        self._training, self._trained_at = _rows(datasets.training, round_.schema, "to train on")
        self._held_out, held_by = _rows(datasets.evaluation, round_.schema, "to hold out")
        self._by_site = not datasets.pooled and set(datasets.evaluation.ids) <= set(self._sites)
        self._held_at = np.array(datasets.evaluation.ids, object)[held_by]
        try:
            self._model = PlainModel(bundle, config, round_.schema, self._training)
            for rows in (self._training, self._held_out):
                self._model.outcomes(self._model.start, rows)
        except MISFITS as failure:
            raise misfit("the model cannot take some of the rows", failure) from failure
        self._metric = {0: names.LOSS, 2: names.AUC}.get(self._model.heads[0].classes, names.ACCURACY)

    def of(self, private: Values, noiseless: Values | None, rounds: int) -> Baselines:
        """Takes the server's states after so many rounds."""
        model, ports = self._model, graphs.with_role(self._round.state, graphs.Role.WEIGHTS)
        in_order = [f"{graphs.WEIGHTS}trainable/{index}" for index in range(len(ports))]
        states = {names.PRIVATE: private, names.NO_NOISE: noiseless}
        shared = {name: Fit(flat([each[n] for n in in_order])) for name, each in states.items() if each}
        shared[names.POOLED] = Fitter.afresh(model).fit(self._training)
        groups, at_sites, fits = [], [], list(shared.values())
        for index, site in enumerate(self._sites) if self._by_site else ():
            own, held_out = (
                self._training.where(self._trained_at == index),
                self._held_out.where(self._held_at == site),
            )
            if not len(held_out):
                groups.append(names.Group(site, 0, None, None, {}))
                continue
            at_home = {
                names.ALONE: Fitter.afresh(model).fit(own),
                names.LAST_LAYER: Fitter.of_last_layer(model, shared[names.PRIVATE].weights).fit(own),
            }
            found = self._outcomes(shared | at_home, held_out)
            shift = self._shift(shared[names.PRIVATE], own)
            if shift is not None:
                found[names.SHIFTED] = {
                    **found[names.PRIVATE],
                    "logit": found[names.PRIVATE]["logit"] + shift,
                }
            groups.append(dataclasses.replace(judge(site, self._metric, found), shift=shift))
            at_sites.append(found)
            fits += at_home.values()
        everyone = _joined(at_sites) if at_sites else self._outcomes(shared, self._held_out)
        return Baselines(
            rounds=rounds,
            metric=self._metric,
            unit="people" if self._round.schema.person else "records",
            overall=judge(None, self._metric, everyone),
            sites=tuple(groups),
            notes=tuple(self._notes(fits)),
        )

    def _outcomes(self, fits: Mapping[str, Fit], rows: Rows) -> dict[str, Outcomes]:
        return {name: self._model.outcomes(fit.weights, rows) for name, fit in fits.items()}

    def _shift(self, private: Fit, own: Rows) -> float | None:
        if self._metric != names.AUC:
            return None
        found = self._model.outcomes(private.weights, own) if len(own) else {}
        if not (len(logits := found.get("logit", ())) and np.isfinite(logits).all()):
            return 0.0
        risks = scipy.special.expit(found["logit"].astype(float))
        return Recalibration.fit(risks, found["label"], found["weight"]).shift

    def _notes(self, fits: list[Fit]) -> Iterator[str]:
        if self._is_split and self._round.steps:
            yield (
                "The private run trains on the same rows as the baselines, but with the noise and the divisor of the "
                "sites' stated sizes. That leans against joining."
            )
        if not self._by_site:
            yield (
                "No site is judged or trained alone, since --eval_data does not give each row's site by the names "
                "in --data."
            )
        if not self._round.schema.person:
            yield (
                "The task names no person, so each record counts as one. If a person has several, they may be on "
                "both sides of the split, and the intervals are too narrow."
            )
        if unfinished := sum(not fit.converged for fit in fits):
            yield (
                f"{unfinished:,} of the fits without privacy had not converged within {MOST_STEPS:,} steps, so "
                "those baselines may be too weak. Inputs of unlike scales are one cause."
            )
        for loss in dict.fromkeys(self._model.unknown_losses):
            yield f"The bundle does not name the model's loss, so the fits without privacy use {loss}."
        if len(self._model.heads) > 1:
            yield f"The figures are for the output {self._round.schema.labels[0].name!r}."


def _rows(clients: Clients, schema: ExampleSchema, purpose: str) -> tuple[Rows, np.ndarray]:
    """And each row's client. As in the private run, a row with no person is not used."""
    by_client = [clients.examples(index) for index in range(len(clients.ids))]
    examples = [each for some in by_client for each in some]
    places = np.repeat(np.arange(len(by_client)), [len(some) for some in by_client])
    owners, used = np.arange(len(examples)), np.ones(len(examples), bool)
    if schema.person:
        people = values_of(examples, schema.person).ravel()
        owners, used = np.unique(people, return_inverse=True)[1], people != b""
    if not used.any():
        raise InputError.of(f"--baselines finds no rows {purpose}", "give more data")
    return Rows(features_of(examples, schema), owners).where(used), places[used]


def _joined(sites: list[dict[str, Outcomes]]) -> dict[str, Outcomes]:
    return {
        model: {name: np.concatenate([site[model][name] for site in sites]) for name in found}
        for model, found in sites[0].items()
    }
