"""Fetching a page's packages, with a script in npm's place."""

import base64
import dataclasses
import hashlib
import json
import os
import pathlib
import tarfile

import pytest

from task_builder.support import toolchain
from task_builder.support.diagnostics import TaskBuilderError
from task_builder.support.toolchain import browser


@pytest.fixture
def npm(tmp_path, monkeypatch):
    """The script, which gives a package of one file."""
    archive, script = tmp_path / f"litertjs-core-{browser.LITERT_VERSION}.tgz", tmp_path / "npm"
    (tmp_path / "index.js").write_text("export {};")
    with tarfile.open(archive, "w:gz") as contents:
        contents.add(tmp_path / "index.js", "package/dist/index.js")
    digest = base64.b64encode(hashlib.sha512(archive.read_bytes()).digest()).decode()
    script.write_text(f"#!/bin/sh\n/bin/cp {archive} .\n")
    script.chmod(0o700)
    package = dataclasses.replace(browser.PACKAGES[0], sha512=digest, files=("dist/index.js",))
    monkeypatch.setattr(browser, "PACKAGES", (package,))
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path / "cache"))
    monkeypatch.delenv(toolchain.NO_FETCH_VARIABLE, raising=False)
    return script


def test_the_version_that_is_served_is_the_one_that_is_type_checked():
    locked = json.loads((pathlib.Path(__file__).parents[1] / "package-lock.json").read_text())["packages"]
    assert not any("resolved" in entry for entry in locked.values())
    for package in browser.PACKAGES:
        entry = locked[f"node_modules/{package.name}"]
        assert (entry["version"], entry["integrity"]) == (package.version, f"sha512-{package.sha512}")


def test_it_is_fetched_again_only_if_a_file_has_gone(npm):
    browser.browser_files()["/litertjs/core/dist/index.js"].unlink()
    files = browser.browser_files()
    assert files["/litertjs/core/dist/index.js"].read_text() == "export {};"
    npm.unlink()
    assert browser.browser_files() == files


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda npm: npm.unlink(), "(?s)npm.* is not on PATH.*install Node.js"),
        (lambda npm: npm.write_text("#!/bin/sh\necho offline >&2; exit 1"), r"could not fetch .*\s+offline"),
        (lambda npm: next(npm.parent.glob("*.tgz")).write_text("other"), "has the wrong hash"),
        (lambda npm: npm.with_name("cache").write_text("a file"), "XDG_CACHE_HOME"),
    ],
)
def test_a_failed_fetch_names_its_cause_and_leaves_nothing(npm, spoil, message):
    spoil(npm)
    with pytest.raises(TaskBuilderError, match=message):
        browser.browser_files()
    assert not list(npm.parent.glob("cache/*/*"))


def test_the_variable_forbids_fetching(npm, monkeypatch):
    monkeypatch.setenv(toolchain.NO_FETCH_VARIABLE, "1")
    with pytest.raises(TaskBuilderError, match="forbids fetching"):
        browser.browser_files()
