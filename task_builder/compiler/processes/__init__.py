"""Composes TFF processes. A round is distributor → client work → aggregator → finalizer."""
