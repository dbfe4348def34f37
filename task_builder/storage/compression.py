"""Reads what a server has gzipped."""

import gzip
import io
import zlib


def gunzip(data: bytes, most: int) -> bytes | None:
    """Up to `most` bytes of the content, or None if this is not sound gzip."""
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(most)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return None
