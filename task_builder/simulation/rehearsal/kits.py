"""Provisions the startup kits of an NVFlare whose server and clients all run on this machine."""

import json
import logging
import pathlib
from collections.abc import Iterable
from typing import Any

from nvflare.lighter.constants import CtxKey
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.signature import SignatureBuilder
from nvflare.lighter.impl.static_file import StaticFileBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provision import prepare_project
from nvflare.lighter.provisioner import Provisioner

from task_builder.diagnostics import TaskBuilderError, error

SERVER = "localhost"  # NVFlare binds a server of this name to loopback, and any other to every interface.
ADMIN = "admin@rehearsal.invalid"
ORGANIZATION = "rehearsal"


def provision(folder: pathlib.Path, clients: Iterable[str], port: int) -> pathlib.Path:
    """Returns the folder that has a kit for each participant, under its name."""
    participants: list[dict[str, Any]] = [
        {"name": SERVER, "type": "server", "fed_learn_port": port},
        {"name": ADMIN, "type": "admin", "role": "project_admin"},
        *({"name": name, "type": "client"} for name in clients),
    ]
    project = {
        "api_version": 3,
        "name": "kits",
        "participants": [{**participant, "org": ORGANIZATION} for participant in participants],
    }
    builders = [
        WorkspaceBuilder(),
        # With the default, http, a client drops any message over 4 MiB, such as a job with a large model.
        StaticFileBuilder(config_folder="config", scheme="tcp"),
        CertBuilder(),
        SignatureBuilder(),
    ]
    provisioner = Provisioner(str(folder), builders)
    outcome = provisioner.provision(prepare_project(project), logger=logging.getLogger(__name__))
    if outcome.get(CtxKey.BUILD_ERROR):
        raise TaskBuilderError(error(f"NVFlare could not write its startup kits to {folder}"))
    kits = pathlib.Path(outcome[CtxKey.CURRENT_PROD_DIR])
    _move_stores(kits / SERVER / "local", folder)
    return kits


def _move_stores(settings: pathlib.Path, folder: pathlib.Path) -> None:
    """By default, every server on a machine keeps its jobs in the same temporary folder."""
    resources = json.loads((settings / "resources.json.default").read_bytes())
    resources["snapshot_persistor"]["args"]["storage"]["args"]["root_dir"] = str(folder / "snapshots")
    components = {component["id"]: component for component in resources["components"]}
    components["job_manager"]["args"]["uri_root"] = str(folder / "jobs")
    (settings / "resources.json").write_text(json.dumps(resources, indent=2), encoding="utf-8")
