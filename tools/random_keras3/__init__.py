"""Looks for Keras 3 files that train differently here than in Keras 3. docs/keras3.md has the commands."""
