"""Reads and writes the files of Keras 2."""
