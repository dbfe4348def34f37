"""Diagnostics, users' files, Cloud Storage and the toolchain."""
