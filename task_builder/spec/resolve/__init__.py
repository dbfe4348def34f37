"""Validates a spec and resolves it into a Task."""
