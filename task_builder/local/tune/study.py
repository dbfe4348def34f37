"""The Optuna study. It holds all that a search has found, so that any process can go on from it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Generator, Iterator

import numpy as np
import optuna
import sqlalchemy
import tenacity
from optuna.trial import TrialState

from task_builder.local.tune.results import Goal, Outcome, Trial
from task_builder.local.tune.site_space import SiteSpace
from task_builder.local.tune.space import CLIENT_RATE, Space, Values
from task_builder.spec.task import Task
from task_builder.support.diagnostics import InputError, printable

_RANDOM_TRIALS = 6  # Before the sampler has enough to model.
_COMPLETE_BEFORE_STOPPING = 3
_SHARE_BEFORE_STOPPING = 0.3  # Of the rounds. A high rate that decays looks bad at first.
_SQLITE_PATIENCE_SECONDS = 60
_NORMS = "update_norms"
_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)

Checks = Generator[tuple[int, dict[str, float]], None, None]


@contextlib.contextmanager
def open_study(url: str | sqlalchemy.URL, name: str, goal: Goal, rounds: int) -> Iterator[optuna.Study]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        storage = _connect(url)
        try:
            yield optuna.create_study(
                storage=storage,
                study_name=name,
                direction="maximize" if goal.is_maximized else "minimize",
                pruner=optuna.pruners.MedianPruner(
                    _COMPLETE_BEFORE_STOPPING, n_warmup_steps=math.ceil(_SHARE_BEFORE_STOPPING * rounds)
                ),
                load_if_exists=True,
            )
        finally:
            storage.remove_session()
            storage.engine.dispose()
    except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError) as failure:
        raise _unusable(failure) from failure
    finally:
        optuna.logging.set_verbosity(verbosity)


# Two processes that start together both try to make the tables.
@tenacity.retry(
    retry=tenacity.retry_if_exception_message(
        match=r"(?s).*(already exists|UNIQUE|[Dd]uplicate|no longer compat)"
    ),
    stop=tenacity.stop_after_attempt(8),
    wait=tenacity.wait_random(0.1, 0.5),
    reraise=True,
)
def _connect(url: str | sqlalchemy.URL) -> optuna.storages.RDBStorage:
    try:
        address = sqlalchemy.make_url(url)
        waiting = {"timeout": _SQLITE_PATIENCE_SECONDS} if address.get_backend_name() == "sqlite" else {}
        return optuna.storages.RDBStorage(
            address.render_as_string(hide_password=False), engine_kwargs={"connect_args": waiting}
        )
    except (ImportError, RuntimeError, ValueError) as failure:
        raise _unusable(failure) from failure


def _unusable(failure: BaseException) -> InputError:
    """The driver's own words, which leave out the URL and so its password."""
    while failure.__cause__:
        failure = failure.__cause__
    reason = printable(str(failure).strip().partition("\n")[0])[:300]
    help = (
        "--storage takes a database's URL, such as sqlite:///study.db or postgresql://user@host/name, whose driver "
        "must be installed. Without it, the study is study.db in the run folder"
    )
    return InputError.of(f"cannot use the study's storage: {reason}", help)


def measured_space(
    study: optuna.Study, task: Task, update_norm: Callable[[Task], float], *, keeps_noise: bool
) -> Space:
    """The study keeps the norms, so that a point means the same to every process."""
    # A study of sites that has norms is from before batches and steps were searched, and goes on as it began.
    if _NORMS not in study.user_attrs:
        if task.unit.within_a_site:
            return SiteSpace(task, keeps_noise=keeps_noise)
        space = Space(task)
        pairs = ((each.get(CLIENT_RATE, 1), update_norm(space.task_with(each))) for each in space.probes)
        study.set_user_attr(
            _NORMS, [(rate, float(f"{norm:.3g}")) for rate, norm in pairs if 0 < norm < math.inf]
        )
    return Space(task, study.user_attrs[_NORMS])


@dataclasses.dataclass(frozen=True)
class Search:
    study: optuna.Study
    space: Space
    goal: Goal
    seed: int

    def finished(self) -> list[Trial]:
        """A trial that was killed stays RUNNING in the storage, and does not count."""
        return [
            Trial(
                number=each.number,
                settings=each.user_attrs["settings"],
                outcome=Outcome(each.user_attrs["outcome"]),
                curves={name: [*map(tuple, curve)] for name, curve in each.user_attrs["curves"].items()},
                is_start=each.user_attrs["is_start"],
            )
            for each in self.study.get_trials(deepcopy=False, states=_FINISHED)
        ]

    def queue_the_start(self, *, even_if_running: bool = False) -> None:
        """Makes the spec's own settings the next trial, unless they have had one."""
        states = [*_FINISHED, TrialState.WAITING, *([] if even_if_running else [TrialState.RUNNING])]
        if not any(each.user_attrs.get("is_start") for each in self.study.get_trials(False, states)):
            self.study.enqueue_trial(self.space.point(self.space.start), {"is_start": True})

    def try_one(self, play: Callable[[int, Values], Checks]) -> int:
        """Returns the trial's number."""
        trial = self.study.ask()
        try:
            # From the trial's number, so that neither a resumed search nor a second process repeats a draw.
            seed = int(np.random.SeedSequence([trial.number, self.seed]).generate_state(1)[0])
            # The "constant liar" would steer clear of a killed trial for ever.
            self.study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS, seed=seed, multivariate=True, constant_liar=False
            )
            point = {
                name: trial.suggest_float(name, *ends, log=True) for name, ends in self.space.ranges.items()
            }
            is_start = trial.user_attrs.get("is_start", False)
            settings = self.space.start if is_start else self.space.settings(point)
            with contextlib.closing(play(trial.number, settings)) as checks:
                outcome, curves = self._follow(trial, checks, may_stop=not is_start)
            facts = {"settings": settings, "outcome": outcome.value, "curves": curves, "is_start": is_start}
            for name, value in facts.items():
                trial.set_user_attr(name, value)
        except BaseException:
            self.study.tell(trial, state=TrialState.FAIL)
            raise
        if outcome is Outcome.COMPLETE:
            self.study.tell(trial, curves[self.goal.metric][-1][1])
        else:
            self.study.tell(trial, state=TrialState.PRUNED)
        return trial.number

    def _follow(
        self, trial: optuna.Trial, checks: Checks, *, may_stop: bool
    ) -> tuple[Outcome, dict[str, list[tuple[int, float]]]]:
        curves: dict[str, list[tuple[int, float]]] = {}
        is_behind = False
        for number, metrics in checks:
            if is_behind:  # Only now is it known that rounds are left to save.
                return Outcome.STOPPED, curves
            if not metrics:
                continue
            if not math.isfinite(metrics[self.goal.metric]):
                return Outcome.DIVERGED, curves
            for name, value in metrics.items():
                if math.isfinite(value):
                    curves.setdefault(name, []).append((number, value))
            trial.report(metrics[self.goal.metric], number)
            is_behind = may_stop and trial.should_prune()
        return Outcome.COMPLETE, curves
