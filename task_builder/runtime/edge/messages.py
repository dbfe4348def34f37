"""What a node tells its parent, and what it hears back. Each field is a value that NVFlare can send."""

import dataclasses
import hmac
from collections.abc import Mapping, Sequence

from ..device.encodings import Codec
from ..device.manifest import Encoding
from ..round.participation import Groups


@dataclasses.dataclass(frozen=True)
class Report:
    attempt: str = ""  # The one whose broadcast the node has, and that the rest belongs to.
    offers: Sequence[str] = ()  # Devices that ask to join. The empty name stands for any that were not drawn.
    # Devices whose uploads have arrived, and the leaf that holds each. One leaf is then told to add it.
    claims: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tickets: Sequence[str] = ()  # Of the uploads that are in `total`.
    total: bytes = b""  # In the layout and the encoding of an upload.
    # For each leaf: a number that grows with its reports, whether its gateway runs, and when its certificate ends.
    leaves: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    model_round: int = -1  # Of the model that the node has.
    seeds: Sequence[bytes] = ()  # Of the masks in `total`, each sealed for the keyholder.


@dataclasses.dataclass(frozen=True)
class Notice:
    attempt: str = ""  # Names one try at one round, and is never used again. Empty between rounds.
    phase: str = ""
    round: int = 0
    is_done: bool = False  # The whole task.
    wanted: int = 0  # How many more devices the root would invite now.
    # Each invited device's ticket, which is good at any leaf; and the leaf whose claim came first, or "".
    invitations: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    # With Poisson sampling: the attempt's secret, and a device's chance as the first in the second.
    draw_key: bytes = b""
    odds: Sequence[int] = ()
    groups: int = 1
    group_key: str = ""
    broadcast: bytes = b""  # Left out for a node that has it.
    encoding: str = Encoding.FLOAT32.name
    # Each leaf's newest report at the root.
    heard: Mapping[str, float] = dataclasses.field(default_factory=dict)

    signature: str = ""  # The keyholder's, on the task's terms.
    # The trainable weights after the last round that is in the ledger, for devices to predict with.
    model_round: int = -1
    model: bytes = b""  # Left out for a node that has it.

    @property
    def codec(self) -> Codec:
        return Encoding[self.encoding].value

    def draws(self, device: str) -> bool:
        """One independent draw for each device and attempt, however often the device asks."""
        if not self.odds:
            return True
        if not Groups(self.groups, self.group_key).has_turn(device, self.round):
            return False
        chosen, population = self.odds
        return (
            int.from_bytes(hmac.digest(self.draw_key, device.encode(), "sha256")) * population < chosen << 256
        )

    def as_answer_to(self, report: Report) -> "Notice":
        broadcast = b"" if report.attempt == self.attempt else self.broadcast
        model = b"" if report.model_round == self.model_round else self.model
        return dataclasses.replace(self, broadcast=broadcast, model=model)
