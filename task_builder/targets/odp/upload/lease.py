"""A lock on a folder in a bucket: an object that its holder keeps writing again.

Waiters time it by their own clocks, so machines need not agree on the time.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from task_builder.support.diagnostics import TaskBuilderError
from task_builder.support.storage.gcs import ABSENT, Gcs, crc32c
from task_builder.support.storage.places import BucketPath

NAME = ".task_builder.lock"
POLL_SECONDS = 1.0
RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 30.0


class Lease:
    def __init__(self, gcs: Gcs, folder: BucketPath) -> None:
        self._gcs = gcs
        self._place = BucketPath(folder.bucket, f"{folder.name}/{NAME}" if folder.name else NAME)
        self._token = secrets.token_hex(16).encode()

    @contextlib.contextmanager
    def held(self, on_wait: Callable[[], None]) -> Iterator[None]:
        self._take(on_wait)
        done = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=[done], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            with contextlib.suppress(TaskBuilderError):  # Left behind, it runs out by itself.
                self._gcs.remove(self._place, generation=self.confirm())

    def confirm(self) -> int:
        """Raises unless the lease is still ours. Returns its generation."""
        if not self._is_ours(blob := self._gcs.find(self._place)):
            raise TaskBuilderError.of(f"another upload has taken over the lock {self._place}")
        return int(blob.generation)

    def _is_ours(self, blob: Any) -> bool:
        """Read from the bucket, since a write may have arrived though its answer did not."""
        return blob is not None and blob.crc32c == crc32c(self._token)

    def _take(self, on_wait: Callable[[], None]) -> None:
        seen, since = None, 0.0
        while not self._is_ours(blob := self._gcs.find(self._place)):
            if blob is None:
                self._gcs.upload(self._place, self._token, generation=ABSENT)
            elif blob.generation != seen:
                if seen is None:
                    on_wait()
                seen, since = blob.generation, time.monotonic()
            elif time.monotonic() - since > EXPIRY_SECONDS:
                self._gcs.upload(self._place, self._token, generation=seen)
            else:
                time.sleep(POLL_SECONDS)

    def _renew_until(self, done: threading.Event) -> None:
        while not done.wait(RENEW_SECONDS):
            with contextlib.suppress(TaskBuilderError):  # The holder finds out when it next confirms.
                self._gcs.upload(self._place, self._token, generation=self.confirm())
