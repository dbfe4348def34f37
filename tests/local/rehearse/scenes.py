"""Rehearsals on a real NVFlare. test_real.py runs each in a network namespace with only loopback."""

import contextlib
import json
import pathlib
import re
import signal
import subprocess
import sys

import psutil
from playwright.sync_api import expect

from tests.chromium import chromium

COMMAND = [sys.executable, "-c", "from task_builder.cli import main; main()", "rehearse", "--format=json"]


@contextlib.contextmanager
def rehearsing(flags):
    with subprocess.Popen(
        [*COMMAND, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(process, pattern):
    for line in process.stderr:
        print(line, end="", flush=True)
        if found := re.search(pattern, line):
            return found[0]
    raise AssertionError(f"the command never said {pattern}")


def finish(process, status=0):
    result, said = process.communicate()
    print(said, flush=True)
    assert process.returncode == status
    assert not [each.info for each in psutil.process_iter(["cmdline"]) if "nvflare.private" in str(each.info)]
    return result


def to_the_end(flags):
    with rehearsing(flags) as process:
        return json.loads(finish(process))


def with_a_tab(flags):
    with rehearsing([*flags, "--browsers=1"]) as process, chromium() as browser:
        tab = browser.new_page(viewport={"width": 360, "height": 640})
        tab.goto(wait_for(process, r"http://\S+"))
        expect(tab.get_by_role("status")).not_to_have_text("Loading", timeout=60_000)
        wait_for(process, "^round ")
        listening = {each.laddr.ip for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}
        result = json.loads(finish(process))
        expect(tab.get_by_role("status")).to_have_text(re.compile("is done|has ended"), timeout=60_000)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        return result | {"page": tab.inner_text("body")}


def with_the_example_app(flags):
    """At a phone's width, and by keyboard alone."""
    seven = ["ArrowLeft"] * 3 + ["Space"] + ["ArrowRight"] * 6 + ["ArrowDown", "End"] * 3 + ["Space"]
    expect.set_options(timeout=120_000)
    with rehearsing(flags) as process, chromium() as browser:
        tab = browser.new_page(viewport={"width": 360, "height": 640})
        tab.goto(wait_for(process, r"http://\S+"))

        def press(*keys):
            for key in keys:
                tab.keyboard.press(key)

        expect(consent := tab.get_by_role("switch")).to_be_enabled()
        press("Tab", *seven, "7", *["Tab"] * 12, "Space")
        expect(consent).to_be_checked()
        wait_for(process, "The rounds are over")
        # Every second round: 1 and 3, and 5 if the job opens that before the rehearsal has stopped it.
        expect(tab.locator("#cost")).to_contain_text(re.compile("You joined [123] round"))

        tab.reload()  # NVFlare has gone by now.
        expect(tab.locator("#round")).to_have_text("4 of 4")
        expect(tab.locator("#kept")).to_have_text("1 drawing kept on this device.")
        press("Tab", *seven)
        expect(tab.locator("#verdict")).to_contain_text("% sure")
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        press(*["Tab"] * 13, "Enter")
        expect(consent).not_to_be_checked()
        expect(tab.locator("#kept")).not_to_contain_text("1 drawing")
        expect(tab.locator("#spent")).to_have_text("ε = 8 of 10")
        process.send_signal(signal.SIGINT)
        return json.loads(finish(process))


def interrupted_and_resumed(flags):
    with rehearsing(flags) as process:
        wait_for(process, "^round ")
        process.send_signal(signal.SIGINT)
        finish(process, status=1)
    kept = pathlib.Path("run/metrics.csv").read_text()
    with rehearsing(flags) as process:
        return json.loads(finish(process)) | {"kept": kept}


if __name__ == "__main__":
    pathlib.Path("outcome.json").write_text(json.dumps(globals()[sys.argv[1]](sys.argv[2:])))
