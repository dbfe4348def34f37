"""Tells kinds of file apart by their content."""

import gzip
import io
import pathlib
import struct

_GZIP_MAGIC = b"\x1f\x8b\x08"
_RECORD_HEADER = struct.Struct("<8sI")  # The first record's length, and a checksum of that.
_FIRST_BYTES = 264  # A tar file's mark comes last.


def is_gzip(path: pathlib.Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_RECORD_HEADER.size)
    return start.startswith(_GZIP_MAGIC) and not starts_a_record(start)  # A length can look like the magic.


def open_bytes(path: pathlib.Path) -> io.BufferedReader | gzip.GzipFile:
    return gzip.GzipFile(path) if is_gzip(path) else path.open("rb")


def first_bytes(path: pathlib.Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(_FIRST_BYTES)


def starts_a_record(start: bytes) -> bool:
    """Whether first_bytes() are those of a TFRecord file, whose checksum is a masked CRC-32C."""
    if len(start) < _RECORD_HEADER.size:
        return False
    length, checksum = _RECORD_HEADER.unpack_from(start)
    crc = 0xFFFFFFFF
    for byte in length:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return checksum == ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
