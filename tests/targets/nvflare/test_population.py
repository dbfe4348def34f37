"""One budget for all the tasks that a server runs on a population."""

import dataclasses
import functools
import json
import math
import re
import shutil
import sys
import types

import dp_accounting
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContextManager
from nvflare.fuel.flare_api import api_spec

import task_builder
from task_builder import InputError, UploadOptions
from task_builder.api.check import run_front_end
from task_builder.privacy.accountant import Accountant
from task_builder.runtime.accounting.cost import Cost, Sampled
from task_builder.runtime.files import locked
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.ledger import open_ledger
from task_builder.runtime.server.ledger_file import read_account
from task_builder.runtime.server.population import Entry, Population
from task_builder.runtime.server.rules import Rules, Terms
from task_builder.targets.nvflare.job import settings
from task_builder.targets.nvflare.job.reporter import ProgressReporter
from task_builder.targets.nvflare.rules import costs_by_round
from tests import builds
from tests.targets.nvflare.jobs import Job, difference

pytestmark = pytest.mark.slow
SITES = dict.fromkeys("abcdef", lambda task: difference(0.01))
DELTA = 1e-6
EDITED = "client_learning_rate: 0.01"
SAMPLED = "sampling: POISSON population_size: 6"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Three rounds at ε = 3, with no metrics."""

    @functools.cache
    def bundle(process="", privacy="", budget="", **options):
        more = f"""mode: TRAINING_ONLY policies {{ model_release_policy {{
            num_max_training_rounds: 3 dp_target_epsilon: 3 dp_delta: {DELTA} }} }}"""
        privacy = f"noise_multiplier: 0 release_only_noised_values: {not options} {privacy}"
        more += f" policies {{ model_release_policy {{ {budget} }} }}"
        spec = builds.make_spec(process=process, privacy=privacy, more=more)
        return builds.build(tmp_path_factory.mktemp("task") / "bundle", spec, targets=["nvflare"], **options)

    return bundle


class Server:
    """Runs jobs on one ledger folder, and lists them as NVFlare would."""

    def __init__(self, folder, session):
        self.folder, self.session, self.population = folder, session, folder / "ledgers/test"
        (folder / "ledgers").mkdir()
        session.download_job_result = lambda job_id, destination: str(folder / job_id)

    def run(self, bundle, until=None):
        job_id = f"run-{len(self.session.listed)}"
        job = Job(bundle, self.folder / job_id, SITES)
        (job.folder / "server").symlink_to(self.folder / "ledgers")
        try:
            return job.run(until)
        finally:
            (workspace := job.folder / "workspace").mkdir()
            context = FLContextManager(identity_name="server", job_id=job_id).new_context()
            context.get_workspace = lambda: types.SimpleNamespace(
                get_app_dir=lambda _: job.assets.parent,
                get_run_dir=lambda _: workspace,
                get_root_dir=lambda: workspace,
            )
            ProgressReporter().handle_event(EventType.END_RUN, context)
            listing = {"job_id": job_id, "name": "test", "status": "FINISHED:ABORTED", "start_time": "then"}
            self.session.listed.append(listing)

    def set_total(self, text):
        self.population.mkdir(exist_ok=True)
        (self.population / "total_epsilon.txt").write_bytes(text.encode())


@pytest.fixture
def server(tmp_path, session, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(settings.SERVER_DIR, str(tmp_path / "ledgers"))
    return Server(tmp_path, session)


def oracle(*runs):
    """dp-accounting's ε for so many rounds of each bundle."""
    accountant = dp_accounting.pld.PLDAccountant()
    for bundle, rounds in runs:
        privacy = bundle.report.privacy
        event = dp_accounting.GaussianDpEvent(privacy.noise_multiplier)
        if privacy.participation.sampling == "POISSON":
            event = dp_accounting.PoissonSampledDpEvent(privacy.participation.sampling_probability, event)
        accountant.compose(event, rounds)
    return pytest.approx(accountant.get_epsilon(DELTA), rel=1e-3)


@pytest.mark.parametrize("privacy", ["", SAMPLED])
def test_an_edited_spec_runs_only_once_the_operator_has_raised_the_total(built, server, kit, privacy):
    first, second = built(), built(EDITED, privacy)
    server.run(first)
    with pytest.raises(InputError, match=r"over its total of 3\b.*spent ε = [23].*what is left is"):
        task_builder.upload(second, UploadOptions(nvflare=kit))
    with pytest.raises(JobError, match=r"over its total of 3\b.*total_epsilon.txt"):
        server.run(second)
    assert not server.session.tokens and len(list(server.population.glob("*/"))) == 1

    server.set_total("\ufeff5\r\n")
    server.run(second)
    for bundle in (first, second):
        found = task_builder.status(bundle, kit)
        assert (found.total_epsilon, found.total_delta, found.total_budget) == (
            oracle((first, 3), (second, 3)),
            DELTA,
            5,
        )
    assert "With 2 tasks" in found.summary and "The operator's totals" in found.summary
    assert [
        total for _, total in json.loads((server.population / "population.json").read_text())["totals"]
    ] == [5]


def test_a_later_spec_cannot_raise_the_total_and_the_first_one_sets_it(built, server, kit):
    roomy = built(budget="dp_total_epsilon: 4.5")
    server.run(roomy)
    told = []
    task_builder.upload(built(EDITED), UploadOptions(nvflare=kit), notify=told.append)
    assert re.search(
        r"has spent ε = 3\. With this task it will have spent ε = 4\.\d+ .* total of 4\.5", told[0]
    )
    server.run(built(EDITED))
    with pytest.raises(JobError, match=r"over its total of 4\.5"):
        server.run(built("client_learning_rate: 0.02", budget="dp_total_epsilon: 100"))


def test_a_task_counts_by_the_rounds_that_were_applied_and_what_is_left_fits(built, server, kit):
    first = built()
    server.run(first, until=1)
    assert task_builder.status(first, kit).total_epsilon == oracle((first, 1))
    with pytest.raises(JobError, match="enough for a new task of") as refusal:
        server.run(built(EDITED))
    left = float(re.search(r"new task of ε = ([\d.]+)\.", str(refusal.value))[1])
    with pytest.raises(JobError, match="over its total"):
        server.run(built(EDITED, budget=f"dp_target_epsilon: {left + 0.002}"))
    server.run(second := built(EDITED, budget=f"dp_target_epsilon: {left}"))
    assert task_builder.status(first, kit).total_epsilon == oracle((first, 1), (second, 3))
    with pytest.raises(JobError, match="over its total"):  # Its other two rounds no longer fit.
        server.run(first)


def test_a_task_that_applied_no_round_sets_no_total(built, server):
    server.run(built(budget="dp_target_epsilon: 1"), until=0)
    assert len(server.run(built(EDITED)).checkpoints()) == 3
    assert read_account(server.population).total == 3


def test_removing_a_tasks_folder_or_setting_it_back_gives_no_budget_back(built, server, tmp_path):
    home = server.run(built(), until=1).home
    shutil.copytree(home, tmp_path / "backup")
    server.run(built())
    shutil.rmtree(home)
    with pytest.raises(JobError, match="over its total"):
        server.run(built())
    (tmp_path / "backup").rename(home)
    with pytest.raises(JobError, match="older than its population's account"):
        server.run(built())


def test_an_account_that_is_lost_or_behind_is_made_up_from_the_ledgers(built, server):
    server.run(built(), until=1)
    behind = (account := server.population / "population.json").read_bytes()
    server.run(built())
    account.write_bytes(behind)
    assert read_account(server.population).spent() == oracle((built(), 3))
    account.unlink()
    assert read_account(server.population).spent() == oracle((built(), 3))


@pytest.mark.parametrize("ran_here", [False, True])
def test_a_listed_task_counts_once_wherever_it_ran(built, server, kit, ran_here):
    first = built(budget="dp_total_epsilon: 4")
    second = built(EDITED, f'earlier_tasks: "{first.path}"', "dp_total_epsilon: 4")
    if ran_here:
        server.run(first)
    server.run(second)
    assert task_builder.status(second, kit).total_epsilon == pytest.approx(
        second.report.privacy.total_epsilon
    )


def test_a_listed_task_that_then_runs_here_gives_nothing_back(built, server):
    first = built(budget="dp_total_epsilon: 4")
    server.run(built(EDITED, f'earlier_tasks: "{first.path}"', "dp_total_epsilon: 4"))
    with pytest.raises(JobError, match="over its total of 4"):
        server.run(first)


def test_a_rebuild_cannot_lower_what_a_task_has_spent(built):
    rules = Rules.load(built().path / "nvflare/app/task")
    before = dataclasses.replace(Entry.of(rules, None, 1), cost=Cost(5.0))
    assert Entry.of(rules, before, 2).cost.mu == 5


def test_status_goes_by_no_account_from_a_job_that_was_locked_out_and_survives_a_typo(built, server, kit):
    server.run(built(), until=1)
    with locked(server.population), pytest.raises(JobError, match="another job"):
        server.run(built(EDITED))
    assert "may have spent more" in task_builder.status(built(), kit).warnings[0].message
    server.set_total("12,5")
    with pytest.raises(JobError, match="write one ε"):
        server.run(built())
    assert task_builder.status(built(), kit, output="model.npz").rounds_done == 1


def test_a_task_with_no_guarantee_passes_any_total_and_is_named_if_it_came_first(built, server, kit):
    server.run(built(skip_dp_aggregator=True))
    server.run(built())
    assert "which has no guarantee" in " ".join(task_builder.status(built(), kit).summary.split())
    with pytest.raises(JobError, match="has no guarantee, so it would pass"):
        server.run(plain := built(EDITED, skip_dp_aggregator=True))
    server.set_total("inf")
    server.run(plain)
    assert task_builder.status(built(), kit).total_budget is None


def test_the_operators_total_binds_a_first_task_too(built, server):
    for text, message in (
        ("2", "over its total of 2"),
        *((bad, "write one ε above 0") for bad in ("", "3,5", "nan", "0")),
    ):
        server.set_total(text)
        with pytest.raises(JobError, match=message):
            server.run(built())


def test_two_tasks_cannot_both_be_admitted_at_once(built, server):
    first, second = (Rules.load(built(each).path / "nvflare/app/task") for each in ("", EDITED))
    ledgers = server.population.parent
    with (
        open_ledger(ledgers, first),
        pytest.raises(JobError, match="another job"),
        open_ledger(ledgers, second),
    ):
        pass


def test_only_a_second_task_needs_scipy(built, server, monkeypatch):
    first, second = built(), built(EDITED)
    monkeypatch.setitem(sys.modules, "task_builder.runtime.accounting.poisson", None)
    server.run(first)
    with pytest.raises(JobError, match="install scipy"):
        server.run(second)


def test_upload_warns_and_leaves_it_to_the_server_if_it_cannot_know(built, server, kit):
    server.run(built())

    def refuse(job_id, destination):
        raise api_spec.AuthorizationError("not yours")

    server.session.download_job_result = refuse
    (warning,) = task_builder.upload(built(EDITED), UploadOptions(nvflare=kit)).warnings
    assert "may have spent more than is known here" in warning.message


@pytest.mark.parametrize("mechanism", ["FIXED_GAUSSIAN", "BLT", "TREE_AGGREGATION"])
@pytest.mark.parametrize("rounds", [7, 2500])
def test_no_round_counts_for_less_than_it_has_spent(mechanism, rounds):
    more = f"""policies {{ min_separation_policy {{ minimum_separation: {rounds // 3} }}
        model_release_policy {{ num_max_training_rounds: {rounds} }} }}"""
    spec = builds.make_spec(mechanism, privacy="noise_multiplier: 0 metrics_share: 0.1", more=more)
    plan = run_front_end(spec, task_builder.Options(), None).resolution.task.privacy
    rules = Rules("", None, None, 1, None, 0, costs=costs_by_round(plan))
    for number in range(1, rounds + 1, 1 + rounds // 100):
        spent = Accountant.for_plan(plan).cost(plan.noise_multiplier, number).mu
        assert spent <= rules.cost_after(number).mu <= (spent if rounds == 7 else math.inf)
    assert rules.cost_after(rounds).epsilon(plan.request.delta) == plan.epsilon


COSTS = st.builds(
    Cost,
    st.floats(0, 2),
    st.lists(st.builds(Sampled, st.just(2.0), st.just(0.1), st.integers(1, 9)), max_size=1).map(tuple),
)


@hypothesis_settings(derandomize=True, deadline=None, max_examples=40)
@given(costs=st.lists(COSTS, min_size=2, max_size=5), total=st.floats(0.5, 15))
def test_whatever_is_admitted_after_the_first_task_stays_within_its_total(costs, total):
    population = Population()
    for number, cost in enumerate(costs):
        task = Entry(
            str(number), number, Terms("participant", total + number, DELTA, [str(number)], {}), 1, cost
        )
        if not population.why_not(task):
            population = population.with_task(task)
            assert not number or population.spent() <= total * (1 + 1e-9)
    assert Population.from_json(json.loads(json.dumps(dataclasses.asdict(population)))) == population
    other = dataclasses.replace(task, identity="other", terms=dataclasses.replace(task.terms, unit="record"))
    assert "another unit" in population.why_not(other)
