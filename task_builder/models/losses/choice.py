"""Chooses the loss of a Keras model's output, from the spec or from its compile settings."""

import dataclasses

from task_builder.models.losses.known import LOGIT_OPS, LOSSES, PROBABILITY_OPS, Loss
from task_builder.spec.task import OutputSettings
from task_builder.support.diagnostics import Diagnostic, InputError, quoted, warning


def choose_loss(
    compiled: Loss | None, settings: OutputSettings, last_op: str
) -> tuple[Loss, list[Diagnostic]]:
    """Returns the loss, and warnings. last_op is the op that gives the output."""
    loss, warnings = _named_loss(compiled, settings)
    options, field = dict(loss.options), settings.field("from_logits")
    if loss.from_logits is not None:
        _refuse_other_activation(loss, settings, last_op)
        stated = options.get("from_logits") if settings.from_logits is None else settings.from_logits
        options["from_logits"] = _takes_logits(stated, settings, last_op, warnings)
    elif settings.from_logits:
        warnings.append(warning(f"{field} is ignored by the loss {loss.name}", "remove it", field=field))
    return dataclasses.replace(loss, options=options), warnings


def _named_loss(compiled: Loss | None, settings: OutputSettings) -> tuple[Loss, list[Diagnostic]]:
    field, line = settings.field("loss"), settings.line('loss: "..."')
    way_out = f"add {line} to the spec, with one of: {', '.join(LOSSES)}"
    if settings.loss is None:
        if compiled is None:
            message = "the model was not compiled with a loss, and the spec names none"
            raise InputError.of(message, way_out, field=field)
        if compiled.function is None and not compiled.is_standard:
            raise InputError.of(
                f"the model was compiled with the loss {compiled.name!r}, which cannot be loaded from a file",
                f"pass the compiled model to the Python API, or {way_out}",
                field=field,
            )
        return compiled, []
    if settings.loss not in LOSSES:
        raise InputError.of(f"{field} is {settings.loss!r}, which is not a known loss", way_out, field=field)
    if compiled is not None and compiled.is_standard and compiled.name == settings.loss:
        return compiled, []
    loss = Loss(settings.loss)
    if compiled is None or not (compiled.is_standard or compiled.function):
        return loss, []
    replaced = warning(
        f"{field} is {settings.loss}, and replaces the {compiled.name} that the model was compiled with",
        f"remove {field} to use the model's own",
        field=field,
    )
    if compiled.from_logits and loss.from_logits is not None:
        loss = Loss(settings.loss, {"from_logits": True})
    return loss, [replaced]


def subject_of(settings: OutputSettings) -> str:
    return f"the output {quoted(settings.name)}" if settings.name else "the model"


def _refuse_other_activation(loss: Loss, settings: OutputSettings, last_op: str) -> None:
    """On TensorFlow, Keras puts the loss's own activation in the model's place. Its other back ends do not."""
    is_binary = loss.name.startswith("binary_")
    fitting, other_loss = ("Sigmoid", "categorical") if is_binary else ("Softmax", "binary")
    if last_op in PROBABILITY_OPS and last_op != fitting:
        raise InputError.of(
            f"{subject_of(settings)} ends in a {last_op.lower()}, but {loss.name} is for a {fitting.lower()}, "
            "and Keras's back ends compute different losses for that pair",
            f"end it in a {fitting.lower()}, or use {other_loss}_crossentropy",
            field=settings.field("loss"),
        )


def _takes_logits(
    stated: bool | None, settings: OutputSettings, last_op: str, warnings: list[Diagnostic]
) -> bool:
    field = settings.field("from_logits")
    subject = subject_of(settings)
    if stated and last_op in PROBABILITY_OPS:
        # Keras, too, then takes the logits from before the activation.
        source = (
            f"{field} is true" if settings.from_logits else "the model was compiled with from_logits=True"
        )
        warnings.append(
            warning(
                f"{source}, but {subject} ends in a {last_op.lower()}; its output is read as probabilities",
                f"set {settings.line('from_logits: false')}, or remove the last activation",
                field=field,
            )
        )
        return False
    if not stated and last_op in LOGIT_OPS:
        warnings.append(
            warning(
                f"the loss takes probabilities, but {subject}'s last layer has no softmax or sigmoid",
                f"set {settings.line('from_logits: true')}",
                field=field,
            )
        )
    return bool(stated)
