import subprocess
import sys

import psutil
import pytest

from task_builder import InputError
from task_builder.local.rehearse.cluster import Cluster
from task_builder.targets.nvflare.deployment import watchdog

# Starts a process that has a session of its own and loses its parent, prints its id, and then stays or leaves.
COMMAND = "setsid sh -c 'sleep 60 & echo $!'; sleep {}"


def keep(seconds):
    command = [sys.executable, "-P", watchdog.__file__, "sh", "-c", COMMAND.format(seconds)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_closing_the_input_kills_even_an_orphan_in_another_session():
    with keep(60) as process:
        orphan = int(process.stdout.readline())
        assert psutil.pid_exists(orphan)
        process.communicate(timeout=30)
    assert not psutil.pid_exists(orphan)


def test_the_end_of_the_command_kills_what_it_left():
    with keep(0) as process:
        orphan = int(process.stdout.readline())
        process.wait(timeout=30)
    assert not psutil.pid_exists(orphan)


@pytest.mark.parametrize("name", ["a b", "it's", "{site}"])
def test_a_folder_that_nvflare_would_misread_is_refused(tmp_path, name):

    with pytest.raises(InputError, match="NVFlare cannot run from"):
        Cluster(tmp_path / name, {}, {}, tmp_path / "logs")
    assert not list(tmp_path.iterdir())
