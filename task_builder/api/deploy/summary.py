"""What `deploy` tells the operator to do next."""

import pathlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from task_builder.support.diagnostics import first_few
from task_builder.targets.nvflare.deployment.topology import ADMIN, AUTHORITY, BALANCER, KIT, Topology
from task_builder.targets.nvflare.job import settings

if TYPE_CHECKING:
    from task_builder.api.deploy import Deployment


def first_steps(deployment: "Deployment", topology: Topology) -> Iterator[str]:
    folder, names = deployment.folder, [machine.name for machine in topology.machines()]
    yield f"Wrote a deployment of {first_few(names)} to {folder}. It holds private keys."
    yield ""
    if topology.is_one_machine:
        yield f"Run it:        build_task deploy --output {folder} --run"
        if deployment.url:
            yield f"With TLS too:  nginx -p {folder.absolute() / BALANCER} -c nginx.conf -e stderr"
    else:
        folders = f"each machine's folder{f', and {BALANCER},' if deployment.url else ''}"
        yield f"Copy {folders} to /srv/task_builder/ on its machine, and keep {AUTHORITY} and {ADMIN} here."
        yield "There, run its ./install as root, or `docker compose up --detach`."
    if topology.sites:
        yield f"Each site's steward sets its budget and its data in SITE/{KIT}/{settings.FILE}."
    yield f"Upload a task: build_task upload BUNDLE --nvflare {deployment.admin_kit}"
    yield from _for_devices(deployment, topology)


def changes(deployment: "Deployment", topology: Topology) -> Iterator[str]:
    places: dict[str, set[str]] = {}
    for path in map(pathlib.PurePosixPath, deployment.changed):
        places.setdefault(path.parts[0], set()).add(
            "/".join(path.parts[1:3] if KIT in path.parts else path.parts[1:2])
        )
    yield f"Updated {deployment.folder}:" if places else f"The files of {deployment.folder} are up to date."
    yield from (f"  {place}: {', '.join(sorted(parts))}" for place, parts in places.items())
    if places:
        copy = "" if topology.is_one_machine else "Copy only those to their machines. "
        yield f"{copy}Restart the services of those that were there before, and reload nginx if {BALANCER} is listed."
    yield from _for_devices(deployment, topology)


def _for_devices(deployment: "Deployment", topology: Topology) -> Iterator[str]:
    if not deployment.url:
        return
    if keyholder := topology.keyholder_machine:
        yield f"Hand {deployment.folder / keyholder.name} to the keyholder. It has its service, and no private key."
    direct = f", or without nginx {deployment.leaf_urls[0]}" if deployment.leaf_urls else ""
    yield f"Devices join:  {deployment.url}{direct}"
    if not topology.has_own_certificate:
        yield f"The certificate is for a trial. A device must trust {deployment.certificate}; or give --certificate."
    if not topology.has_own_key:
        tokens = f"are in {deployment.tokens}" if deployment.tokens else "come from --tokens N"
        yield f"Tokens for a trial {tokens}. For your own sign-in service, give --key."
