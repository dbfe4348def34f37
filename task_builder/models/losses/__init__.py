"""The losses that a model can have."""
