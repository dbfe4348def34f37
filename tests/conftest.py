import gc
import os
import re
import sys

import pytest

# What `make test-quick` leaves out. Each builds many bundles or graphs, or starts other programs.
SLOW = """
    test_manual test_agreement processes/test_noise processes/test_recipes processes/test_robustness litert/test_models
    litert/test_rules nvflare/test_simulator odp/test_emitting upload/test_uploading service/test_service
    simulation/test_command simulation/test_plans cli/test_process privacy/test_accountant keras2/test_keras2_files
    keras3/test_keras3_files cli/test_surroundings cli/test_user_files cli/test_init cli/test_export_output
    test_released_noise edge/test_joining edge/test_faults edge/test_groups nvflare/test_admin_server
    edge/test_joining_in_chromium test_anywhere test_browser_client
    litert/test_programs litert/test_emitting processes/test_noised_metrics simulation/test_data
    records/test_steps records/test_sites canaries/test_audits
    test_padded_tasks test_shared_models
    litert/test_vocabularies test_target_limits
    rehearsal/test_real simulation/test_tuning simulation/test_rounds simulation/test_simulating
    simulation/test_rewrites
    models/test_vocabularies models/test_keras_model keras3/test_keras3_tasks keras3/test_keras3_steps
    released/test_stored_files released/test_second_release released/test_rebuilds test_checkpoint_origin
    nvflare/test_emitting nvflare/test_participation nvflare/test_server
    nvflare/test_noised_metrics nvflare/test_status nvflare/test_example upload/test_racing
    audit/test_auditor models/test_functional_model edge/test_root cli/test_plan odp/test_limits
    test_fixed_cohorts nvflare/test_population
""".split()  # noqa: SIM905
EXPECTED_SKIPS = re.compile(r"root can write anywhere|beside (the|this) checkout")


def pytest_configure():
    """Each core has a worker, so a library's own threads would only spin. Collections scan all of TensorFlow."""
    for variable in ("OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
        os.environ.setdefault(variable, "1")
    gc.set_threshold(200_000)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name != "tests")  # The longest files must not come last.
    for item in items:
        if item.path.as_posix().endswith(tuple(f"/{name}.py" for name in SLOW)):
            item.add_marker("slow")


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
