import subprocess
import sys

import pytest

from task_builder.report.render.terminal import render_report, render_summary
from tests.report.samples import KINDS, built, checked, taint


@pytest.fixture(autouse=True)
def width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("kind", KINDS)
def test_the_summary_fits_a_screen_and_drops_no_condition(kind):
    report, config = built(kind)
    summary = render_summary(report)
    privacy = report.privacy
    assert summary.startswith("[")
    assert len(summary.splitlines()) <= 40
    for condition in privacy.conditions:
        assert condition.description in words(summary)
    for sentence in (privacy.summary, privacy.trust, *privacy.assumptions, *privacy.not_covered):
        assert sentence in words(render_report(report, config))
    assert "2 kB down, 2 kB up" in summary
    assert "loss, binary_accuracy" in summary


def test_a_check_has_no_model_or_traffic_and_warnings_are_left_out():
    report, _ = checked("weak")
    summary = words(render_summary(report))
    assert "Model" not in summary
    assert "traffic" not in summary
    assert report.diagnostics[0].message not in summary


@pytest.mark.parametrize(("targets", "is_said"), [('["nvflare", "litert"]', False), ('"edge"', True)])
def test_over_selection_is_stated_only_for_a_server_that_has_it(targets, is_said):
    report, _ = checked(more=f"targets: {targets}")
    assert report.task.max_aggregation_size > report.task.report_goal
    assert ("with over-selection" in words(render_summary(report))) == is_said


def test_upper_bounds_are_rounded_up():
    report, config = built()
    privacy = report.privacy
    privacy.epsilon, privacy.delta, privacy.rho = 1.00001, 1.00001e-7, 2.00001
    privacy.epsilon_by_round[0].epsilon = 0.300001
    text = words(render_report(report, config))
    for shown in ("ε 1.001 ", "δ 1.001e-07", "ρ (zCDP) 2.001", " 1 0.3001 "):
        assert shown in text


@pytest.mark.parametrize("columns", [40, 60, 80, 100])
def test_lines_fit_the_terminal(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    text = render_report(*built("sampled_on_odp"))
    assert max(map(len, text.splitlines())) <= columns
    assert "clipped, noised" in words(text)


def test_many_tensors_share_a_row_but_an_exception_keeps_its_own():
    report, config = built(tensors=100)
    uploads = report.training_traffic.aggregations
    for index in range(1, 10):
        uploads.append(uploads[0])
        uploads[-1].name, uploads[-1].noised = f"upload/model_update/{index}", index != 7
    text = words(render_report(report, config))
    assert "weights/* 100 tensors 100 kB" in text
    assert "model_update/* 9 tensors 900 kB plain sum clipped, noised" in text
    assert "model_update/7 float32[25000] 100 kB plain sum clipped, no noise" in text


def test_no_control_character_gets_through():
    report, config = built("weak")
    report.metric_results.rejections.add(name="x", reason="unknown")
    for message in (report, config):
        taint(message, "\x1b[2J\x9b\r\x07\u202e")
    for text in (render_summary(report), render_report(report, config)):
        assert text.replace("\n", "").isprintable()
        assert r"keyboard\x1b[2J\x9b\r\x07\u202e" in text


def test_showing_a_report_imports_nothing_slow():
    script = (
        "import sys, task_builder.report.render.terminal, task_builder.report.sections.differences\n"
        "print(sorted({'tensorflow', 'numpy', 'jinja2'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
