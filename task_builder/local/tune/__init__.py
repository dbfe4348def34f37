"""Searches the learning rates and the clip norm in simulation."""
