import gc
import os
import re
import sys
import uuid

import pytest

EXPECTED_SKIPS = re.compile(r"root can write anywhere|beside (the|this) checkout")


def pytest_configure():
    """Each core has a worker, so a library's own threads would only spin. Collections scan all of TensorFlow."""
    for variable in ("OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
        os.environ.setdefault(variable, "1")
    gc.set_threshold(200_000)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name != "tests")  # The longest files must not come last.


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path_factory, monkeypatch):
    """Devices keep their records there, and uploads their journals."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state" / uuid.uuid4().hex))


@pytest.hookimpl(tryfirst=True)  # Before the fixtures.
def pytest_runtest_setup():
    """A test's models start with the same weights whatever ran before."""
    if "tensorflow" in sys.modules:
        from tests import builds

        builds.seed_weights()


def _fail_unexpected_skip(report):
    if report.skipped and os.environ.get("STRICT_SKIPS") and not EXPECTED_SKIPS.search(str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"an unexpected skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_unexpected_skip((yield))


def pytest_unconfigure():
    """TFF's default context has a destructor that fails if it runs during Python's shutdown."""
    if tff := sys.modules.get("tensorflow_federated"):
        tff.test.set_no_default_context()
        gc.collect()
