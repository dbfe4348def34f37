"""Resolves secure_aggregation, and refuses what it cannot protect."""

from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.privacy import adapts_clip_norm
from task_builder.spec.resolve.records import stated_unit
from task_builder.spec.resolve.section import Section
from task_builder.spec.resolve.total import local_path
from task_builder.spec.text.schema import KEY_IN_HEX
from task_builder.support.diagnostics import quoted

FIELD, _KEY = "secure_aggregation", "keyholder_key"
_LARGEST_FILE = 1 << 16


def resolve_keyholder(root: Section, options: ResolveOptions) -> str:
    """Returns the keyholder's X25519 key in hexadecimal, or "". Call it before the other privacy fields are read."""
    privacy = root["differential_privacy"]
    if not privacy.message.HasField(FIELD):
        return ""
    if adapts_clip_norm(privacy.message):
        message = (
            "adapts its clip norm, which the server would then choose, so secure_aggregation cannot bound it"
        )
        privacy.error("type", message, "use a mechanism with a fixed clip_norm, such as BLT")
    if privacy.message.exact_metrics:
        message = "is true, but with secure_aggregation nothing leaves a device without noise"
        privacy.error("exact_metrics", message, "remove one of them")
    if stated_unit(root).within_a_site:
        message = (
            "is for devices. With this unit each site adds the noise, so the server is not trusted anyway"
        )
        privacy.error(FIELD, message, "remove it")
    elif options.skip_dp_aggregator:
        privacy.error(
            FIELD, "needs noise, and --skip_dp_aggregator adds none", "remove the block or the flag"
        )
    elif not options.serving.aggregates_securely:
        message = "needs edge as the only serving target: any other server sees each update"
        privacy.error(FIELD, message, 'write targets: ["edge"] in the spec, or pass --targets=edge')
    if privacy.message.sampling and privacy.choice("sampling", "NONE") == "POISSON":
        privacy.ignore(
            ["sampling"], "the operator would know who was drawn, so secure_aggregation counts on none"
        )
    return _key(privacy[FIELD])


def _key(block: Section) -> str:
    from task_builder.runtime.secure.keys import sealing_key  # It imports `cryptography`.

    help = "give the keyholder.pub that the keyholder made with `build_task keyholder init`"
    if not (written := block.require(_KEY, help)):
        return ""
    if KEY_IN_HEX.fullmatch(written):
        return written
    if not (path := local_path(block, _KEY, written, "it")):
        return ""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE)
    except (OSError, ValueError) as failure:
        block.error(_KEY, f"is {quoted(written)}, which cannot be read: {failure.args[-1]}", help)
        return ""
    if b"PRIVATE KEY" in data:
        block.error(_KEY, "has a private key, which only the keyholder may have", help)
    elif not (key := sealing_key(data)):
        block.error(_KEY, "does not have exactly one public X25519 key in PEM", help)
    else:
        block.message.keyholder_key = key.public_bytes_raw().hex()  # The resolved spec needs no other file.
        return block.message.keyholder_key
    return ""
