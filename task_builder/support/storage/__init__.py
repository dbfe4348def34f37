"""Reads and writes files on Google Cloud Storage and on the local disk."""
