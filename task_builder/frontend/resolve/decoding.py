"""What is said of a spec that was not saved as Unicode."""

from task_builder.diagnostics.wording import quoted
from task_builder.frontend.resolve.section import Section
from task_builder.frontend.spec.schema import blocks, is_repeated
from task_builder.runtime.text_encoding import is_misread_utf8, is_unicode


def check_decoding(root: Section) -> None:
    source = root.findings.spec.source
    if source is None or is_unicode(source.encoding):
        return
    affected = [
        (Section(block, path, root.findings), field.name, text)
        for path, block in blocks(root.message)
        for field, value in block.ListFields()
        for text in (value if is_repeated(field) else [value])
        if isinstance(text, str) and not text.isascii()
    ]
    for section, name, text in affected:
        if is_misread_utf8(text, source.encoding):
            message = f"has {quoted(text)}, which is UTF-8 in a file that mixes two encodings"
            section.error(name, message, "save all of the spec as UTF-8")
    for section, name, text in affected[:1]:
        message = f"has {quoted(text)}: the spec is not Unicode, so it was read as {source.encoding}"
        section.warn(name, message, "if that is not what you wrote, save the spec as UTF-8")
