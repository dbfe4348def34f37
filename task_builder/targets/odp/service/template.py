"""What the fork server imports, once, so that every worker starts warm.

It runs none of it, since TensorFlow's thread pools would not survive a fork.
"""

import atexit
import contextlib
import gc
import importlib
import os
import shutil

from task_builder.support import toolchain
from task_builder.targets.odp.service.jobs import SCRATCH_VARIABLE

toolchain.ensure_tff(lambda message: None)
for name in ("api.stages", "privacy.planner", "targets.odp.emitter", "targets.odp.service.worker"):
    importlib.import_module(f"task_builder.{name}")
with contextlib.suppress(ImportError):
    importlib.import_module("google.cloud.storage")
gc.freeze()  # Workers then neither scan the imported objects nor copy their pages.


@atexit.register
def _clear_up() -> None:
    """The fork server ends after the server and its workers have, even if they were killed."""
    shutil.rmtree(os.environ[SCRATCH_VARIABLE], ignore_errors=True)
    os._exit(0)  # Taking TensorFlow's modules apart is slow.
