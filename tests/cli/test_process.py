"""What the command does as a process: what it imports, opens and leaves behind."""

import os
import pathlib
import signal
import subprocess
import sys

import psutil
import pytest
from google.protobuf import text_format

import task_builder
from tests import builds

pytestmark = pytest.mark.slow
COMMAND = pathlib.Path(sys.executable).with_name("build_task")


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    builds.linear_model().save(folder / "model.keras")
    config = builds.make_spec(
        privacy="noise_multiplier: 0 sampling: UNKNOWN", more='model { path: "model.keras" }'
    )
    (folder / "spec.textproto").write_text(text_format.MessageToString(config))
    return folder / "spec.textproto"


def start(*arguments, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return psutil.Popen([COMMAND, *arguments], **pipes, env=os.environ | environment, start_new_session=True)


def survivors(leader):
    def in_session(process):
        try:
            return os.getsid(process.pid) == leader.pid and process.status() != psutil.STATUS_ZOMBIE
        except (ProcessLookupError, psutil.Error):
            return False

    return psutil.wait_procs(
        [process for process in psutil.process_iter() if in_session(process)], timeout=5
    )[1]


def imports_of(*arguments):
    program = f"""
import sys
from task_builder import cli
status = cli.run({list(map(str, arguments))})
print(status, *{{name.partition(".")[0] for name in sys.modules}})
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, encoding="utf-8", check=True
    )
    status, *modules = result.stdout.splitlines()[-1].split()
    return int(status), set(modules)


def test_check_imports_no_tensorflow(spec):
    status, modules = imports_of("check", "--config", spec)
    assert status == 0
    assert not {"tensorflow", "tensorflow_federated", "keras"} & modules


def test_help_and_a_syntax_error_do_not_even_import_numpy(tmp_path):
    (tmp_path / "bad.textproto").write_text("policies {")
    for arguments, expected in ((["--help"], 0), (["--config", tmp_path / "bad.textproto"], 2)):
        status, modules = imports_of(*arguments)
        assert (status, "numpy" in modules) == (expected, False)


def test_greek_letters_survive_an_ascii_locale(spec):
    process = start("check", "--config", spec, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert "ε" in process.communicate(timeout=120)[0]
    assert process.returncode == 0


def test_a_build_is_quiet_listens_nowhere_and_leaves_no_process(spec, tmp_path):
    process = start("--config", spec, "--output_dir", tmp_path / "bundle")
    while True:
        try:
            out, err = process.communicate(timeout=0.05)
            break
        except subprocess.TimeoutExpired:
            for member in [process, *process.children(recursive=True)]:
                try:
                    assert [c for c in member.net_connections() if c.status == psutil.CONN_LISTEN] == []
                except psutil.Error:
                    continue
    assert process.returncode == 0, err
    assert str(tmp_path / "bundle") in out
    assert "tensorflow/" not in err
    assert "INFO" not in out + err
    assert survivors(process) == []


@pytest.mark.parametrize(
    ("number", "stage"),
    [(signal.SIGINT, "Loading TensorFlow"), (signal.SIGINT, "Compiling"), (signal.SIGKILL, "Compiling")],
    ids=["ctrl-c-early", "ctrl-c-late", "kill-9"],
)
def test_a_stopped_build_leaves_the_earlier_bundle(spec, number, stage, tmp_path):
    earlier = task_builder.build(spec, task_builder.Options(targets=["tff"]), output_dir=tmp_path / "bundle")
    process = start("--config", spec, "--output_dir", earlier.path)
    assert any(line.startswith(stage) for line in process.stderr)
    process.send_signal(number)
    out, err = process.communicate(timeout=120)
    assert task_builder.load_bundle(earlier.path) == earlier
    assert survivors(process) == []
    if number == signal.SIGINT:
        assert (process.returncode, out) == (1, "")
        assert err.splitlines()[-1] == "build_task: interrupted; any earlier bundle is intact"
        assert list(tmp_path.iterdir()) == [earlier.path]
