"""The page as Chromium sees it."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from task_builder.bundle.manifest import FileHash
from task_builder.report.render.page import render_page
from task_builder.report.sections.simulation import SimulationRecord
from tests.report.samples import built, taint

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")

MARKUP = "\"'></title></text></svg><script>document.title='ran'</script><img src=x>"
KINDS = ("private", "sampled_on_odp", "over_budget", "unprotected")
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
# Each page is a frame as wide as a phone, which this script examines from outside.
_PROBE = """<script>onload = () => {
  const found = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument;
    found[frame.name] = {
      title: page.title,
      heading: page.querySelector("h1").textContent,
      text: page.body.textContent,
      intruders: page.querySelectorAll("script, img").length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      colour: getComputedStyle(page.querySelector(".verdict h2")).backgroundColor,
    };
  }
  document.body.textContent = JSON.stringify(found);
}</script>"""


def marked_up_page():
    report, config = built("weak", tensors=6)
    report.metric_results.rejections.add(name="x", reason="unknown")
    for message in (report, config):
        taint(message, MARKUP)
    run = SimulationRecord((MARKUP,), {MARKUP: MARKUP}, {f"train/{MARKUP}": [(1, 1.0)]}, seeded=False)
    return render_page(report, config, {MARKUP: FileHash(1, MARKUP)}, run)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    pages = {kind: render_page(*built(kind, tensors=100), {}) for kind in KINDS}
    pages["markup"] = marked_up_page()
    pages["unescaped"] = pages["private"].replace("<main>", f"<main>{MARKUP}")
    frames = (
        f'<iframe name={name} width=360 srcdoc="{html.escape(page)}"></iframe>'
        for name, page in pages.items()
    )
    (folder / "frames.html").write_text(
        f"<!doctype html><meta charset=utf-8>{_PROBE}{''.join(frames)}", "utf-8"
    )
    command = [CHROMIUM, *_FLAGS.split(), f"--user-data-dir={folder / 'profile'}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    dom = subprocess.run(
        [*command, (folder / "frames.html").as_uri()],
        capture_output=True,
        encoding="utf-8",
        timeout=120,
        check=True,
    ).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


def test_markup_in_any_text_stays_text(seen):
    page = seen["markup"]
    assert page["heading"] == f"keyboard{MARKUP}"
    assert page["title"].startswith(f"keyboard{MARKUP}")
    assert f"pixels{MARKUP}" in page["text"]
    assert page["intruders"] == 0


def test_the_policy_would_stop_a_script_that_got_in(seen):
    assert seen["unescaped"]["intruders"] == 2
    assert seen["unescaped"]["title"] != "ran"


def test_each_verdict_has_its_own_colour(seen):
    assert len({seen[kind]["colour"] for kind in KINDS}) == len(KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_wider_than_a_phone(seen, kind):
    assert seen[kind]["overflow"] == 0
