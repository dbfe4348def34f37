"""Every file of a deployment. Its keys are kept in one folder that goes to no machine, and used again by each run."""

import json
import pathlib
import tempfile
from collections.abc import Callable, Iterator

import jinja2

from task_builder.runtime.files import write_private
from task_builder.support import certificates
from task_builder.support.diagnostics import InputError
from task_builder.targets.nvflare.carried_code import code_for
from task_builder.targets.nvflare.deployment import kits
from task_builder.targets.nvflare.deployment.folder import has_written
from task_builder.targets.nvflare.deployment.sign_in import SignIn
from task_builder.targets.nvflare.deployment.topology import (
    ADMIN,
    AUTHORITY,
    BALANCER,
    CODE,
    KIT,
    Machine,
    Role,
    Topology,
)
from task_builder.targets.nvflare.job import settings

# In the authority's folder.
OWN_KEYS, OWN_CERTIFICATE, KEYHOLDER_CERTIFICATE = "sign_in_keys", "certificate.pem", "keyholder.crt"
_OPERATOR = "operator.pem"
_KITS, _TRIAL_KEY, _TRIAL_CERTIFICATE, _GATEWAYS = "kits.json", "trial_key.pem", "trial.pem", "gateways.pem"

PUBLIC_CERTIFICATE = f"{BALANCER}/certificate.crt"
RENEWAL_DAYS = 60
_TRIAL_AUDIENCE = "trial"
_GATEWAY_NAME = "gateway.invalid"  # In the certificate by which the load balancer knows any leaf.
_ADMINS = {"admin@deployment.invalid": ADMIN, "watch@deployment.invalid": f"{Role.ROOT}/{ADMIN}"}
_SERVICES = "targets/nvflare/deployment/services.py"

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(pathlib.Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_templates.filters["toml"] = lambda value: json.dumps(value, ensure_ascii=False)


def require_authority(folder: pathlib.Path) -> None:
    """A new one would replace every key, and its kits would not connect to the machines that are running."""
    kept, help = folder / AUTHORITY / _KITS, f"put the folder {AUTHORITY} back, or choose another --output"
    try:
        json.loads(kept.read_bytes())["root_pri_key"]
    except FileNotFoundError:
        if has_written(folder):
            raise InputError.of("the deployment's private keys are missing", help, at=kept) from None
    except (ValueError, KeyError, TypeError):
        raise InputError.of("this file is damaged", help, at=kept) from None


class Contents:
    def __init__(self, folder: pathlib.Path, topology: Topology, *, renew: bool) -> None:
        self._authority, self._topology, self._renew = folder / AUTHORITY, topology, renew

    def sign_in(self) -> SignIn:
        return SignIn(
            self._topology.audience or _TRIAL_AUDIENCE, self._kept(_TRIAL_KEY, certificates.new_key)
        )

    def files(self) -> dict[str, bytes]:
        """By their paths in the deployment's folder."""
        files, code = dict(self._kits()), code_for([_SERVICES])
        for machine in self._topology.machines():
            files |= {f"{machine.name}/{CODE}/task_builder/{name}": source for name, source in code.items()}
            files |= {f"{machine.name}/{name}": content for name, content in self._machine(machine)}
        if keyholder := self._topology.keyholder_machine:
            files |= self._keyholder(keyholder)
        return files | dict(self._balancer() if self._topology.leaves else ())

    def _kept(self, name: str, make: Callable[[], bytes], is_good: Callable[[bytes], bool] = bool) -> bytes:
        if not ((path := self._authority / name).exists() and is_good(path.read_bytes())):
            write_private(path, make())
        return path.read_bytes()

    def _lasts(self, certificate: bytes) -> bool:
        return not self._renew and certificates.days_left(certificate) > RENEWAL_DAYS

    def _kits(self) -> Iterator[tuple[str, bytes]]:
        topology, kept = self._topology, self._authority / _KITS
        clients = {machine.name: f"{machine.name}/{KIT}" for machine in topology.machines()[1:]}
        with tempfile.TemporaryDirectory() as scratch:
            state = pathlib.Path(scratch, kits.CERTIFICATES)
            if kept.exists():  # NVFlare issues a new certificate to a participant that it has none for.
                known = json.loads(kept.read_bytes()).items()
                lasting = {
                    n: each
                    for n, each in known
                    if isinstance(each, str) or self._lasts(each["cert"].encode())
                }
                state.parent.mkdir(parents=True)
                state.write_text(json.dumps(lasting))
            made = kits.provision(pathlib.Path(scratch), topology.root, topology.root_port, clients, _ADMINS)
            write_private(kept, state.read_bytes())
            for participant, place in {topology.root: f"{Role.ROOT}/{KIT}", **clients, **_ADMINS}.items():
                for path in sorted((made / participant).rglob("*")):
                    if path.is_file():
                        yield f"{place}/{path.relative_to(made / participant).as_posix()}", path.read_bytes()

    def _machine(self, machine: Machine) -> Iterator[tuple[str, bytes]]:
        topology, local = self._topology, f"{KIT}/local"
        audience = topology.audience or (None if topology.has_own_key else _TRIAL_AUDIENCE)
        yield (
            f"{KIT}/{settings.FILE}",
            self._rendered(f"{machine.role}.toml", machine=machine, audience=audience),
        )
        yield "requirements.txt", self._rendered("requirements.txt", machine=machine)
        yield from self._services(machine, installed="requirements.txt")
        if machine.role is not Role.LEAF:
            return
        if not topology.key_url:
            own = self._authority / OWN_KEYS
            yield (
                f"{local}/{OWN_KEYS}",
                own.read_bytes() if topology.has_own_key else self.sign_in().public_key,
            )
        if not topology.is_one_machine:
            yield f"{local}/gateway.pem", self._gateways()

    def _services(self, machine: Machine, *, installed: str) -> Iterator[tuple[str, bytes]]:
        for name in ("run", "install", "Dockerfile", "compose.yaml"):
            yield name, self._rendered(name, machine=machine)
        yield ".dockerignore", f"*\n!{installed}\n".encode()
        for service in machine.services:
            command = f"/bin/sh /srv/task_builder/{machine.name}/run {service}"
            yield self._unit(machine.name, service, command)

    def _keyholder(self, machine: Machine) -> Iterator[tuple[str, bytes]]:
        """Its folder has none of our code, which the keyholder must not take from the operator."""
        operator = self._kept(_OPERATOR, lambda: certificates.self_signed("operator.invalid", 3650))
        local = f"{Role.ROOT}/{KIT}/local"
        yield f"{local}/{_OPERATOR}", operator
        yield f"{local}/{KEYHOLDER_CERTIFICATE}", (self._authority / KEYHOLDER_CERTIFICATE).read_bytes()
        yield f"{machine.name}/operator.crt", certificates.public_part(operator)
        for name, content in self._services(machine, installed="*.whl"):
            yield f"{machine.name}/{name}", content

    def _gateways(self) -> bytes:
        return self._kept(_GATEWAYS, lambda: certificates.self_signed(_GATEWAY_NAME, 3650))

    def _balancer(self) -> Iterator[tuple[str, bytes]]:
        host = self._topology.host
        if self._topology.has_own_certificate:
            certificate = (self._authority / OWN_CERTIFICATE).read_bytes()
        else:
            certificate = self._kept(
                _TRIAL_CERTIFICATE,
                lambda: certificates.self_signed(host, 360),
                lambda found: self._lasts(found) and certificates.is_for(found, host),
            )
        yield f"{BALANCER}/certificate.pem", certificate
        yield PUBLIC_CERTIFICATE, certificates.public_part(certificate)
        yield (
            f"{ADMIN}/local/balancer.crt",
            certificates.public_part(certificate),
        )  # `status` warns before it ends.
        if not self._topology.is_one_machine:
            yield f"{BALANCER}/gateways.crt", certificates.public_part(self._gateways())
        leaves = self._topology.machines(Role.LEAF)
        yield (
            f"{BALANCER}/nginx.conf",
            self._rendered("nginx.conf", leaves=leaves, gateway_name=_GATEWAY_NAME),
        )
        for name in ("install", "compose.yaml"):
            yield f"{BALANCER}/{name}", self._rendered(name, machine=None)
        command = (
            f'/usr/bin/env nginx -p /srv/task_builder/{BALANCER} -c nginx.conf -e stderr -g "daemon off;"'
        )
        name, unit = self._unit(BALANCER, "nginx", command)
        yield f"{BALANCER}/{name}", unit

    def _unit(self, machine: str, service: str, command: str) -> tuple[str, bytes]:
        unit = self._rendered("service", name=machine, service=service, command=command)
        return f"systemd/task_builder-{machine}-{service}.service", unit

    def _rendered(self, template: str, **values: object) -> bytes:
        return _templates.get_template(f"{template}.jinja").render(topology=self._topology, **values).encode()
