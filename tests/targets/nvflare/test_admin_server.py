import pathlib
import sys

import pytest

from tests import builds
from tests.namespace import run_isolated

pytestmark = pytest.mark.slow
_ONE_SITE = """
policies { model_release_policy { num_max_training_rounds: 3 } }
federated_learning { learning_process { runtime_config { report_goal: 1 } } evaluation { report_goal: 1 } }
"""


def test_a_task_is_uploaded_once_watched_and_resumed_on_a_real_server(tmp_path):
    paths = []
    for number, process in enumerate(("", "client_learning_rate: 0.01")):
        spec = builds.make_spec("BLT", process=process, privacy="noise_multiplier: 0", more=_ONE_SITE)
        paths.append(builds.build(tmp_path / f"bundle{number}", spec, targets=("nvflare",)).path)
    command = [sys.executable, "-m", "tests.targets.nvflare.administering", *paths, tmp_path]
    log, root = tmp_path / "output.txt", pathlib.Path(__file__).parents[3]
    assert run_isolated(command, log, 900, cwd=root) == 0, log.read_text()[-5000:]
