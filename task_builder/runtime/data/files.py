"""Tells kinds of file apart by their content, and unpacks those that are compressed."""

import bz2
import functools
import gzip
import lzma
import pathlib
import re
import struct
import zipfile
from collections.abc import Callable
from typing import IO, Any

from .errors import DataError

_GZIP_MAGIC = b"\x1f\x8b\x08"
_ZIP_MAGIC = b"PK\x03\x04"
_OPENERS: tuple[tuple[bytes, Callable[[pathlib.Path], Any]], ...] = (
    (_GZIP_MAGIC, gzip.GzipFile),
    (rb"BZh\d1AY", bz2.BZ2File),
    (rb"\xfd7zXZ\x00", lzma.LZMAFile),
)
_NO_CONTENT = re.compile(r"/$|^__MACOSX/|(^|/)\.")  # Folders, and what macOS adds.
_RECORD_HEADER = struct.Struct("<8sI")  # The first record's length, and a checksum of that.
FIRST_BYTES = 264  # A tar file's mark comes last.


def is_gzip(path: pathlib.Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_RECORD_HEADER.size)
    return start.startswith(_GZIP_MAGIC) and not starts_a_record(start)  # A length can look like the magic.


def unpacker(path: pathlib.Path) -> Callable[[], IO[bytes]] | None:
    """What opens the content of a compressed file, or of a zip file that holds one table. None for any other."""
    with path.open("rb") as file:
        start = file.read(_RECORD_HEADER.size)
    if starts_a_record(start):  # A length can look like any magic.
        return None
    if start.startswith(_ZIP_MAGIC):
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not _NO_CONTENT.search(name)]
        is_one_table = len(names) == 1 and not names[0].endswith((".npy", ".xml"))
        return functools.partial(_member, path, names[0]) if is_one_table else None
    return next((functools.partial(opener, path) for mark, opener in _OPENERS if re.match(mark, start)), None)


def _member(path: pathlib.Path, name: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # The member keeps the file open.
        if archive.getinfo(name).flag_bits & 1:
            raise DataError(f"{path} has a password; unzip it")
        return archive.open(name)


def open_bytes(path: pathlib.Path) -> IO[bytes]:
    return unpack() if (unpack := unpacker(path)) else path.open("rb")


def first_bytes(path: pathlib.Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(FIRST_BYTES)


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
