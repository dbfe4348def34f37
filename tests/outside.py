"""Sample data and an outside check on plans, which may lie beside the checkout."""

import importlib.util
import pathlib

import pytest

SHARED = pathlib.Path(__file__).parent.parent.parent / "shared"
ODP_SAMPLE = SHARED / "odp-sample"

needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="ODP's sample files are not beside the checkout"
)


def load_odp_round():
    spec = importlib.util.spec_from_file_location("odp_round", SHARED / "tools" / "odp_round.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
