"""A site that runs the compiled client graph on a data file."""

import functools
import hashlib
import pathlib
from collections.abc import Callable

import numpy as np
from nvflare.apis.dxo import MetaKey
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType

from ....runtime.data import DataSettings, read_examples
from ....runtime.data_settings import locate
from ....runtime.round import graphs
from ....runtime.round.graphs import EVALUATION, TRAINING
from ....runtime.round.runner import MISFITS, Runner
from ....runtime.server.errors import JobError
from ....runtime.server.replies import Arrays, trainable
from ....runtime.server.rules import Rules
from ....runtime.site.ledger import SiteLedger
from . import messages, settings


class CompiledSite:
    def __init__(
        self,
        site: str,
        assets: pathlib.Path,
        rules: Rules,
        ledger: SiteLedger | None,
        warn: Callable[[str], None],
        encoding: str | None,
    ) -> None:
        """A task that protects each record or person has a ledger. What `warn` is told may quote the data."""
        self._assets, self._rules, self._ledger, self._warn = assets, rules, ledger, warn
        self._site, self._encoding = site, encoding
        self._runners = {phase: Runner(graphs.load_round(assets / phase)) for phase in rules.phases}
        self._examples: dict[pathlib.Path, list[bytes]] = {}

    def check(self, phase: str, data: pathlib.Path | None) -> None:
        """Fails for a wrong setting. With whole sites as the unit, what a file holds must not decide that."""
        if not (data and locate(data)[0].exists()):
            found = f"there is nothing at {data}" if data else "this site has nothing to train on"
            raise JobError(
                f"{found}; set {settings.SITE_DATA} to its data file, "
                f"or {settings.SITE_SCRIPT} to its own training script"
            )
        if self._ledger and self._rules.records:
            self._rules.records.require_listed(self._site)
            self._ledger.require_room(self._rules.records)
            self._read(phase, data)

    def train(self, task: FLModel, data: pathlib.Path | None) -> FLModel:
        return self._result(TRAINING, task, *self._run(TRAINING, task, data))

    def evaluate(self, task: FLModel, data: pathlib.Path | None) -> FLModel:
        return self._result(EVALUATION, task, *self._run(EVALUATION, task, data))

    def zeros(self, phase: str, task: FLModel) -> FLModel:
        return self._result(phase, task, self._runners[phase].add_up([]), 0)

    def _result(self, phase: str, task: FLModel, uploads: Arrays, examples: int) -> FLModel:
        if phase == EVALUATION:
            return FLModel(metrics={}, meta={messages.UPLOADS: uploads})
        # The graph's update is old minus new, or a gradient, and NVFlare's difference is new minus old.
        ports = graphs.with_role(self._runners[TRAINING].round.client.outputs, graphs.Role.UPDATE)
        flat = -np.concatenate([uploads.pop(port.name) for port in ports])
        weights = trainable(task.params)
        parts = np.split(flat, np.cumsum([weight.size for weight in weights.values()])[:-1])
        difference = {n: p.reshape(w.shape) for (n, w), p in zip(weights.items(), parts, strict=True)}
        meta: dict[str, object] = {messages.UPLOADS: uploads}
        if not self._rules.trains_without_metrics:
            meta[MetaKey.NUM_STEPS_CURRENT_ROUND] = self._steps(examples)
        return FLModel(ParamsType.DIFF, difference, meta=meta)

    def _read(self, phase: str, data: pathlib.Path) -> list[bytes]:
        if data not in self._examples:
            examples = read_examples(
                data,
                self._runners[phase].round.schema,
                settings=DataSettings.load(self._assets),
                encoding=self._encoding,
                warn=self._warn,
                at_site=True,
            )
            if len(examples) < (least := self._rules.min_example_count):
                raise JobError(f"it has fewer than min_example_count ({least}) examples")
            self._examples[data] = examples
        return self._examples[data]

    def _run(self, phase: str, task: FLModel, data: pathlib.Path | None) -> tuple[Arrays, int]:
        if data is None or phase not in self._runners:
            raise JobError(f"this site has no data for {phase}, or the task has no {phase}")
        runner, examples = self._runners[phase], self._read(phase, data)
        prefix = graphs.WEIGHTS.replace(graphs.STATE, graphs.BROADCAST)
        broadcast = {prefix + name: value for name, value in task.params.items()} | task.meta[messages.EXTRAS]
        if not (records := self._rules.records):
            try:
                return self._compute(runner, broadcast, examples), len(examples)
            except MISFITS:  # This graph takes all the examples at once, so it cannot pass over one.
                fitting = self._fitting(runner, broadcast, examples)
                uploads = self._compute(runner, broadcast, fitting)
                self._examples[data] = fitting
                return uploads, len(fitting)
        assert self._ledger is not None
        records.require_listed(self._site)
        request = self._request(phase, task.current_round, broadcast)
        uploads = self._ledger.answer(
            self._rules.name, records, phase, request, lambda: self._compute(runner, broadcast, examples)
        )
        return uploads, len(examples)

    def _fitting(self, runner: Runner, broadcast: Arrays, examples: list[bytes]) -> list[bytes]:
        """Tries one batch at a time, since the graph may stop after so many."""
        misfits: list[Exception] = []

        def kept(some: list[bytes]) -> list[bytes]:
            try:
                runner.client(broadcast, some)
            except MISFITS as failure:
                if len(some) > 1:
                    return kept(some[: len(some) // 2]) + kept(some[len(some) // 2 :])
                misfits.append(failure.with_traceback(None))
                return []
            return some

        size = self._rules.batch_size
        fitting = [each for i in range(0, len(examples), size) for each in kept(examples[i : i + size])]
        if misfits:
            self._warn(
                f"the model cannot take {len(misfits):,} of {len(examples):,} rows, which count as nothing: "
                f"{misfits[0]}"
            )
        return fitting

    @functools.cached_property
    def _graph_hashes(self) -> dict[str, str]:
        """A rebuild with other metrics is the same task with other uploads.

        The folder's files would not do: NVFlare adds signatures, which differ in each submission.
        """
        data = DataSettings.load(self._assets)
        return {
            phase: hashlib.sha256(repr((runner.round, data)).encode()).hexdigest()
            for phase, runner in self._runners.items()
        }

    def _request(self, phase: str, index: int | None, broadcast: Arrays) -> str:
        arrays = {name: np.asarray(broadcast[name]) for name in sorted(broadcast)}
        layout = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
        digest = hashlib.sha256(repr((self._site, index, self._graph_hashes[phase], layout)).encode())
        for array in arrays.values():
            digest.update(array.tobytes())
        return digest.hexdigest()

    def _compute(self, runner: Runner, broadcast: Arrays, examples: list[bytes]) -> Arrays:
        misfits: list[Exception] = []
        uploads = runner.client(broadcast, examples, on_misfit=misfits.append, site=self._site)
        if misfits:
            self._warn(
                f"{len(misfits)} times, the model could not take a record, which counted as zero: {misfits[0]}"
            )
        return {name: np.asarray(value) for name, value in uploads.items()}

    def _steps(self, examples: int) -> int:
        rules = self._rules
        batches = -(-examples // rules.batch_size) * (rules.training.epochs if rules.training else 1)
        return min(batches, rules.max_batches or batches)
