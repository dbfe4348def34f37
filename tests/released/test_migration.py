"""A ledger of format 2 becomes an SQLite one, whenever its job is killed."""

import contextlib
import itertools
import json
import os
import signal
import sqlite3
import subprocess
import sys

from task_builder.runtime.server.ledger_file import LedgerFile, read_summary

# Dies just before its n-th call into the operating system or SQLite.
KILLED = """
import os, pathlib, signal, sys
from task_builder.runtime.server import ledger_file

folder, left = pathlib.Path(sys.argv[1]), int(sys.argv[2])

def count(frame, event, function):
    global left
    if event == "c_call" and function.__name__ in ("replace", "fsync", "executemany", "commit", "rmdir"):
        if not (left := left - 1):
            os.kill(os.getpid(), signal.SIGKILL)

summary = ledger_file.read_summary(folder)
sys.setprofile(count)
ledger_file.make_current(folder, summary)
"""
# Dies in the middle of a commit that is too large for SQLite's cache, so that part of it is in the file.
HALF_COMMITTED = """
import dataclasses, os, pathlib, signal, sys
from task_builder.runtime.server import ledger_file

def names():
    yield from map(str, range(300_000))
    os.kill(os.getpid(), signal.SIGKILL)

file = ledger_file.LedgerFile(pathlib.Path(sys.argv[1]))
file.commit(dataclasses.replace(file.summary(), rounds_done=4), trained=names())
"""


def run(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(os.fspath, arguments)], timeout=120).returncode


def test_a_kill_at_any_step_leaves_the_old_ledger_or_the_new_one(second_release):
    (folder,) = (second_release / "nvflare_server/exact").iterdir()
    old = json.loads((folder / "ledger.json").read_text())
    for step in itertools.count(1):
        assert run(KILLED, folder, str(step)) == -signal.SIGKILL
        summary = read_summary(folder)
        assert (summary.rounds_done, summary.checkpoint_sha256) == (3, old["checkpoint_sha256"])
        if summary.format_version == 3:
            break
        assert json.loads((folder / "ledger.json").read_text()) == old
    assert step > 5

    assert run(HALF_COMMITTED, folder) == -signal.SIGKILL and (folder / "ledger.sqlite-journal").exists()
    assert read_summary(folder) == summary
    with contextlib.closing(LedgerFile(folder)) as file:
        attendance = file.attendance(list(old["sites"]))
        assert attendance.joined.tolist() == [each["count"] for each in old["sites"].values()]
        assert attendance.last_round.tolist() == [each["last_round"] + 1 for each in old["sites"].values()]
    with contextlib.closing(sqlite3.connect(folder / "ledger.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM training").fetchone() == (len(old["sites"]),)
