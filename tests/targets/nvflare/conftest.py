import functools
import json

import pytest
import tensorflow as tf

from task_builder.runtime.site.ledger import BUDGET_SETTING
from task_builder.targets.nvflare.admin import server
from task_builder.targets.nvflare.job import settings
from tests import builds
from tests.targets.nvflare.session import Session

_THREE_ROUNDS = "policies { model_release_policy { num_max_training_rounds: 3 } }"


def _partly_frozen():
    model = tf.keras.Sequential([tf.keras.Input([builds.FEATURES]), tf.keras.layers.Dense(builds.FEATURES)])
    model.trainable = False
    return tf.keras.Sequential([*model.layers, *builds.linear_model().layers])


_SPECS = {
    "fed_avg": {},
    "fed_sgd": {"process": "type: FED_SGD"},
    "adaptive": {"mechanism": "ADAPTIVE_GAUSSIAN"},
    "blt": {"mechanism": "BLT", "privacy": "noise_multiplier: 1"},
    "quiet": {"privacy": "release_only_noised_values: true"},
    "sampled": {"privacy": "sampling: POISSON population_size: 6"},
    "banded": {"mechanism": "BANDED", "privacy": "bands: 2 sampling: POISSON population_size: 12"},
    "frozen": {},
    "private": {"privacy": "noise_multiplier: 2 metrics_share: 0.1"},
    "noised": {"privacy": "metrics_share: 0.1"},
    "noised_sampled": {"privacy": "metrics_share: 0.1 sampling: POISSON population_size: 6"},
}


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    """Gives the bundle of a name in _SPECS, built once. Each has three rounds of three sites."""

    @functools.cache
    def bundle(name):
        spec = builds.make_spec(**_SPECS[name], more=_THREE_ROUNDS)
        model = None
        if name == "frozen":
            model = _partly_frozen()
            model.build([None, builds.FEATURES])
        return builds.build(tmp_path_factory.mktemp(name) / "bundle", spec, model, targets=("nvflare",))

    return bundle


@pytest.fixture
def kit(tmp_path, monkeypatch):
    """Enough of an admin's kit for a stand-in session, and an empty folder for journals."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "kit/startup").mkdir(parents=True)
    admin = {"project_name": "project", "host": "localhost", "port": 8002, "username": "admin"}
    (tmp_path / "kit/startup/fed_admin.json").write_text(json.dumps({"admin": admin}))
    return tmp_path / "kit"


@pytest.fixture
def session(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "new_secure_session", (session := Session(tmp_path / "workspace")).connect)
    return session


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for variable in (
        settings.SITE_DATA,
        settings.SITE_ENCODING,
        settings.SITE_SCRIPT,
        settings.SITE_DIR,
        BUDGET_SETTING,
        settings.SERVER_DIR,
        settings.TIMEOUT,
    ):
        monkeypatch.delenv(variable, raising=False)
