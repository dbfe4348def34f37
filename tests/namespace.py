"""For tests that run NVFlare, TFF's executor or a small disk, which each need a namespace of their own."""

import pytest

from tools import isolation


def run_isolated(command, log, timeout, **settings):
    if not isolation.can_isolate():
        pytest.skip("it needs network and mount namespaces, and this user cannot make them")
    return isolation.run_isolated(command, log, timeout, **settings)
