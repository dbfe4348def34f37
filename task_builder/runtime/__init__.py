"""Runs a lowered round.

This package is copied whole into NVFlare jobs, so it imports only itself (relatively), NumPy and TensorFlow.
"""
