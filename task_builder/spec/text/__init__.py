"""Reads a spec from text, JSON or binary, and writes it back as text."""
