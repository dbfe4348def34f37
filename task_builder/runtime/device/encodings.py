"""What happens to an upload between a device's program and the server's step: a hook at each end.

program ─encode→ device ─→ leaf ─(added up, node by node)→ root ─decode→ the server's graph
"""

import numpy as np


class Codec:
    """Uploads as the program gives them. A subclass changes the hooks and the types, and manifest.Encoding lists it."""

    sent_as = "<f4"  # Each element, from a device and between the servers.
    added_as = "<f8"
    is_readable = True  # Whether a leaf sees one device's values, and so screens and clips them again.

    def encode(self, upload: np.ndarray) -> np.ndarray:
        """On a device, for the float32 vector of its program."""
        return upload

    def decode(self, total: np.ndarray, count: int) -> np.ndarray:
        """At the root, for the sum of `count` encoded uploads."""
        return total

    def to_bytes(self, vector: np.ndarray) -> bytes:
        return vector.astype(self.sent_as).tobytes()

    def from_bytes(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, self.sent_as)


class Masked(Codec):
    """For secure aggregation. Its hooks need keys and state, so joining.py and edge/unmasking.py have them."""

    sent_as = added_as = "<u4"
    is_readable = False
