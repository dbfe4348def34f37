"""`deploy`: writes a deployment, or adds to one."""

import contextlib
import dataclasses
import importlib.util
import os
import pathlib
import threading
from collections.abc import Callable, Iterator

from task_builder.api.deploy.keys import keyholder_certificate, own_certificate, sign_in_keys
from task_builder.api.deploy.options import DeployOptions, topology_of
from task_builder.api.deploy.summary import changes, first_steps
from task_builder.runtime.files import locked, write_private
from task_builder.support import certificates
from task_builder.support.diagnostics import Diagnostic, InputError, TaskBuilderError, printable, warning
from task_builder.support.disk import explaining_full_disk
from task_builder.support.user_files import PathLike, check_outside_bundles, user_path
from task_builder.targets.nvflare.deployment.folder import DESCRIPTION, describe, read_topology, write_files
from task_builder.targets.nvflare.deployment.topology import ADMIN, AUTHORITY, Role

_TOKENS = "trial_tokens.txt"


@dataclasses.dataclass(frozen=True)
class Deployment:
    folder: pathlib.Path
    admin_kit: pathlib.Path  # For `upload`, `status` and `stop`.
    url: str | None  # The load balancer's, for devices.
    leaf_urls: tuple[str, ...]  # On one machine, devices can use any of these without the load balancer.
    certificate: pathlib.Path | None  # The load balancer's, for a trial's devices to trust.
    tokens: pathlib.Path | None  # One on each line.
    changed: tuple[str, ...]  # The files that this call wrote, within the folder.
    warnings: tuple[Diagnostic, ...]
    summary: str

    def run(self, notify: Callable[[str], None] | None = None, stop: threading.Event | None = None) -> None:
        """Runs every service of a deployment for one machine, and restarts each, until `stop` is set."""
        from task_builder.targets.nvflare.deployment.supervisor import Supervisor

        if not read_topology(self.folder).is_one_machine:
            raise InputError.of(
                "this deployment is for several machines", "run each folder's install on its own"
            )
        with _locked(self.folder / ".running", "this deployment is already running"):
            Supervisor(self.folder, notify or (lambda news: None)).run(stop or threading.Event())


def deploy(output: PathLike, options: DeployOptions | None = None) -> Deployment:
    """Writes a deployment, or adds to the one that is there. It removes nothing, and replaces no edited file.

    Raises:
      InputError: The folder or the options are at fault. Nothing was changed.
    """
    options, folder = options or DeployOptions(), user_path(output)
    if not all(map(importlib.util.find_spec, ("nvflare", "prometheus_client"))):
        raise TaskBuilderError.of(
            "deploy needs NVFlare", 'pip install "nvflare>=2.9,<2.10" prometheus-client'
        )
    from task_builder.targets.nvflare.deployment import contents, kits

    check_outside_bundles(folder.resolve(), output, "--output")
    is_new = not (folder / DESCRIPTION).exists()
    if is_new and os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError.of("this is neither empty nor a deployment", "choose another --output", at=folder)
    topology = topology_of(None if is_new else read_topology(folder), options)
    if topology.is_one_machine:
        kits.require_plain_path(str(folder.absolute()), "choose another --output")
    given = {
        contents.OWN_KEYS: sign_in_keys(options),
        contents.OWN_CERTIFICATE: own_certificate(options, topology),
        contents.KEYHOLDER_CERTIFICATE: keyholder_certificate(options),
    }

    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        with _locked(folder, "another deploy is writing this folder"):
            if is_new:
                describe(folder, topology, {})
            contents.require_authority(folder)
            (folder / AUTHORITY).mkdir(mode=0o700, exist_ok=True)
            for name, content in given.items():
                if content:
                    write_private(folder / AUTHORITY / name, content)
            made = contents.Contents(folder, topology, renew=options.renew)
            changed, edited = write_files(folder, topology, files := made.files())
            if options.tokens:
                sign_in = made.sign_in()
                tokens = (f"{sign_in.token(f'trial-{number + 1}')}\n" for number in range(options.tokens))
                write_private(folder / _TOKENS, "".join(tokens).encode())

    warnings = [
        warning(f"{folder / name} was edited, so it was kept", f"compare it with {name}.new")
        for name in edited
    ]
    if public := files.get(contents.PUBLIC_CERTIFICATE):
        if (days := certificates.days_left(public)) < contents.RENEWAL_DAYS / 2:
            warnings.append(
                warning(f"the load balancer's certificate ends in {days:.0f} days", "give a new one")
            )
        if not certificates.is_for(public, topology.host):
            warnings.append(
                warning(f"the load balancer's certificate is not for {topology.host}", "give a new one")
            )
    leaves = topology.machines(Role.LEAF) if topology.is_one_machine else ()
    deployment = Deployment(
        folder=folder,
        admin_kit=folder / ADMIN,
        url=topology.url if public else None,
        leaf_urls=tuple(f"http://{leaf.host}:{leaf.port}" for leaf in leaves),
        certificate=folder / contents.PUBLIC_CERTIFICATE if public else None,
        tokens=folder / _TOKENS if (folder / _TOKENS).exists() and not topology.has_own_key else None,
        changed=tuple(changed),
        warnings=tuple(warnings),
        summary="",
    )
    lines = first_steps(deployment, topology) if is_new else changes(deployment, topology)
    return dataclasses.replace(deployment, summary="\n".join(map(printable, lines)))


@contextlib.contextmanager
def _locked(path: pathlib.Path, refusal: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(path))
        except BlockingIOError:
            raise InputError.of(refusal, at=path if path.is_dir() else path.parent) from None
        yield


@contextlib.contextmanager
def _explained(folder: pathlib.Path) -> Iterator[None]:
    try:
        with explaining_full_disk(folder):
            yield
    except OSError as failure:
        place = failure.filename or folder
        raise TaskBuilderError.of(
            f"cannot write the deployment: {failure.strerror}", at=pathlib.Path(place)
        ) from None
