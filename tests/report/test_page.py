import html
import math
import re

import pytest

from task_builder.bundle.manifest import FileHash
from task_builder.report.render.page import render_page
from task_builder.report.sections.simulation import SimulationRecord
from tests.report.samples import KINDS, built, checked

FILES = {"odp/training/plan.pb": FileHash(27_003, "0123456789abcdef" * 4)}


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])).split())


def simulated(curves, seeded=False):
    return render_page(
        *built(), FILES, SimulationRecord(("A smaller cohort.",), {"Data": "a.csv"}, curves, seeded)
    )


def test_the_verdict_comes_first_and_then_each_part():
    page = render_page(*built("weak"), FILES)
    assert [text_of(f"<body>{title}") for title in re.findall(r"<h2>(.*?)</h2>", page)] == [
        "Within budget, but ε = 50 is a weak guarantee",
        "For the expert",
        "Warnings",
        "The task",
        "Noised metrics",
        "ε by round",
        "Mechanisms compared",
        "The guarantee in detail",
        "What travels",
        "Example schema",
        "Android needs",
        "Artifacts",
    ]
    assert "odp/training/plan.pb 27 kB 0123456789abcdef" in text_of(page)


@pytest.mark.parametrize("kind", KINDS)
def test_the_page_holds_the_whole_statement_and_refers_to_nothing(kind):
    report, config = built(kind)
    page, privacy = render_page(report, config, FILES), report.privacy
    sentences = [privacy.summary, privacy.trust, privacy.unit, privacy.adjacency, privacy.accountant]
    for sentence in (*sentences, *privacy.assumptions, *privacy.enforced, *privacy.not_covered):
        assert sentence in text_of(page)
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", page)
    assert page == render_page(report, config, FILES)


def test_no_guarantee_shows_no_epsilon():
    assert "ε" not in text_of(render_page(*checked("unprotected"), {}))


def test_a_large_model_is_one_row_with_the_rest_folded():
    shown, _, folded = render_page(*built(tensors=100), FILES).partition("<details>")
    assert "weights/* 100 tensors 100 kB" in text_of(shown)
    assert "weights/99" not in shown
    assert "weights/99" in folded


def test_ops_that_a_phone_lacks_are_called_out():
    report, config = built()
    report.android.unsupported_ops.append("Conv3D")
    assert "cannot run this task. It lacks Conv3D." in text_of(render_page(report, config, FILES))


def test_a_simulation_adds_its_curves():
    curves = {"train/loss": [(1, 2.0), (2, 1.5)], "eval/loss": [(2, 1.75)], "clipped_share": [(1, 0.25)]}
    text = text_of(simulated(curves | {"train/auc": [], "eval/mae": [(1, math.nan)]}))
    for shown in (
        "Training, last 1.5 Evaluation, last 1.75",
        "Clipped, last 0.25",
        "A smaller cohort.",
        "a.csv",
    ):
        assert shown in text
    assert "1 value that is not finite" in text
    assert "auc" not in text
    assert "no curves" in text_of(simulated({"clipped_share": []}))


def test_a_seeded_run_is_never_a_pass():
    page = simulated({}, seeded=True)
    assert "<title>keyboard: This simulation is not private</title>" in page
    assert re.findall(r'class="verdict (\w+)"', page) == ["none", "plain"]
    assert re.findall(r'class="verdict (\w+)"', simulated({})) == ["plain", "pass"]
