import ctypes
import errno
import os
import signal
import subprocess
import sys

import pytest

from task_builder import InputError, TaskBuilderError
from task_builder.bundle.manifest import FORMAT_VERSION, Manifest, hash_files
from task_builder.bundle.writing import staged_bundle
from task_builder.runtime import files
from task_builder.support.disk import explaining_full_disk


def write_bundle(path, text):
    with staged_bundle(path) as folder:
        (folder / "file").write_text(text)
        (folder / "manifest.json").write_text(Manifest(FORMAT_VERSION, {}, {}, hash_files(folder)).to_json())


@pytest.fixture
def bundle(tmp_path):
    write_bundle(tmp_path / "out" / "b[1]", "old")
    return tmp_path / "out" / "b[1]"


def assert_holds(bundle, text):
    assert (bundle / "file").read_text() == text
    assert list(bundle.parent.iterdir()) == [bundle]


def test_a_bundle_is_replaced(bundle):
    (bundle / ".DS_Store").touch()
    write_bundle(bundle, "new")
    assert_holds(bundle, "new")


def test_a_bundle_is_replaced_where_folders_cannot_be_exchanged(bundle, monkeypatch):
    monkeypatch.setattr(
        files, "_RENAME_EXCHANGE", 1 << 20
    )  # The kernel refuses it, as NFS does the real flag.
    write_bundle(bundle, "new")
    assert_holds(bundle, "new")


def test_a_link_to_a_bundle_stays_a_link(bundle, tmp_path):
    (tmp_path / "latest").symlink_to(bundle)
    write_bundle(tmp_path / "latest", "new")
    assert (tmp_path / "latest").is_symlink()
    assert_holds(bundle, "new")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_a_failed_build_leaves_the_earlier_bundle(bundle, failure):
    with pytest.raises(failure), staged_bundle(bundle) as folder:
        (folder / "file").write_text("half")
        raise failure
    assert_holds(bundle, "old")


@pytest.mark.parametrize("use", [open, ctypes.CDLL])
def test_a_failure_about_another_file_names_that_file(bundle, tmp_path, use):
    with pytest.raises(TaskBuilderError) as failure, staged_bundle(bundle):
        use(str(tmp_path / "missing.so"))
    assert str(tmp_path / "missing.so") in str(failure.value)
    assert "--output_dir" not in str(failure.value)
    assert_holds(bundle, "old")


def test_a_failure_to_write_is_the_bundles(bundle):
    with pytest.raises(InputError, match="cannot write the bundle: No such"), staged_bundle(bundle) as folder:
        (folder / "missing" / "file").touch()
    with pytest.raises(InputError, match="cannot write the bundle: File too large"), staged_bundle(bundle):
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))


def test_a_full_disk_elsewhere_is_still_recognised(bundle, tmp_path):
    expected = pytest.raises(TaskBuilderError, match="the disk is full")
    with expected, explaining_full_disk(bundle), staged_bundle(bundle):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(tmp_path / "scratch"))


def test_the_next_build_clears_up_after_a_killed_one(bundle):
    program = """
import os, pathlib, sys
from task_builder.bundle.writing import staged_bundle
with staged_bundle(pathlib.Path(sys.argv[1])) as folder:
    (folder / "file").write_text("half")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program, bundle]).returncode == -signal.SIGKILL
    assert (bundle / "file").read_text() == "old"
    assert len(list(bundle.parent.iterdir())) == 2
    write_bundle(bundle, "new")
    assert_holds(bundle, "new")


def test_two_builds_at_once_leave_each_other_alone(bundle):
    with staged_bundle(bundle) as folder:
        (folder / "file").write_text("slow")
        write_bundle(bundle, "quick")
    assert_holds(bundle, "slow")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"thesis.tex": "..."}, "not a bundle"),
        ({"manifest.json": '{"name": "a web app"}'}, "is not a bundle's"),
        ({"manifest.json": '{"format_version": 99}'}, "format version 99"),
    ],
)
def test_another_folder_is_never_replaced(tmp_path, contents, message):
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        write_bundle(tmp_path, "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == contents


def test_a_file_that_the_user_put_in_a_bundle_is_not_lost(bundle):
    (bundle / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"would lose 'notes\.txt'"):
        write_bundle(bundle, "new")
    assert_holds(bundle, "old")


def test_the_working_directory_is_not_replaced(bundle, monkeypatch):
    monkeypatch.chdir(bundle)
    with pytest.raises(InputError, match="working directory"):
        write_bundle(bundle, "new")


@pytest.mark.parametrize("below", ["", "deeper"])
def test_a_file_in_the_way(tmp_path, below):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InputError, match=r"is a file|cannot write the bundle"):
        write_bundle(tmp_path / "file" / below, "new")
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_an_unwritable_folder(bundle):
    bundle.parent.chmod(0o555)
    with pytest.raises(InputError, match="Permission denied"):
        write_bundle(bundle, "new")
    bundle.parent.chmod(0o755)
    assert_holds(bundle, "old")
