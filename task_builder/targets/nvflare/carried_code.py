"""The part of this package that a job or a server carries with it, so that it need not be installed there."""

import ast
import pathlib
from collections.abc import Iterable, Iterator

_ROOT = pathlib.Path(__file__).parents[2]


def code_for(modules: Iterable[str]) -> dict[str, bytes]:
    """Those files and all that they import of ours, by their paths in the package."""
    files: dict[str, bytes] = {}
    waiting = [_ROOT / name for name in modules]
    while waiting:
        source = waiting.pop()
        if source.is_file() and (name := source.relative_to(_ROOT).as_posix()) not in files:
            files[name] = source.read_bytes()
            for imported in _imported(source, files[name]):
                waiting += [imported.with_suffix(".py"), imported / "__init__.py"]
    folders = {folder for name in files for folder in pathlib.PurePosixPath(name).parents}
    return {str(folder / "__init__.py"): b"" for folder in folders} | files


def _imported(source: pathlib.Path, code: bytes) -> Iterator[pathlib.Path]:
    """What each `from` import may name, wherever in the file it stands."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and (node.level or str(node.module).startswith(f"{_ROOT.name}.")):
            start = source.parents[node.level - 1] if node.level else _ROOT.parent
            module = start.joinpath(*(node.module or "").split("."))
            yield from (module, *(module / alias.name for alias in node.names))
