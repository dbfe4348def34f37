"""`deploy`: what may be asked for, and what the operator is told to do next."""

import contextlib
import dataclasses
import importlib.util
import ipaddress
import json
import os
import pathlib
import re
import ssl
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from task_builder.runtime.files import locked, write_private
from task_builder.runtime.secure.keys import sealing_key
from task_builder.runtime.server.errors import JobError
from task_builder.support import certificates
from task_builder.support.diagnostics import (
    Diagnostic,
    InputError,
    TaskBuilderError,
    first_few,
    printable,
    quoted,
    warning,
)
from task_builder.support.disk import explaining_full_disk
from task_builder.support.user_files import PathLike, check_outside_bundles, user_path
from task_builder.targets.nvflare.deployment.folder import DESCRIPTION, describe, read_topology, write_files
from task_builder.targets.nvflare.deployment.topology import (
    ADMIN,
    AUTHORITY,
    BALANCER,
    KIT,
    LOCALHOST,
    LOOPBACK,
    Role,
    Topology,
)
from task_builder.targets.nvflare.job import settings

_TOKENS = "trial_tokens.txt"
_MOST_TOKENS, _MOST_CLIENTS = 1_000_000, 999
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_HOST = re.compile(rf"{_LABEL}(\.{_LABEL})*")
_LONGEST_ROOT = 64  # A certificate's common name.
_SITE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_RESERVED = (Role.ROOT.value, ADMIN, AUTHORITY, BALANCER, "server", LOCALHOST)
_LARGEST_PEM = 1 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeployOptions:
    """Each has the meaning of `build_task deploy`'s flag of the same name. One that is unset stays as it was."""

    root: str | None = None
    leaves: int | Sequence[str] = ()
    sites: Sequence[str] = ()
    host: str | None = None
    port: int | None = None
    root_port: int | None = None
    leaf_port: int | None = None
    certificate: PathLike | None = None
    certificate_key: PathLike | None = None
    key: PathLike | None = None
    audience: str | None = None
    issuer: str | None = None
    origins: Sequence[str] = ()
    keyholder: str | None = None
    keyholder_key: PathLike | None = None
    keyholder_port: int | None = None
    tokens: int = 0
    renew: bool = False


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
    topology = _topology(None if is_new else read_topology(folder), options)
    if topology.is_one_machine:
        kits.require_plain_path(str(folder.absolute()), "choose another --output")
    given = {
        contents.OWN_KEYS: _sign_in_keys(options),
        contents.OWN_CERTIFICATE: _certificate(options, topology),
        contents.KEYHOLDER_CERTIFICATE: _keyholder_certificate(options),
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
    lines = _first_steps(deployment, topology) if is_new else _changes(deployment, topology)
    return dataclasses.replace(deployment, summary="\n".join(map(printable, lines)))


def _topology(before: Topology | None, options: DeployOptions) -> Topology:
    root = _host(options.root, "--root") if options.root else (before or Topology()).root
    if before and root != before.root:
        message = f"this deployment's root is {before.root}, and its kits are for that name"
        raise InputError.of(message, "leave --root out, or choose another --output")
    if len(root) > _LONGEST_ROOT:
        raise InputError.of(
            f"--root has over {_LONGEST_ROOT} characters, which NVFlare cannot put in a certificate"
        )
    before = before or Topology(root, port=8443 if root == LOCALHOST else 443)
    sites = tuple(dict.fromkeys([*before.sites, *map(_site, _listed(options.sites))]))
    try:
        stated: dict[str, Any] = {
            name: settings.checked(setting, value, f"--{name}")
            for name, setting in (
                ("audience", "edge_audience"),
                ("issuer", "edge_issuer"),
                ("origins", "edge_origins"),
            )
            if (value := getattr(options, name))
        }
        if key_url := "://" in str(options.key or "") and settings.checked("edge_key", options.key, "--key"):
            stated["key_url"] = key_url
    except JobError as failure:
        raise InputError.of(printable(str(failure))) from None
    if not all(text.isprintable() for name in stated for text in _listed(stated[name])):
        raise InputError.of("--key, --audience, --issuer and --origins take only printable characters")
    ports = {
        name: port
        for name in ("port", "root_port", "leaf_port", "keyholder_port")
        if (port := getattr(options, name)) is not None
    }
    topology = dataclasses.replace(
        before,
        leaves=_leaves(before, options.leaves, has_sites=bool(sites)),
        sites=sites,
        host=_host(options.host, "--host") if options.host else before.host,
        keyholder=_host(options.keyholder, "--keyholder") if options.keyholder else before.keyholder,
        has_own_key=before.has_own_key or bool(options.key),
        has_own_certificate=before.has_own_certificate or bool(options.certificate),
        key_url=stated.pop("key_url", None) if options.key else before.key_url,
        **stated | ports,
    )
    topology = dataclasses.replace(
        topology, origins=tuple(dict.fromkeys([*before.origins, *topology.origins]))
    )
    stated_of_keyholder = (options.keyholder, options.keyholder_key, options.keyholder_port)
    if not before.keyholder and any(stated_of_keyholder) and not all(stated_of_keyholder[:2]):
        raise InputError.of("a keyholder needs both --keyholder, its host, and --keyholder_key")
    _require_sound(topology, options)
    return topology


def _listed(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def _host(text: str, flag: str) -> str:
    if not _HOST.fullmatch(host := text.strip().lower()) or len(host) > 253:
        help = "give a host's name or IPv4 address, with no https:// and no port"
        raise InputError.of(f"{flag} cannot be {quoted(text)}", help)
    if host.rpartition(".")[2].isdecimal():
        try:
            ipaddress.IPv4Address(host)
        except ValueError as fault:
            raise InputError.of(f"{flag} cannot be {quoted(text)}", str(fault)) from None
    return LOCALHOST if flag == "--root" and host == LOOPBACK else host


def _site(name: str) -> str:
    if not _SITE.fullmatch(name) or name.lower() in _RESERVED:
        help = f"use up to 63 letters, digits, - and _, and none of {', '.join(_RESERVED)}"
        raise InputError.of(f"a site cannot be called {quoted(name)}", help)
    return name


def _leaves(before: Topology, asked: int | Sequence[str], *, has_sites: bool) -> tuple[str, ...]:
    if not isinstance(asked, int):
        if asked and before.is_one_machine:
            raise InputError.of(
                "--leaves names hosts, and the root is on localhost", "give --root, or a number of leaves"
            )
        hosts = dict.fromkeys(_host(host, "--leaves") for host in _listed(asked))
        leaves = (*before.leaves, *(host for host in hosts if host not in before.leaves))
        return leaves or ((LOOPBACK,) * 2 if before.is_one_machine and not has_sites else ())
    if not before.is_one_machine:
        raise InputError.of(
            "--leaves is a number, and the root has a machine of its own", "give each leaf's host"
        )
    if not max(len(before.leaves), 1) <= asked <= _MOST_CLIENTS:
        help = "deploy removes nothing" if before.leaves else ""
        raise InputError.of(
            f"--leaves must be from {max(len(before.leaves), 1)} to {_MOST_CLIENTS}, not {asked}", help
        )
    return (LOOPBACK,) * asked


def _require_sound(topology: Topology, options: DeployOptions) -> None:
    if bool(topology.leaves) == bool(topology.sites):
        help = "NVFlare sends a job to every client, so devices and sites each need a deployment of their own"
        raise InputError.of("a deployment has either --leaves or --sites", help)
    if len(topology.machines()) - 1 > _MOST_CLIENTS:
        raise InputError.of(f"a deployment has at most {_MOST_CLIENTS} leaves or sites")
    if topology.root in (machine.name for machine in topology.machines()[1:]):
        message = f"{topology.root} would name both the root and a leaf or site, which NVFlare refuses"
        raise InputError.of(message, "give --root in full, with its domain")
    for_devices = (
        "host",
        "port",
        "leaf_port",
        "certificate",
        "key",
        "audience",
        "issuer",
        "origins",
        "tokens",
        "keyholder",
    )
    if topology.sites and (unused := [name for name in for_devices if getattr(options, name)]):
        raise InputError.of(f"--{unused[0]} would be ignored: it is for devices", "leave it out")
    if topology.leaves and not topology.is_one_machine and topology.host == LOCALHOST:
        raise InputError.of(
            "devices need an address", "give --host, the name that leads to the load balancer"
        )
    used = [(topology.host, topology.port)] if topology.leaves else []
    used += [
        (each.host, port)
        for each in topology.machines()
        if each.port
        for port in (each.port, each.metrics_port)
    ]
    used += [(topology.keyholder, topology.keyholder_port)] if topology.keyholder else []
    used = [(LOCALHOST if host == LOOPBACK else host, port) for host, port in used]
    if topology.is_one_machine and topology.leaves:
        used[0] = (LOCALHOST, topology.port)
    if odd := [port for host, port in used if not 0 < port < 65536 or used.count((host, port)) > 1]:
        help = (
            "a machine's metrics are 1,000 above its port, and a machine's leaves count up from --leaf_port"
        )
        raise InputError.of(f"port {odd[0]} is out of range, or would be used twice", help)
    if topology.key_url and not topology.audience:
        message = "a sign-in service may sign for its other customers with the same keys"
        raise InputError.of(message, "give --audience, your app's id there")
    if not topology.has_own_key and topology.issuer:
        raise InputError.of("--issuer is of a sign-in service", "give its --key too")
    if options.tokens and topology.has_own_key:
        raise InputError.of(
            "this deployment takes only the tokens of your sign-in service", "leave --tokens out"
        )
    if not 0 <= options.tokens <= _MOST_TOKENS:
        raise InputError.of(f"--tokens must be from 1 to {_MOST_TOKENS:,}, not {options.tokens:,}")


def _read(path: PathLike, flag: str) -> bytes:
    try:
        with user_path(path).open("rb") as file:
            content = file.read(_LARGEST_PEM + 1)
    except OSError as failure:
        raise InputError.of(f"cannot read {flag}: {failure.strerror}", at=user_path(path)) from None
    if len(content) > _LARGEST_PEM:
        raise InputError.of(f"{flag} is over 1 MiB, which no key or certificate is", at=user_path(path))
    return content


def _sign_in_keys(options: DeployOptions) -> bytes | None:
    from task_builder.runtime.edge.tokens import Verifier

    if not options.key or "://" in str(options.key):
        return None
    content = _read(options.key, "--key")
    listed = _web_keys(content)
    if b"PRIVATE KEY" in content or any("d" in key for key in listed):
        message = "--key holds a private key, with which a leaf could make tokens"
        raise InputError.of(message, "give only the public one", at=user_path(options.key))
    try:
        Verifier(user_path(options.key))
    except JobError as failure:
        raise InputError.of(printable(str(failure))) from None
    # A symmetric key is a secret, and no leaf has a use for it.
    public = [key for key in listed if key.get("kty") != "oct"]
    return content if public == listed else json.dumps({"keys": public}, indent=2).encode()


def _web_keys(content: bytes) -> list[dict[str, Any]]:
    """Those of a JSON Web Key or Key Set. A file in any other form has none."""
    try:
        fields = json.loads(content)
        return [key for key in fields.get("keys", [fields]) if key.get("kty")]
    except (ValueError, TypeError, AttributeError, RecursionError):
        return []


def _certificate(options: DeployOptions, topology: Topology) -> bytes | None:
    if not options.certificate:
        if options.certificate_key:
            raise InputError.of("--certificate_key needs --certificate")
        return None
    files = ((options.certificate, "--certificate"), (options.certificate_key, "--certificate_key"))
    pem = b"".join(_read(path, flag).removeprefix(b"\xef\xbb\xbf") + b"\n" for path, flag in files if path)
    at = user_path(options.certificate)
    with tempfile.NamedTemporaryFile() as both:
        both.write(pem)
        both.flush()
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(both.name, password="")
        except ssl.SSLError:
            help = (
                "give a chain of certificates, and in --certificate_key the first one's key with no password"
            )
            raise InputError.of("this is not a certificate in PEM with its key", help, at=at) from None
    if not certificates.is_for(pem, topology.host):
        raise InputError.of(f"this certificate is not for {topology.host}", "give that name in --host", at=at)
    if certificates.days_left(pem) < 0:
        raise InputError.of("this certificate has expired", at=at)
    return pem


def _keyholder_certificate(options: DeployOptions) -> bytes | None:
    if not options.keyholder_key:
        return None
    content, at = _read(options.keyholder_key, "--keyholder_key"), user_path(options.keyholder_key)
    with contextlib.suppress(ValueError):
        if sealing_key(content):
            return certificates.public_part(content)
    help = "ask the keyholder for the keyholder.pub that `build_task keyholder init` wrote"
    raise InputError.of("this file lacks a keyholder's public keys or its certificate", help, at=at)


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


def _first_steps(deployment: Deployment, topology: Topology) -> Iterator[str]:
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


def _changes(deployment: Deployment, topology: Topology) -> Iterator[str]:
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


def _for_devices(deployment: Deployment, topology: Topology) -> Iterator[str]:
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
