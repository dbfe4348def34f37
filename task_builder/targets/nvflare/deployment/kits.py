"""NVFlare's startup kits, and the command that runs one."""

import json
import logging
import pathlib
import re
import sys
from collections.abc import Iterable
from typing import Any

from nvflare.lighter.constants import CtxKey
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.static_file import StaticFileBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provision import prepare_project
from nvflare.lighter.provisioner import Provisioner

from task_builder.runtime.files import write_private
from task_builder.support.diagnostics import InputError, TaskBuilderError, printable

_PROJECT = _ORGANIZATION = "task_builder"
CERTIFICATES = (
    f"{_PROJECT}/state/cert.json"  # In the folder of `provision`, with every key. It is used again.
)
_RESOURCES, _DEFAULTS = "resources.json", "resources.json.default"  # NVFlare reads the first that exists.
_AUTHORITY_DAYS = 3650  # A participant's certificate lasts 360.
_RIGHTS_AT_A_CLIENT = ("submit_job", "clone_job", "manage_job", "view", "operate", "byoc")


def provision(
    folder: pathlib.Path, server: str, port: int, clients: Iterable[str], admins: Iterable[str]
) -> pathlib.Path:
    """Returns the folder that has a kit for each participant, under its name."""
    clients = list(clients)
    participants: list[dict[str, Any]] = [
        {"name": server, "type": "server", "fed_learn_port": port},
        *({"name": name, "type": "admin", "role": "project_admin"} for name in admins),
        *({"name": name, "type": "client"} for name in clients),
    ]
    project = {
        "api_version": 3,
        "name": _PROJECT,
        "participants": [{**participant, "org": _ORGANIZATION} for participant in participants],
    }
    builders = [
        WorkspaceBuilder(),
        # With the default, http, a client drops any message over 4 MiB, such as a job with a large model.
        StaticFileBuilder(config_folder="config", scheme="tcp"),
        CertBuilder(_AUTHORITY_DAYS),
    ]
    provisioner = Provisioner(str(folder), builders)
    outcome = provisioner.provision(prepare_project(project), logger=logging.getLogger(__name__))
    if outcome.get(CtxKey.BUILD_ERROR):
        raise TaskBuilderError.of(f"NVFlare could not write its startup kits to {folder}")
    kits = pathlib.Path(outcome[CtxKey.CURRENT_PROD_DIR])
    _configure_server(kits / server / "local")
    for name in clients:
        _configure_client(kits / name / "local")
    return kits


def _configure_server(local: pathlib.Path) -> None:
    """By default it runs four jobs, tries a waiting one every ten minutes, and lists a dead client for as long."""
    resources = json.loads((local / _DEFAULTS).read_bytes())
    resources["servers"][0] |= {"max_num_clients": 1000, "heart_beat_timeout": 60}
    _arguments(resources, "job_scheduler").update(
        max_jobs=64, max_schedule_count=500, min_schedule_interval=2, max_schedule_interval=10
    )
    _write(local / _DEFAULTS, resources)


def place_stores(kit: pathlib.Path, folder: pathlib.Path) -> None:
    """Of a server's jobs. NVFlare takes only absolute paths, and by default one that all on a machine share."""
    own = kit / "local" / _RESOURCES
    resources = json.loads((own if own.exists() else own.with_name(_DEFAULTS)).read_bytes())
    resources["snapshot_persistor"]["args"]["storage"]["args"]["root_dir"] = str(
        folder.resolve() / "snapshots"
    )
    _arguments(resources, "job_manager")["uri_root"] = str(folder.resolve() / "jobs")
    _write(own, resources)


def _arguments(resources: dict[str, Any], component: str) -> dict[str, Any]:
    return next(each["args"] for each in resources["components"] if each["id"] == component)


def _configure_client(local: pathlib.Path) -> None:
    """By default it streams its errors to the server, whose admins may also read its files."""
    resources = json.loads((local / _DEFAULTS).read_bytes())
    resources["components"] = [each for each in resources["components"] if each["id"] != "site_log_streamer"]
    _write(local / _DEFAULTS, resources | {"allow_log_streaming": False})
    rights = dict.fromkeys(_RIGHTS_AT_A_CLIENT, "any") | {"shell_commands": "none"}
    _write(local / "authorization.json", {"format_version": "1.0", "permissions": {"project_admin": rights}})


def _write(path: pathlib.Path, content: object) -> None:
    write_private(path, json.dumps(content, indent=2).encode() + b"\n")


def nvflare_command(kit: pathlib.Path) -> list[str]:
    """What the kit's start.sh runs. That script takes `python3` from the path, and quits after five restarts."""
    require_plain_path(str(kit), "choose another folder")
    require_plain_path(sys.executable, "install task_builder in an environment with another path")
    kind, settings = "server", ["secure_train=true", f"org={_ORGANIZATION}", "config_folder=config"]
    if (client := kit / "startup/fed_client.json").exists():
        kind, name = "client", json.loads(client.read_bytes())["client"]["fqsn"]
        settings += [f"uid={name}", "heart_beat_interval=2"]  # A heartbeat finds a restarted server.
    module = f"nvflare.private.fed.app.{kind}.{kind}_train"
    return [sys.executable, "-u", "-m", module, "-m", str(kit), "-s", f"fed_{kind}.json", "--set", *settings]


def require_plain_path(path: str, help: str) -> None:
    """NVFlare joins a job's command with spaces and splits it again, and fills in braces in its settings."""
    if found := re.search(r"""[\s'"\\{}]""", path):
        raise InputError.of(f"NVFlare cannot run from {printable(path)}, which has {found[0]!r} in it", help)
