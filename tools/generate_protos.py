"""Writes task_builder/proto from protos/. With --check, fails if the committed code is stale."""

import argparse
import importlib.resources
import pathlib
import sys
import tempfile

from grpc_tools import protoc

ROOT = pathlib.Path(__file__).resolve().parent.parent
PACKAGE = pathlib.Path("task_builder", "proto")


def generate(folder: pathlib.Path) -> None:
    well_known_types = importlib.resources.files("grpc_tools") / "_proto"
    sources = sorted(str(path) for path in (ROOT / "protos").rglob("*.proto"))
    includes = [f"-I{ROOT / 'protos'}", f"-I{well_known_types}"]
    if protoc.main(["protoc", *includes, f"--python_out={folder}", f"--pyi_out={folder}", *sources]):
        sys.exit("protoc failed")


def generated_files(folder: pathlib.Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (folder / PACKAGE).glob("*_pb2.py*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        generate(ROOT)
        return
    with tempfile.TemporaryDirectory() as scratch:
        generate(pathlib.Path(scratch))
        if generated_files(pathlib.Path(scratch)) != generated_files(ROOT):
            sys.exit(f"{PACKAGE} is stale: run `make protos`")


if __name__ == "__main__":
    main()
