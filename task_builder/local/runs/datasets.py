"""Opens a run's training and evaluation data."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle, read_config
from task_builder.local.runs.data_summary import sampled_examples, summary
from task_builder.local.runs.holding_out import people_in
from task_builder.local.runs.input_scale import reads_unscaled, scale_warnings
from task_builder.local.runs.options import SimulationOptions
from task_builder.local.runs.run_folder import Listener
from task_builder.models.saving import INFERENCE_FILE, read_graph
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.runtime.data import Clients, DataError, Split, open_clients
from task_builder.runtime.data.clients import Findings
from task_builder.runtime.data.columns import why_sites_refuse
from task_builder.runtime.data.errors import listed, quoted
from task_builder.runtime.data_settings import folded
from task_builder.runtime.schema import ExampleSchema, Feature
from task_builder.spec.resolve.data import data_settings
from task_builder.spec.resolve.records import site_name
from task_builder.support.diagnostics import Diagnostic, printable, warning
from task_builder.support.user_files import PathLike

_POOLED_SHARE = 256  # The most pooled held-out examples that are evaluated as one client.
_SCALE_SAMPLE = 500  # Examples.


@dataclasses.dataclass(frozen=True)
class Datasets:
    training: Clients
    evaluation: Clients  # The training clients, unless there is held-out data.
    pooled: bool = False  # The held-out data names no clients, so each evaluation reads all of it.
    summary: tuple[str, ...] = ()  # This and the warnings quote the data, so they go in no file.
    is_split: bool = False  # The held-out data is a part of each training client's.

    @property
    def held_out(self) -> bool:
        return self.evaluation is not self.training

    @property
    def identity(self) -> dict[str, str | None]:
        """Their part of a run's."""
        held_out = self.evaluation.fingerprint if self.held_out else None
        return {"--data": self.training.fingerprint, "--eval_data": held_out}

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        found = (
            text for each in (self.training, self.evaluation) for text in each.findings.warnings.values()
        )
        return tuple(warning(printable(text)) for text in dict.fromkeys(found))

    def tell(self, listener: Listener) -> None:
        for line in self.summary:
            listener.notify(line)
        for caution in self.warnings:
            listener.warn(caution)


@contextlib.contextmanager
def open_datasets(
    data: PathLike,
    schema: ExampleSchema,
    config: TaskConfig,
    options: SimulationOptions,
    shares: int | None = None,
    *,
    for_sites: bool = False,
) -> Iterator[Datasets]:
    """Held-out data that names no clients is dealt into `shares` parts, or else into parts of a handy size.

    With `for_sites`, a warning says so if a site would refuse a table with the data's columns.
    """
    settings = data_settings(config)
    open_data = functools.partial(
        open_clients,
        schema=schema,
        client_column=options.client_column,
        settings=settings,
        encoding=options.encoding,
    )
    # A resumed run needs the same clients, so a run without a seed deals them as seed 0 does.
    split = Split(options.split, options.label_skew, options.seed or 0) if options.split else None
    with contextlib.closing(open_data(data, split=split)) as training:
        _require_listed(training, config)
        lines = tuple(summary("Data", training, schema, settings, pooled=False))
        if for_sites and training.findings.by_position:
            training.findings.warn("sites", f"{data}: {why_sites_refuse(training.findings.inputs)}")
        if options.eval_data is None:
            yield Datasets(training, training, summary=lines)
            return
        held_out, pooled = _open_held_out(options.eval_data, open_data, config, shares)
        if _is_reordered(training.findings, held_out.findings):
            held_out.close()
            named = dataclasses.replace(settings, input_columns=tuple(training.findings.inputs))
            by_name = functools.partial(open_data, settings=named)
            held_out, pooled = _open_held_out(options.eval_data, by_name, config, shares)
        with contextlib.closing(held_out):
            if schema.person:
                _refuse_shared_people(training, held_out, schema.person, by_site=not (pooled or split))
            lines += tuple(summary("Held-out data", held_out, schema, settings, pooled=pooled))
            yield Datasets(training, held_out, pooled, lines)


def _require_listed(clients: Clients, config: TaskConfig) -> None:
    """A task that lists its sites has no others."""
    sites, names = (
        [site.name for site in config.differential_privacy.sites],
        list(map(site_name, clients.ids)),
    )
    for client, name in zip(clients.ids, names, strict=True) if sites else ():
        if name not in sites or names.count(name) > 1:
            found = "is none" if name not in sites else "and another client are the same one"
            raise DataError(
                f"the client {quoted(client)} {found} of the task's sites, {listed(sites)}; name each client "
                "after its site, in the client column or as a file in a folder, and leave out --split"
            )


def _refuse_shared_people(training: Clients, held_out: Clients, person: Feature, *, by_site: bool) -> None:
    """Two sites may give two people one id, so without sites on both sides it is only a warning."""
    trained, judged = people_in(training, person), people_in(held_out, person)
    way_out = (
        "the model would be judged on people that it was trained on, so keep each person's rows on one side"
    )
    if not by_site:
        if shared := set().union(*trained.values()) & set().union(*judged.values()):
            found = f"{len(shared):,} ids in --eval_data are in --data too"
            held_out.findings.warn("people", f"{found}; if they are the same people, {way_out}")
        return
    for site, people in judged.items():
        if shared := people & trained.get(site, set()):
            raise DataError(
                f"{len(shared):,} people of {quoted(site)} are in both --data and --eval_data; {way_out}"
            )


def doubt_scale(clients: Clients, schema: ExampleSchema, bundle: Bundle) -> None:
    """Adds to the clients' warnings."""
    if read_config(bundle).data.columns:
        return
    unscaled = reads_unscaled(read_graph(bundle.path / layout.MODEL / INFERENCE_FILE), len(schema.inputs))
    examples = [each for some in sampled_examples(clients, _SCALE_SAMPLE).values() for each in some]
    examples = examples[:: 1 + len(examples) // _SCALE_SAMPLE] if any(unscaled) else []
    for text in scale_warnings(examples, schema, unscaled, clients.findings.inputs):
        clients.findings.warn(text, text)


def _is_reordered(training: Findings, held_out: Findings) -> bool:
    """Whether held-out inputs that were taken from left to right are the training data's, in another order."""
    first, second = ([folded(name) for name in each.inputs] for each in (training, held_out))
    return held_out.by_position and first != second and sorted(first) == sorted(second)


def _open_held_out(
    path: PathLike, open_data: Callable[..., Clients], config: TaskConfig, shares: int | None
) -> tuple[Clients, bool]:
    try:
        return open_data(path), False
    except DataError:  # Any fault but a lack of clients is met again below.
        if os.path.isdir(path):
            raise
    with contextlib.closing(open_data(path, split=Split(1))) as whole:
        examples = whole.count(0)
    policy, share = config.policies.dataset_policy, _POOLED_SHARE
    if policy.max_training_batches_per_client > 0:  # A larger client would have examples left unread.
        share = min(share, policy.max_training_batches_per_client * policy.batch_size)
    return open_data(path, split=Split(min(shares, examples) if shares else -(-examples // share))), True
