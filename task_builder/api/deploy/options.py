"""What `deploy` may be asked for, and the topology that follows from it."""

import dataclasses
import ipaddress
import re
from collections.abc import Sequence
from typing import Any

from task_builder.runtime.server.errors import JobError
from task_builder.support.diagnostics import InputError, printable, quoted
from task_builder.support.user_files import PathLike
from task_builder.targets.nvflare.deployment.topology import (
    ADMIN,
    AUTHORITY,
    BALANCER,
    LOCALHOST,
    LOOPBACK,
    Role,
    Topology,
)
from task_builder.targets.nvflare.job import settings

_MOST_TOKENS, _MOST_CLIENTS = 1_000_000, 999
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_HOST = re.compile(rf"{_LABEL}(\.{_LABEL})*")
_LONGEST_ROOT = 64  # A certificate's common name.
_SITE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_RESERVED = (Role.ROOT.value, ADMIN, AUTHORITY, BALANCER, "server", LOCALHOST)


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


def topology_of(before: Topology | None, options: DeployOptions) -> Topology:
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
