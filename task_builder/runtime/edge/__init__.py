"""Rounds with devices, through a tree of servers.

    devices ─HTTP→ gateway ─Unix socket→ leaf ─Report→ relays ─Report→ root
                                               ←Notice─        ←Notice─

The root alone decides who takes part. A leaf screens each upload, and passes on only sums. The leaves and the root
belong to one task's job. A gateway serves all the tasks on its machine, and outlives their jobs.
"""
