"""Keeps devices' polls at a rate that a leaf can serve, however many devices there are."""

import random
import time

SOON = 1.0  # The shortest wait, in seconds.
_LONGEST_WAIT = 600.0
_HEADROOM = 2  # Invited devices ask again soon, outside their turns.
_SPREAD_SECONDS = 10


class Pacer:
    """It remembers no device. Only the door's own thread calls it."""

    def __init__(self, polls_a_second: float) -> None:
        self._rate = polls_a_second
        self._last_turn = self._busy_until = 0.0

    def admits(self) -> bool:
        """Whether a poll that arrives now is served. Up to a second's worth may come at once."""
        now = time.monotonic()
        if self._busy_until > now + 1:
            return False
        self._busy_until = max(self._busy_until, now) + 1 / (_HEADROOM * self._rate)
        return True

    def next_turn(self) -> float:
        """The wait for a device that has nothing to do. Each gets the next free moment."""
        now = time.monotonic()
        self._last_turn = min(max(self._last_turn + 1 / self._rate, now + SOON), now + _LONGEST_WAIT)
        return self._last_turn - now

    def when_shed(self) -> float:
        """It takes no turn, or a flood would put everyone's far off."""
        return random.uniform(SOON, max(self._last_turn - time.monotonic(), _SPREAD_SECONDS))
