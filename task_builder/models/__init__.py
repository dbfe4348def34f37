"""Reads the models that users have into one functional form, and writes trained weights back."""
