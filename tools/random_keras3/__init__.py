"""Looks for Keras 3 files that train differently here than in Keras 3. task_builder/models/README.md has more."""
