"""Adds up what tasks spend. Builds, servers and sites all use it, and only `cost` imports without SciPy."""
