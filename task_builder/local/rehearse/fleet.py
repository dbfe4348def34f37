"""Plays many devices on a few threads."""

import heapq
import threading
import time
from collections.abc import Callable, Sequence

Poll = Callable[[], float | None]  # One step of a device. It gives the seconds to wait, or None when done.

_THREADS = 8
_STARTS_A_SECOND = 100  # A leaf would turn most of a crowd away.


class Fleet:
    def __init__(self, polls: Sequence[Poll]) -> None:
        self._polls = polls
        self._due: list[tuple[float, int]] = []  # A heap of when each device's next step is.
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._is_stopped = False
        self._failure: Exception | None = None

    @property
    def has_started(self) -> bool:
        return bool(self._threads)

    def start(self) -> None:
        now = time.monotonic()
        self._due = [(now + index / _STARTS_A_SECOND, index) for index in range(len(self._polls))]
        for _ in range(_THREADS):
            (thread := threading.Thread(target=self._play, daemon=True)).start()
            self._threads.append(thread)

    def stop(self) -> None:
        """Waits for the steps that are under way."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def raise_failure(self) -> None:
        """Raises what a device's step raised, if any did."""
        if self._failure:
            raise self._failure

    def _play(self) -> None:
        while (index := self._next_due()) is not None:
            try:
                seconds = self._polls[index]()
            except Exception as failure:
                self._failure = self._failure or failure
                return
            if seconds is not None:
                with self._changed:
                    heapq.heappush(self._due, (time.monotonic() + seconds, index))
                    self._changed.notify()

    def _next_due(self) -> int | None:
        with self._changed:
            while not self._is_stopped:
                wait = self._due[0][0] - time.monotonic() if self._due else None
                if wait is not None and wait <= 0:
                    self._changed.notify()  # Another thread now minds the next device's time.
                    return heapq.heappop(self._due)[1]
                self._changed.wait(wait)
        return None
