"""Runs a bundle's own round graphs on local data."""
