"""The task report."""
