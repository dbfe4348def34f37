"""A folder with one table for each client."""

import os
import pathlib
import re

from .errors import DataError, listed, reading
from .findings import Findings
from .folder import USUAL_STRAY
from .formats import KINDS, TABLE_SUFFIX

_LEFT_BY_PROGRAMS = re.compile(r"~\$|thumbs\.db$|desktop\.ini$|__MACOSX$|_(common_)?metadata$", re.IGNORECASE)


def table_files(folder: pathlib.Path, findings: Findings) -> dict[str, pathlib.Path]:
    """The tables, by their names without the ending. Whatever else might hold data draws a warning."""
    with reading(folder):
        visible = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    tables: dict[str, pathlib.Path] = {}
    passed_over = []
    for name in visible:
        is_table = TABLE_SUFFIX.search(name) and not os.path.isdir(folder / name)
        if _LEFT_BY_PROGRAMS.match(name) or (
            USUAL_STRAY.match(name) and (name.endswith(".txt") or not is_table)
        ):
            continue
        if not is_table:
            passed_over.append(name)
            continue
        client = os.fsencode(TABLE_SUFFIX.sub("", name)).decode(errors="backslashreplace")
        if (first := tables.setdefault(client, folder / name).name) != name:
            raise DataError(f"{folder}: {listed([first, name])} are the same client; remove or rename one")
    if not tables:
        raise DataError(
            f"{folder} has no TFRecord file and no table (its entries: {listed(visible)}); give the folder that "
            f"has one for each client, or the path of one file: {KINDS}"
        )
    if passed_over:
        findings.warn(
            "passed over",
            f"{folder}: {listed(passed_over)} are not read; save any client's data among them as CSV",
        )
    return tables
