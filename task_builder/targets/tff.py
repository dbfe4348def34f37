"""The tff target: each computation as tff.framework.serialize_computation gives it."""

import pathlib

from task_builder.compiler.phases import Compiled, Emitted


def emit(compiled: Compiled, folder: pathlib.Path) -> Emitted:
    for phase_name, phase in compiled.phases.items():
        (folder / phase_name).mkdir(parents=True)
        for name, computation in phase.computations.items():
            (folder / phase_name / f"{name}.pb").write_bytes(
                computation.SerializeToString(deterministic=True)
            )
    return Emitted()
