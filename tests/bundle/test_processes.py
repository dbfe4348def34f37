"""The secret of the TFF process that a bundle gives."""

import secrets

import numpy as np

from task_builder.compiler.lowering.walker import Walker, ports_of, serialize
from task_builder.runtime.round import graphs
from task_builder.runtime.round.runner import Program
from tests import builds


def initial_secrets(process):
    """With TensorFlow's own draws fixed, as for someone who has guessed its 32-bit seed."""
    walker, proto = Walker(), serialize(process.initialize)
    ports = ports_of(walker.call(proto), proto.type.function.result, graphs.STATE)
    program = Program(walker.pool.cut([], [port for port in ports if port.name.endswith("/secret")]))
    return np.concatenate(list(program.run({}, seed=[1]).values()))


def test_each_secret_has_the_operating_systems_entropy(tmp_path, monkeypatch):
    bundle = builds.build(
        tmp_path / "bundle", builds.make_spec(privacy="metrics_share: 0.1"), targets=["tff"]
    )
    for process in (bundle.training_process, bundle.evaluation_process):
        first, second = initial_secrets(process()), initial_secrets(process())
        assert first.shape == (4,) and (first != second).all()
    monkeypatch.setattr(secrets, "randbits", lambda bits: 1)
    assert (initial_secrets(bundle.training_process()) == initial_secrets(bundle.training_process())).all()
