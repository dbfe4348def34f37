"""`keyholder`: the second party to secure aggregation."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping

from task_builder.keyholder import ledger, server
from task_builder.runtime.device.terms import TaskTerms
from task_builder.support.diagnostics import InputError, printable
from task_builder.support.user_files import PathLike, check_outside_bundles, user_path

DEFAULT_PORT = 8350
_IN_A_BUNDLE = f"edge/{ledger.TERMS_IN_A_JOB}"
_LARGEST_TERMS = 1 << 22


@dataclasses.dataclass(frozen=True)
class KeyholderTask:
    digest: str  # Of its terms.
    population_name: str
    epsilon: float  # As the keyholder works it out.
    delta: float
    is_approved: bool
    rounds_answered: Mapping[str, int]  # By phase.


@dataclasses.dataclass(frozen=True)
class KeyholderReport:
    tasks: tuple[KeyholderTask, ...]
    spent: float  # By these and all approved tasks, each in full.
    total_epsilon: float
    delta: float
    summary: str


class Keyholder:
    """Each method has the meaning of `build_task keyholder`'s action of the same name, and raises InputError."""

    def __init__(self, folder: PathLike) -> None:
        self._ledger = ledger.Keyholder(user_path(folder))
        self.public_keys = self._ledger.folder / ledger.PUBLIC

    @classmethod
    def init(cls, folder: PathLike, *, total_epsilon: float = 10.0, delta: float = 1e-6) -> "Keyholder":
        check_outside_bundles(user_path(folder).resolve(), folder, "--dir")
        try:
            ledger.create(user_path(folder).resolve(), total_epsilon, delta)
        except OSError as failure:
            raise InputError.of(f"cannot write here: {failure.strerror}", at=user_path(folder)) from None
        return cls(folder)

    def show(self, task: PathLike | None = None) -> KeyholderReport:
        """`task` is a bundle, or its terms.json. Without one, it shows the approved tasks."""
        if task is not None:
            return self._report(self._ledger.review(_read_terms(task)))
        own, approved = self._ledger, self._ledger.approved()
        tasks = tuple(self._task(terms, terms.epsilon, is_approved=True) for terms in approved)
        lines = [
            f"{each.digest[:16]}  {each.population_name}  ε = {each.epsilon:.6g}  answered: "
            + ", ".join(f"{count:,} of {phase}" for phase, count in each.rounds_answered.items())
            for each in tasks
        ]
        lines.append(
            f"All tasks together: ε = {own.spent():.6g} at δ = {own.delta:g}, of {own.total_epsilon:g}."
        )
        return KeyholderReport(
            tasks, own.spent(), own.total_epsilon, own.delta, "\n".join(map(printable, lines))
        )

    def approve(
        self, task: PathLike, *, agree: Callable[[KeyholderReport], bool] = lambda report: False
    ) -> KeyholderReport:
        """Approves the task if `agree` says so of its report. That cannot be undone, since devices may then join."""
        review = self._ledger.review(data := _read_terms(task))
        self._ledger.require_room(review)
        if not review.is_approved and agree(self._report(review)):
            self._ledger.approve(data)
        return self._report(self._ledger.review(data))

    def serve(
        self,
        *,
        operator: PathLike | None = None,
        host: str = "127.0.0.1",
        port: int = DEFAULT_PORT,
        notify: Callable[[str], None] = lambda news: None,
        stop: threading.Event | None = None,
    ) -> None:
        """Answers the root that has the certificate `operator`, until `stop` is set."""
        certificate = self._ledger.folder / ledger.OPERATOR if operator is None else user_path(operator)
        with server.serving(self._ledger, certificate, host, port, notify) as taken:
            notify(f"Serving on {host}, port {taken}")
            (stop or threading.Event()).wait()

    def _task(self, terms: TaskTerms, epsilon: float, *, is_approved: bool) -> KeyholderTask:
        answered = self._ledger.rounds_answered(terms)
        return KeyholderTask(
            terms.digest, str(terms.population_name), epsilon, terms.delta, is_approved, answered
        )

    def _report(self, review: ledger.Review) -> KeyholderReport:
        task = self._task(review.terms, review.epsilon, is_approved=review.is_approved)
        summary = "\n".join(map(printable, _described(review)))
        return KeyholderReport((task,), review.with_task, review.total_epsilon, review.delta, summary)


def _read_terms(task: PathLike) -> bytes:
    path = user_path(task)
    file_path = path / _IN_A_BUNDLE if path.is_dir() else path
    try:
        with file_path.open("rb") as file:
            data = file.read(_LARGEST_TERMS + 1)
    except OSError as failure:
        help = f"give a bundle that was built for edge with secure_aggregation, or its {_IN_A_BUNDLE}"
        raise InputError.of(f"cannot read the task's terms: {failure.strerror}", help, at=file_path) from None
    if len(data) > _LARGEST_TERMS:
        raise InputError.of("this is over 4 MiB, which no task's terms are", at=file_path)
    return data


def _described(review: ledger.Review) -> Iterator[str]:
    terms = review.terms
    assert terms.secure_aggregation
    yield f"Terms {terms.digest}"
    yield f"Population: {terms.population_name}"
    yield f"Each device: ε = {review.epsilon:.6g} at δ = {terms.delta:.6g}, against the operator too"
    for name, phase in terms.phases.items():
        yield ""
        yield (
            f"{name.capitalize()}: {phase.rounds:,} rounds, of which a device joins at most "
            f"{phase.max_participations:,}, at least {phase.separation:,} apart"
        )
        yield f"  program.json, which has the program's hash: {phase.manifest_sha256}"
        for bound in phase.bounds:
            kind = terms.secure_aggregation.mechanism if bound.is_correlated else "independent"
            yield f"  {bound.size:,} numbers, clipped to {bound.norm:.6g}, with {kind} noise of {bound.stddev:.6g}"
    yield ""
    yield (
        f"With this task, all that you approve comes to ε = {review.with_task:.6g} at δ = {review.delta:g}. "
        f"Your total is {review.total_epsilon:g}."
    )
    yield (
        "The task is approved."
        if review.is_approved
        else (
            "Devices run the programs that you approve. To check these, build the task from its spec yourself."
        )
    )
