"""Keras models, of version 2 and of version 3."""
