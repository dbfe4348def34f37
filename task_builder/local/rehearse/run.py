"""A rehearsal: it opens the data, runs the job and keeps the folder."""

import contextlib
import dataclasses
import functools
import math
import pathlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping

from task_builder.bundle.contents import read_round
from task_builder.bundle.reading import Bundle
from task_builder.local.rehearse import simulated_clients
from task_builder.local.rehearse.app import AppHost
from task_builder.local.rehearse.cluster import COMPLETED, SERVER, Cluster, has_ended, local_cluster
from task_builder.local.rehearse.edge import LEAVES, POLLS_A_SECOND, as_devices
from task_builder.local.rehearse.keyholder import Staged, with_keyholder
from task_builder.local.rehearse.participants import Participants, Progress
from task_builder.local.rehearse.server_folder import (
    ServerFolder,
    evaluated_rounds,
    have_reached,
    write_results,
)
from task_builder.local.rehearse.simulated_clients import as_sites
from task_builder.local.runs import caveats, run_folder
from task_builder.local.runs.caveats import write_page
from task_builder.local.runs.datasets import Datasets, doubt_scale, open_datasets
from task_builder.local.runs.options import EDGE, RehearsalOptions
from task_builder.local.runs.run_folder import Simulation
from task_builder.local.runs.scenario import Scenario
from task_builder.local.runs.statistics import with_statistics
from task_builder.local.runs.stored_run import recorded
from task_builder.local.simulate.cohorts import require_examples
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.report.statement.restating import current_report
from task_builder.runtime.data import DataError
from task_builder.runtime.data.columns import why_sites_refuse
from task_builder.runtime.files import scratch, write_private
from task_builder.runtime.round.graphs import EVALUATION, TRAINING
from task_builder.runtime.schema import ExampleSchema
from task_builder.runtime.server.rules import Rules
from task_builder.spec.resolve.data import data_settings
from task_builder.support.diagnostics import Diagnostic, InputError, TaskBuilderError, printable
from task_builder.support.user_files import PathLike, user_path
from task_builder.targets.nvflare.job import settings
from task_builder.targets.nvflare.job.executor import PRIVATE_LOG

_SERVER, _KEYHOLDER, _LOGS = "server", "keyholder", "logs"

# Gives the participants, with their files in a temporary folder.
_Setup = Callable[[pathlib.Path, AppHost | None, Staged], contextlib.AbstractContextManager[Participants]]
_POLL_SECONDS = 0.5
_STALL_MINUTES = 15  # An edge server would wait for ever for a round's last device.


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    bundle: Bundle
    config: TaskConfig
    target: str
    rules: Rules
    options: RehearsalOptions
    scenario: Scenario
    listener: run_folder.Listener

    @functools.cached_property
    def _schema(self) -> ExampleSchema:
        return read_round(self.bundle, TRAINING if self.rules.training else EVALUATION).schema

    @property
    def _rounds(self) -> int:
        """A job that only evaluates does so once."""
        return self.scenario.rounds if self.rules.training else 1

    def play(self, data: PathLike, identity: run_folder.Identity) -> Simulation:
        # So many devices that each evaluation reads all of the held-out examples.
        shares = self.rules.evaluation.report_goal if self.rules.evaluation else None
        try:
            with open_datasets(
                data, self._schema, self.config, self.options.for_simulation(), shares
            ) as datasets:
                doubt_scale(datasets.training, self._schema, self.bundle)
                datasets.tell(self.listener)
                problems: list[Diagnostic] = []  # They may quote the data, so they go in no file.
                enter = self._participants(datasets, problems)
                identity = {**identity, **datasets.identity}
                folder = run_folder.folder_for(self.bundle, identity, self.options.for_simulation().run_dir)
                # A run that an earlier release began may go on: its job takes columns by position.
                if self.target != EDGE and not (folder / run_folder.DESCRIPTION).exists():
                    _require_named_inputs(datasets)
                with run_folder.claimed(folder, identity):
                    run = self._play_in(folder, datasets, enter, identity)
                return dataclasses.replace(run, warnings=(*datasets.warnings, *problems, *run.warnings))
        except DataError as failure:
            raise InputError.of(str(failure)) from failure

    def _participants(self, datasets: Datasets, problems: list[Diagnostic]) -> _Setup:
        """Refuses data that cannot fill the rounds. `problems` gets those that devices meet."""
        rules, browsers = self.rules, self.options.browsers
        if rules.training:
            require_examples(
                datasets.training.count, len(datasets.training.ids), simulated_clients.least_examples(rules)
            )
        if self.target != EDGE:
            sites = simulated_clients.sites_for(datasets, rules, self._schema.person)
            simulated_clients.require_enough(
                rules, self._rounds, [site.phases for site in sites], as_devices=False
            )
            return lambda folder, *_: contextlib.nullcontext(as_sites(sites, rules, folder))
        devices = simulated_clients.devices_for(datasets, rules)
        simulated_clients.require_enough(
            rules, self._rounds, [device.phases for device in devices], as_devices=True
        )
        if browsers > len(devices):
            message = f"--browsers is {browsers:,}, and the data makes only {len(devices):,} devices"
            raise InputError.of(message, "each tab plays one of them, so ask for fewer")

        def warn(problem: Diagnostic) -> None:
            problems.append(problem)
            self.listener.warn(problem)

        return lambda folder, app, staged: as_devices(
            devices,
            browsers,
            rules,
            self._schema,
            data_settings(self.config),
            folder,
            self.listener.notify,
            warn,
            app,
            staged.keyholder_keys,
        )

    def _play_in(
        self, folder: pathlib.Path, datasets: Datasets, enter: _Setup, identity: run_folder.Identity
    ) -> Simulation:
        notes = tuple(self._caveats(datasets))
        ledger = ServerFolder(folder.absolute() / _SERVER, self.rules)
        record = recorded(current_report(self.bundle), self.config, self._settings(datasets))
        with run_folder.writing(folder):
            description = run_folder.describe(identity, seeded=False, caveats=notes, **record)
            write_private(folder / run_folder.DESCRIPTION, description)
        for caveat in notes:
            self.listener.notify(caveat)
        done = ledger.rounds_done()
        if done >= self._rounds and not ledger.owes_evaluation(self._rounds):
            reached = f"run in {folder} has already reached round {done:,}"
            if self.options.app:
                raise InputError.of(f"the {reached}, so the app has none to join", "leave out --run_dir")
            self.listener.notify(f"The {reached}.")
            return self._write_folder(folder, ledger, datasets, notes)
        if done:
            self.listener.notify(f"Resuming the run in {folder} after round {done:,}.")
        with (
            with_keyholder(self.bundle.path / self.target, folder.absolute() / _KEYHOLDER) as staged,
            self._hosting(ledger, staged) as app,
        ):
            try:
                self._run_job(enter, app, staged, ledger, folder / _LOGS)
            except BaseException:  # An interruption or a failure loses no finished round.
                if ledger.rounds_done():
                    self._write_folder(folder, ledger, datasets, notes)
                raise
            run = self._write_folder(folder, ledger, datasets, notes)
            if app:
                app.stay()
        return run

    def _hosting(
        self, ledger: ServerFolder, staged: Staged
    ) -> contextlib.AbstractContextManager[AppHost | None]:
        if not self.options.app:
            return contextlib.nullcontext()
        privacy = current_report(self.bundle).privacy
        is_stated = privacy.HasField("epsilon") and math.isfinite(privacy.epsilon)
        facts = {
            "rounds": self._rounds,
            "epsilon": privacy.epsilon if is_stated else None,
            "delta": privacy.delta if is_stated else None,
            **({"keyholderKeys": staged.keyholder_keys} if staged.keyholder_keys else {}),
        }
        files = user_path(self.options.app)
        host = AppHost(files, self.rules.name, facts, ledger.rounds_done, self.listener.notify)
        return host.serving(LEAVES, POLLS_A_SECOND)

    def _run_job(
        self, enter: _Setup, app: AppHost | None, staged: Staged, ledger: ServerFolder, logs: pathlib.Path
    ) -> None:
        with (
            scratch(pathlib.Path(tempfile.gettempdir()), "task_builder-rehearsal-") as temporary,
            enter(temporary, app, staged) as participants,
        ):
            self.listener.notify(
                f"Starting NVFlare, with {', '.join(participants.clients)}. Its logs are in {logs}"
            )
            server = {**participants.server, **staged.root, settings.SERVER_DIR: str(ledger.server_dir)}
            with local_cluster(temporary / "nvflare", server, participants.clients, logs) as cluster:
                participants.wait_until_present()
                self.listener.notify(f"Submitting the {self.target} job.")
                job = Job(cluster, cluster.submit(staged.job), ledger, participants)
                job.follow(self._rounds, self.listener.on_round)

    def _caveats(self, datasets: Datasets) -> Iterator[str]:
        if not self.rules.training:
            yield caveats.TRAINS_NOTHING
            return
        yield caveats.NO_CLAIM
        yield from caveats.small_clients(datasets, self.rules.min_example_count)
        if evaluated_rounds(self.rules, self._rounds) and not datasets.held_out:
            yield caveats.FLATTERED

    def _write_folder(
        self, folder: pathlib.Path, ledger: ServerFolder, datasets: Datasets, notes: tuple[str, ...]
    ) -> Simulation:
        with run_folder.writing(folder):
            run = write_results(folder, ledger, min(ledger.rounds_done(), self._rounds), self.bundle)
        run = dataclasses.replace(run, caveats=notes)
        write_page(self.bundle, self.config, run, self._settings(datasets), kind="rehearsal")
        return with_statistics(self.bundle, run)

    def _settings(self, datasets: Datasets) -> dict[str, str]:
        facts = {
            "Job": f"{self.target}, on NVFlare on one machine",
            "Clients": f"{len(datasets.training.ids):,}",
        }
        if self.options.browsers:
            facts["Browser tabs"] = f"{self.options.browsers:,}"
        if self.rules.evaluation:
            facts["Evaluation"] = "on held-out data" if datasets.held_out else "on the same clients"
        return facts


def _require_named_inputs(datasets: Datasets) -> None:
    """A rehearsal's sites get examples and not tables, so they would not refuse what a real site does."""
    for findings in (datasets.training.findings, datasets.evaluation.findings):
        if findings.by_position:
            raise DataError(why_sites_refuse(findings.inputs))


@dataclasses.dataclass(frozen=True)
class Job:
    cluster: Cluster
    id: str
    ledger: ServerFolder
    participants: Participants

    def follow(self, rounds: int, on_round: Callable[[int, int, Mapping[str, float]], None]) -> None:
        """Returns when the job has completed or, if it has more than `rounds` rounds, once those are over."""
        rules = self.ledger.rules
        stops_early = rules.training is not None and rounds < rules.training.rounds
        told, last_news = len(self.ledger.records()), time.monotonic()
        progress = Progress(self.ledger.rounds_done(), rounds, {})
        while True:
            self.cluster.check_running()
            status = self.cluster.status(self.id)  # Before the records, so that none is missed at the end.
            records = self.ledger.records()
            for record in records[told:]:
                if record.round <= rounds:
                    progress = Progress(record.round, rounds, {**progress.metrics, **record.metrics})
                    on_round(record.round, rounds, record.metrics)
                told, last_news = told + 1, time.monotonic()
            self.participants.attend(progress)
            is_far_enough = stops_early and have_reached(records, rules, rounds)
            if status == COMPLETED or (is_far_enough and self.participants.have_model(rounds)):
                return
            if has_ended(status):
                reason = self.cluster.failure(self.id)
                raise self._failure(f"the job ended as {status}{f': {printable(reason)}' if reason else ''}")
            if time.monotonic() > last_news + 60 * _STALL_MINUTES:
                raise self._failure(f"the job is {status}, but finished no round in {_STALL_MINUTES} minutes")
            time.sleep(_POLL_SECONDS)

    def _failure(self, message: str) -> TaskBuilderError:
        """A site's own errors are in a folder that is about to go."""
        logs = [self.cluster.log(SERVER)]
        for name, environment in self.participants.clients.items():
            folder = self.cluster.workspace(name)
            if self.ledger.rules.records:
                folder = pathlib.Path(settings.filled(environment[settings.SITE_DIR], {"site": name}))
            if (errors := folder / PRIVATE_LOG).exists():
                logs.append(self.cluster.log(name).with_suffix(".errors.txt"))
                shutil.copy(errors, logs[-1])
        help = f"see {' and '.join(map(str, logs[:2]))}. The same command goes on after the last round that was done"
        return TaskBuilderError.of(message, help)
