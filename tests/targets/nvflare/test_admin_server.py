import pathlib
import sys

from tests import builds
from tests.namespace import run_isolated

_ONE_SITE = """
policies { model_release_policy { num_max_training_rounds: 3 } }
federated_learning { learning_process { runtime_config { report_goal: 1 } } evaluation { report_goal: 1 } }
"""


def test_a_task_is_uploaded_once_watched_and_resumed_on_a_real_server(tmp_path):
    spec = builds.make_spec("BLT", privacy="noise_multiplier: 2", more=_ONE_SITE)
    bundle = builds.build(tmp_path / "bundle", spec, targets=("nvflare",))
    command = [sys.executable, "-m", "tests.targets.nvflare.administering", bundle.path, tmp_path]
    log, root = tmp_path / "output.txt", pathlib.Path(__file__).parents[3]
    assert run_isolated(command, log, 900, cwd=root) == 0, log.read_text()[-5000:]
