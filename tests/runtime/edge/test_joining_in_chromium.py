"""The browser client against the real gateways, which are on another origin than its page."""

import base64
import collections
import time

import numpy as np
import pytest

from tests import builds, numpy_rounds
from tests.chromium import chromium, client_page
from tests.runtime.edge.tree import Tree, bundle, token, until

pytestmark = pytest.mark.slow
TRAINING = "mode: TRAINING_ONLY"
CLIENTS = builds.make_clients()
EXAMPLES = [{"x": x.tolist(), "y": y.tolist()} for x, y in CLIENTS]

# Every wait is cut to 30 ms. The events still say how long it would have been.
_SET_UP = """async () => {
  const { joinTask } = await import("task_builder"), later = setTimeout;
  window.setTimeout = (then) => later(then, 30);
  Object.assign(window, { events: [], endings: [], stopping: new AbortController() });
  window.join = ({ tokens, ...options }) => {
    const token = async () => {
      const next = tokens.length > 1 ? tokens.shift() : tokens[0];
      if (next === null) throw new Error("offline");
      return next;
    };
    const signal = AbortSignal.any([stopping.signal, AbortSignal.timeout(120_000)]);
    const defaults = { populationName: "test", signal, onEvent: (event) => events.push(event) };
    defaults.storageName = `device ${endings.length}`;
    defaults.limits = { totalEpsilon: Infinity, allowNoGuarantee: true };
    endings.push(joinTask({ ...defaults, ...(tokens && { token }), ...options }).then(() => "done", String));
  };
}"""


class Tab:
    def __init__(self, page):
        self.page, self.origins = page, (page.url.rstrip("/"),)
        page.evaluate(_SET_UP)

    def join(self, url, examples=EXAMPLES[0], **options):
        self.page.evaluate("(options) => join(options)", {"url": url, "examples": examples, **options})

    def join_three(self, tree):
        for index, examples in enumerate(EXAMPLES):
            self.join(tree.urls[index % 2], examples, token=token(str(index)))

    def events(self, kind):
        return self.page.evaluate("(kind) => events.filter((event) => event.type === kind)", kind)

    def endings(self):
        return self.page.evaluate("Promise.all(endings)")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser):
    with client_page(browser) as page:
        yield Tab(page)


def assert_trained_as_numpy_does(tree, algorithm="FED_AVG"):
    expected = numpy_rounds.train(numpy_rounds.Recipe(algorithm), CLIENTS)[-1][0]
    np.testing.assert_allclose(tree.weights(3), expected, atol=1e-5, rtol=0)
    return expected


@pytest.mark.parametrize("algorithm", ["FED_AVG", "FED_SGD"])
def test_devices_that_join_in_one_call_train_as_numpy_does(tab, algorithm, tmp_path):
    with Tree(bundle(process=f"type: {algorithm}"), tmp_path, origins=tab.origins) as tree:
        tab.join_three(tree)
        assert tab.endings() == ["done"] * 3
    expected = numpy_rounds.evaluate(assert_trained_as_numpy_does(tree, algorithm), CLIENTS)["loss"]
    assert tree.records()[-1]["metrics"]["eval/loss"] == pytest.approx(expected, abs=1e-5)
    assert sorted((each["phase"], each["round"], each["taken"]) for each in tab.events("result")) == [
        (phase, n, True) for phase in ("evaluation", "training") for n in (1, 2, 3) for _ in range(3)
    ]


def test_it_backs_off_while_the_server_is_away_and_goes_on_with_the_next_job(tab, tmp_path):
    with Tree(bundle(more=TRAINING), tmp_path, origins=tab.origins) as tree:
        tab.join(tree.urls[0], token=token("0"))
        until(lambda: tab.events("waiting"))
    until(lambda: len(tab.events("retrying")) >= 8)
    waits = [each["seconds"] for each in tab.events("retrying")[:8]]
    assert waits[0] <= 2 < 30 <= waits[-1] <= 60 and len(set(waits)) == 8
    ports = [int(url.rpartition(":")[2]) for url in tree.urls]
    with Tree(bundle(more=TRAINING), tmp_path, origins=tab.origins, ports=ports) as tree:
        for index in (1, 2):
            tab.join(tree.urls[1], EXAMPLES[index], token=token(str(index)))
        assert tab.endings() == ["done"] * 3
    assert len(tab.events("joined")) == 4
    assert_trained_as_numpy_does(tree)


def test_lost_results_lost_answers_and_damaged_files_change_nothing(tab, tmp_path):
    sent = collections.Counter()
    allowed = {"Access-Control-Allow-Origin": tab.origins[0]}

    def lose_the_result_and_then_its_answer(route):
        sent[route.request.post_data] += 1
        if sent[route.request.post_data] == 1:
            return route.abort()
        route.fetch()
        route.fulfill(status=502, body="<html>Bad gateway</html>", headers=allowed)

    tab.page.route("**/result", lose_the_result_and_then_its_answer)
    tab.page.route("**/blobs/*", lambda route: route.fulfill(body="damaged", headers=allowed), times=2)
    with Tree(bundle(more=TRAINING), tmp_path, origins=tab.origins) as tree:
        tab.join_three(tree)
        assert tab.endings() == ["done"] * 3
    assert list(sent.values()) == [2] * 9 and len(tab.events("working")) == 9
    assert sum("damaged" in each["reason"] for each in tab.events("retrying")) == 2
    assert_trained_as_numpy_does(tree)


def test_a_device_goes_on_after_a_result_that_does_not_count(tab, tmp_path):
    def repeat(route):
        route.fetch()
        route.fulfill(response=route.fetch())

    tab.page.route("**/result", repeat, times=1)
    with Tree(bundle(more=TRAINING), tmp_path, origins=tab.origins) as tree:
        tab.join_three(tree)
        assert tab.endings() == ["done"] * 3
    assert sorted(each["taken"] for each in tab.events("result")) == [False] + [True] * 8
    assert_trained_as_numpy_does(tree)


def test_a_device_offers_the_phases_that_it_wants_whatever_it_holds(tab, tmp_path):
    task = bundle(more="policies { data_availability_policy { min_example_count: 4 } }")
    with Tree(task, tmp_path, pumped=False, verifier=None, origins=tab.origins) as tree:
        tree.at_round(1)
        tab.join(tree.urls[0], EXAMPLES[1], deviceId="unwilling", phases=["evaluation"])
        until(lambda: tab.events("waiting"))
        with tree._pumping:  # Or the tree's own thread may take the report first.
            tab.join(tree.urls[0], EXAMPLES[0], deviceId="few")
            offers = until(lambda: tree.leaves[0].take_report().offers)
        tab.page.evaluate("stopping.abort()")
        assert list(offers) == ["few"] and all(each.startswith("AbortError") for each in tab.endings())


def test_a_device_whose_examples_are_of_no_use_sends_zeros_and_tells_only_its_app(tab, tmp_path):
    task, sent = bundle(1, TRAINING + " policies { data_availability_policy { min_example_count: 4 } }"), []
    tab.page.on(
        "request", lambda request: request.url.endswith("/result") and sent.append(request.post_data_json)
    )
    with Tree(task, tmp_path, origins=tab.origins) as tree:
        for name, examples in {"few": EXAMPLES[0], "bad": EXAMPLES[1] | {"y": [7] * 10}, "none": {}}.items():
            tab.join(tree.urls[0], examples, token=token(name))
        assert tab.endings() == ["done"] * 3
    assert [base64.b64decode(each["result"]["upload"]) for each in sent] == [tree.upload()] * 3
    np.testing.assert_allclose(tree.total_applied(1), 0, atol=1e-6)
    reasons = [each["reason"] for each in tab.events("problem")]
    for cause in ("has 3 examples, and the task needs 4", "from 0 to 2", "lack the feature"):
        assert sum(cause in reason for reason in reasons) == 2  # On joining, and when it is invited.


def test_a_token_that_is_missing_or_old_is_asked_for_again(tab, tmp_path):
    with Tree(bundle(more=TRAINING), tmp_path, origins=tab.origins) as tree:
        tab.join(tree.urls[0], tokens=[None, token("a", exp=int(time.time()) - 60), token("a")])
        until(lambda: tab.events("joined"))
    offline, expired = (each["reason"] for each in tab.events("retrying")[:2])
    assert offline == "cannot get a token: offline" and "has expired" in expired


def test_the_events_say_why_a_device_gets_no_work(tab, tmp_path):
    with Tree(bundle(more=TRAINING), tmp_path) as tree:
        tab.join(tree.urls[0], token=token("a"))
        assert (
            f"does not allow the origin {tab.origins[0]}"
            in until(lambda: tab.events("retrying"))[0]["reason"]
        )
    with Tree(bundle(more=TRAINING), tmp_path, origins=tab.origins) as tree:
        tab.join(tree.urls[0], token=token("a"), populationName="tset")
        assert "no task for the population 'tset'" in until(lambda: tab.events("waiting"))[0]["reason"]


def test_what_waiting_cannot_mend_is_an_error(tab, tmp_path):
    good, expired = token("a"), token("a", exp=int(time.time()) - 60)
    cases = [
        ({"token": expired}, "has expired"),
        ({"tokens": [expired]}, "has expired"),
        ({"token": {"access_token": good}}, "the token is not a JWT"),
        ({"token": good + "a" * 16_000}, "over the limit of 16000 characters"),
        ({"token": good, "limits": {}}, "states no privacy guarantee"),
        ({"token": good, "limits": {"total_epsilon": 1}}, "not total_epsilon"),
        ({"token": good, "limits": {"totalEpsilon": "1"}}, "totalEpsilon must be above 0"),
        ({"token": good, "phases": ["train"]}, "phases must list"),
        ({"token": good, "populationName": None}, "give the task's populationName"),
        ({"token": good, "deviceId": "a"}, "give either a token, or a deviceId"),
        ({}, "give either a token, or a deviceId"),
        ({"deviceId": "a"}, "the request has no token"),
    ]
    with Tree(bundle(more=TRAINING), tmp_path, origins=tab.origins) as tree:
        for options, _ in cases:
            tab.join(tree.urls[0], **options)
        tab.join(tree.urls[0].replace("http:", "ftp:"), token=good)
        for ending, (_, message) in zip(tab.endings(), [*cases, ({}, "must start with https")], strict=True):
            assert ending.startswith("DeviceError: ") and message in ending
