"""A deployment's machines, and their services."""

import dataclasses
import enum
from collections.abc import Iterator

LOCALHOST, LOOPBACK = "localhost", "127.0.0.1"  # NVFlare binds a server of the first name to loopback.
ADMIN, BALANCER, AUTHORITY = "admin", "balancer", "authority"  # Folders beside the machines' own.
KIT, STATE, CODE = "kit", "state", "code"  # In a machine's folder. The root's also has an ADMIN, for `watch`.
_METRICS_OFFSET = 1000  # From a machine's port.


class Role(enum.StrEnum):
    ROOT = enum.auto()
    LEAF = enum.auto()
    SITE = enum.auto()
    KEYHOLDER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Machine:
    name: str  # Of its folder and, except for the root, to NVFlare.
    role: Role
    host: str = ""
    port: int = 0

    @property
    def services(self) -> tuple[str, ...]:
        return {
            Role.ROOT: ("nvflare", "watch"),
            Role.LEAF: ("nvflare", "gateway"),
            Role.SITE: ("nvflare",),
            Role.KEYHOLDER: ("serve",),
        }[self.role]

    @property
    def metrics_port(self) -> int:
        return self.port + _METRICS_OFFSET


@dataclasses.dataclass(frozen=True)
class Topology:
    """The flags of every `deploy` so far."""

    root: str = LOCALHOST
    leaves: tuple[str, ...] = ()  # Their hosts.
    sites: tuple[str, ...] = ()
    host: str = LOCALHOST
    port: int = 443
    root_port: int = 8002
    leaf_port: int = 8340
    key_url: str | None = None
    has_own_key: bool = False  # Or else the deployment issues the tokens, for a trial.
    has_own_certificate: bool = False
    audience: str | None = None
    issuer: str | None = None
    origins: tuple[str, ...] = ()
    keyholder: str | None = None  # Its host.
    keyholder_port: int = 8350

    @property
    def is_one_machine(self) -> bool:
        return self.root == LOCALHOST

    @property
    def url(self) -> str:
        return f"https://{self.host}" + ("" if self.port == 443 else f":{self.port}")

    @property
    def keyholder_machine(self) -> Machine | None:
        """Another party's, so it is not among the `machines`."""
        if not self.keyholder:
            return None
        return Machine(Role.KEYHOLDER.value, Role.KEYHOLDER, self.keyholder, self.keyholder_port)

    def machines(self, role: Role | None = None) -> list[Machine]:
        return [machine for machine in self._machines() if role in (None, machine.role)]

    def _machines(self) -> Iterator[Machine]:
        yield Machine(Role.ROOT.value, Role.ROOT, self.root, self.root_port)
        for index, host in enumerate(self.leaves):
            yield Machine(
                f"leaf-{index + 1}", Role.LEAF, host, self.leaf_port + self.leaves[:index].count(host)
            )
        yield from (Machine(name, Role.SITE) for name in self.sites)
