"""A whole build: the front end, then all that needs TensorFlow, inside a bundle that appears only if all goes well."""

import contextlib
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

from task_builder.api.check import Options, SpecSource, run_front_end
from task_builder.bundle.reading import Bundle
from task_builder.bundle.writing import staged_bundle
from task_builder.models.torch.modules import as_pt2, is_module
from task_builder.support import toolchain
from task_builder.support.diagnostics import InputError, error, printable
from task_builder.support.disk import explaining_full_disk
from task_builder.support.user_files import user_path

Progress = Callable[[str], None]


def build(
    spec: SpecSource,
    options: Options | None = None,
    *,
    model: Any = None,
    example_inputs: Any = None,
    output_dir: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Bundle:
    """Compiles a spec and a model into a bundle.

    Args:
      spec: A spec file's path or gs:// URL, or a TaskConfig.
      options: The targets, and the checks to skip.
      model: Used in place of the spec's model.path: a path or gs:// URL, a tf.keras.Model, a torch.nn.Module,
        or a tff.learning.models.FunctionalModel.
      example_inputs: For a torch.nn.Module, made-up rows: a tensor, a tuple of arguments, or a dict of them by name.
      output_dir: By default out/<population_name>. An earlier bundle there is replaced.
      progress: Told of each stage as it starts.

    Raises:
      InputError: The input is at fault. It lists every problem found, after the warnings.
      TaskBuilderError: The audit failed, or the toolchain is missing.
    """
    options, progress = options or Options(), progress or (lambda stage: None)
    if is_module(model) or example_inputs is not None:
        with as_pt2(model, example_inputs) as path:  # As a model at hand, so that the spec does not name it.
            return _build(spec, options, None, path, output_dir, progress)
    saved_model, in_memory = (model, None) if isinstance(model, str | os.PathLike) else (None, model)
    return _build(spec, options, saved_model, in_memory, output_dir, progress)


def _build(
    spec: SpecSource,
    options: Options,
    saved_model: str | os.PathLike[str] | None,
    in_memory: Any,
    output_dir: str | os.PathLike[str] | None,
    progress: Progress,
) -> Bundle:
    from_spec = saved_model is None and in_memory is None
    checked = run_front_end(spec, options, saved_model, in_memory)
    task = checked.resolution.task
    destination = user_path(output_dir or pathlib.Path("out", task.population_name))
    given = task.model.path if in_memory is None else in_memory
    with explaining_full_disk(destination), contextlib.ExitStack() as stack:
        with checked.warnings.told_with_errors():
            source = None if task.tally else stack.enter_context(local_model(given, from_spec=from_spec))
        if source is not given:  # Only now can its privacy record be read.
            checked = run_front_end(spec, options, saved_model, source)
        stack.enter_context(checked.warnings.told_with_errors())
        folder = stack.enter_context(staged_bundle(destination))
        toolchain.ensure_tff(progress)
        progress("Loading TensorFlow")
        from task_builder.api.stages import fill_bundle

        manifest, report = fill_bundle(checked, options, source, folder, progress)
    return Bundle(destination, manifest, report)


@contextlib.contextmanager
def local_model(source: Any, *, from_spec: bool) -> Iterator[Any]:
    """Says that a model is missing before anyone waits for TensorFlow."""
    if source is None:
        help = 'pass --saved_model, or add model { path: "model.keras" } to the spec'
        raise InputError.of("no model was given", help, field="model.path")
    if isinstance(source, pathlib.Path) and not os.path.exists(source):
        help = "model.path is relative to the spec's folder, and --saved_model to the working directory"
        message = f"there is no model at {printable(str(source))}"
        raise InputError(error(message, help, field="model.path") if from_spec else error(message, help))
    if isinstance(source, str):
        from task_builder.api.fetching import fetched_model

        with fetched_model(source) as path:
            yield path
    else:
        yield source
