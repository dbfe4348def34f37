"""A phase as the servers of the tree know it: its device program, and what each part of an upload may hold."""

import dataclasses
import pathlib

import numpy as np

from ..device.manifest import MANIFEST, Manifest
from ..round import graphs
from ..round.graphs import Role, with_role
from ..server import replies
from ..server.errors import BadReply
from ..server.replies import Arrays

LITERT = "litert"  # In a job's assets, with a folder for each phase.
_LARGEST_NORM = np.float32(3e18)  # With no clip norm. A device's own program zeroes an update beyond it.


@dataclasses.dataclass(frozen=True)
class Phase:
    manifest: Manifest
    round: graphs.Round

    @classmethod
    def load_all(cls, assets: pathlib.Path) -> dict[str, "Phase"]:
        folders = {name: assets / LITERT / name for name in (graphs.TRAINING, graphs.EVALUATION)}
        return {
            name: cls(Manifest.from_json((folder / MANIFEST).read_bytes()), graphs.load_round(assets / name))
            for name, folder in folders.items()
            if folder.is_dir()
        }

    def screened(self, sent: bytes, broadcast: bytes) -> np.ndarray:
        """The upload as an honest device could have sent it. Raises BadReply if it has the wrong size.

        A part that is not finite becomes zeros.
        """
        layout, codec = self.manifest.upload, self.manifest.upload_encoding.value
        if len(sent) != (size := np.dtype(codec.sent_as).itemsize * layout.size):
            raise BadReply(f"the upload has {len(sent):,} bytes, but this program's has {size:,}")
        if not codec.is_readable:
            return codec.from_bytes(sent)
        values = layout.unpack(codec.decode(codec.from_bytes(sent), 1))
        received = self.manifest.broadcast.unpack(np.frombuffer(broadcast, "<f4"))
        for role, bound_role in (
            (Role.UPDATE, Role.CLIP_NORM),
            (Role.BOUNDED_STATISTICS, Role.STATISTICS_BOUND),
        ):
            bounds = [received[port.name] for port in with_role(self.round.prepare.outputs, bound_role)]
            values |= self._clipped(values, role, bounds[0] if bounds else np.asarray(_LARGEST_NORM))
        allowed = {Role.UNCLIPPED_COUNT: (0, -0.5, 0.5), Role.ZEROED_COUNT: (0, 1), Role.DEVICE_COUNT: (1,)}
        for port in with_role(self.round.client.outputs, *allowed):
            if values[port.name] not in allowed[port.role]:
                values[port.name] = np.asarray(allowed[port.role][0], np.float32)
        try:
            replies.exact_statistics(values, self.round)
        except BadReply:
            values |= self.zeros(Role.STATISTIC)
        return codec.encode(layout.pack(values))

    def zeros(self, *roles: Role) -> Arrays:
        return {
            p.name: np.zeros(p.fixed_shape, np.float32) for p in with_role(self.round.client.outputs, *roles)
        }

    def _clipped(self, values: Arrays, role: Role, bound: np.ndarray) -> Arrays:
        if not (names := [port.name for port in with_role(self.round.client.outputs, role)]):
            return {}
        whole = replies.clipped(np.concatenate([values[name] for name in names]), bound)
        return dict(
            zip(names, np.split(whole, np.cumsum([values[name].size for name in names])[:-1]), strict=True)
        )
