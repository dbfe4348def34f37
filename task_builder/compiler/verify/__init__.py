"""Checks the compiled round against what the accountant counted, and that a model keeps records apart."""
