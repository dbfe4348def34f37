"""Rounds with devices, through a tree of servers.

    devices ─HTTP→ gateway ─ leaf ─Report→ relays ─Report→ root
                               ←Notice─        ←Notice─

The root alone decides who takes part. A leaf screens each upload, and passes on only sums.
"""
