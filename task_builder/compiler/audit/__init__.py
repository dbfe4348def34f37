"""Checks that the compiled round does what the report says. It reads the graphs, never the spec."""
