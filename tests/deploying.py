"""Follows the first steps of docs/deploy.md, and then stops the task. test_manual.py runs this in its own network."""

import json
import os
import pathlib
import sys
import time
import urllib.request

import pytest

import task_builder
from tests.tutorial import ROOT, blocks, commands, in_background, run


def main():
    (_, steps), (_, device), *_ = blocks(ROOT / "docs/deploy.md")
    deploy, nginx, upload, (variable, *python) = commands(steps)
    pathlib.Path("device.py").write_text(device)
    os.environ.update([variable.split("=")], TASK_BUILDER_INVITING_TIMEOUT="1", PYTHONUNBUFFERED="1")
    servers, said = pathlib.Path("servers"), pathlib.Path("device.txt")
    with (
        in_background(deploy, servers / "root/state/watch.log", "watching"),
        in_background(nginx, servers / "balancer/nginx.pid"),
    ):
        run(*upload)
        app = ["sh", "-c", f"{sys.executable} {python[1]} > {said} && echo done >> {said}"]
        with in_background(app, said, "training 2 True"):
            # The one device has used up its rounds.
            while not (found := task_builder.server_status("servers/admin").tasks[0]).waits_for.startswith(
                "devices"
            ):
                time.sleep(1)
            assert (found.state, found.leaves, found.rounds_done) == ("running", ("leaf-1", "leaf-2"), 2)
            with urllib.request.urlopen("http://127.0.0.1:9340/metrics") as metrics:
                assert b'task_builder_task_served{population="my_task"} 1.0' in metrics.read()
            stop = ["stop", "out/my_task", "--nvflare", "servers/admin", "--format=json"]
            stopped = json.loads(run("build_task", *stop))
            assert stopped["rounds_done"] == 2 and said.read_text().endswith("done\n")
        assert task_builder.stop("out/my_task", "servers/admin").job_id == stopped["job_id"]
        with pytest.raises(task_builder.InputError, match="stopped for good"):
            task_builder.upload(
                "out/my_task", task_builder.UploadOptions(nvflare="servers/admin", allow_repeat=True)
            )
        found = task_builder.status("out/my_task", "servers/admin", output="model.npz")
        assert (found.job_id, found.state, found.rounds_done) == (stopped["job_id"], "stopped", 2)
    assert "submitted" not in (servers / "root/state/watch.log").read_text()


if __name__ == "__main__":
    main()
