"""The table of readers. A file's content chooses one, whatever its name, but for JSON Lines at a site."""

import codecs
import re
from collections.abc import Callable

from .. import files
from ..errors import DataError
from ..table import Source, Table
from ..text import STATE_ENCODING, TextFile
from .csv_table import CsvTable
from .hdf5 import Hdf5Table
from .json_tables import json_table, site_lines
from .npz import NpzTable
from .parquet import FeatherTable, ParquetTable
from .sqlite import SqliteTable
from .workbook import WorkbookTable, is_workbook

KINDS = "CSV, .xlsx, Parquet, Feather, JSON, .npz, TFRecord, LEAF's JSON, or TFF's HDF5 or SQLite"
# In a folder, only files with these endings are read.
TABLE_SUFFIX = re.compile(
    r"\.(csv|tsv|tab|txt|parquet|pq|json|jsonl|ndjson|npz|h5|hdf5|sqlite|xlsx|feather|arrow)(\.(gz|bz2|xz|zip))?$",
    re.IGNORECASE,
)

# By a pattern for the file's first bytes.
_BINARY_READERS: dict[bytes, Callable[[Source], Table]] = {
    rb"PK\x03\x04": NpzTable,
    rb"PAR1[\x00-\x08\x0e-\x1f]": ParquetTable,
    rb"ARROW1\x00": FeatherTable,
    rb"\x89HDF\r\n": Hdf5Table,
    rb"SQLite format 3\x00": SqliteTable,
}
_AS_TABLE = "save the table as CSV or Parquet"
_NOT_READ = {
    rb"\xd0\xcf\x11\xe0": "an Excel 97 workbook, or another Office file; save the sheet as CSV or .xlsx",
    rb"\x93NUMPY": "a single NumPy array; save the inputs and the labels together with np.savez",
    rb"\x80[\x02-\x05]": f"a Python pickle, which is not safe to load; {_AS_TABLE}",
    rb"FEA1\x00": f"a Feather file of version 1; {_AS_TABLE}",
    rb"Obj\x01": f"an Avro file; {_AS_TABLE}",
    rb"RDX[23]\n|X\n\x00\x00": f"an R data file; {_AS_TABLE}",
    rb"MATLAB \d\.\d MAT": f"a MATLAB file; {_AS_TABLE}",
    rb"\x5d\x00\x00": "compressed with LZMA; unpack it",
    rb"\x1f\x8b\x08|\xfd7zXZ\x00|BZh\d1AY": "compressed twice; unpack it",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard; unpack it",
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar[\x00 ]": "an archive of files; unpack it",
    rb"%PDF-": f"a PDF document; {_AS_TABLE}",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image; save the images and their labels with np.savez",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML, as a failed download leaves; fetch the data file itself",
    rb"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
}
_JSON_LINES_NAME = re.compile(r"\.(jsonl|ndjson)(\.(gz|bz2|xz|zip))?$", re.IGNORECASE)
_JSON = re.compile(r'(\s*(#|//|```).*\n)*\s*(\{\s*["\'“}]|\[\s*([\[{]|\]\s*\Z))')


def open_table(source: Source) -> Table:
    path, start = source.path, files.first_bytes(source.path)
    at_site = source.left_out is not None
    # JSON Lines has no header, so only the name can tell the format if the first row is broken.
    if source.left_out and _JSON_LINES_NAME.search(path.name):
        return site_lines(TextFile(path, source.encoding, never_fails=True), source.left_out)
    reader = next((each for mark, each in _BINARY_READERS.items() if re.match(mark, start)), None)
    if reader and files.unpacker(path):
        raise DataError(f"{path} is compressed, and only text and TFRecord files can be read so; unpack it")
    if reader is NpzTable and is_workbook(path):
        reader = WorkbookTable
    if source.split_name and reader not in (SqliteTable, WorkbookTable):
        raise DataError(
            f"{path} is not a TFF database or a workbook, so it has no splits; leave out #{source.split_name}"
        )
    if reader:
        return reader(source)
    if at_site:  # Only the first line may say what kind of file this is.
        start = b"".join(start.splitlines(keepends=True)[:1])
    for mark, kind in _NOT_READ.items():
        if re.match(mark, start, re.DOTALL):
            raise DataError(f"{path} is {kind}")
    text = TextFile(path, source.encoding, never_fails=at_site)
    opening = text.start()
    is_json = _JSON.match(opening) and not (at_site and opening.lstrip()[0] not in "{[")
    if "\0" in (re.split("[\r\n]", opening)[0] if at_site else opening):
        raise DataError(
            f"{path} is binary, or text that is cut short or in an unknown encoding; give {KINDS}, "
            f"or {STATE_ENCODING}"
        )
    if text.is_doubtful and start.startswith(codecs.BOM_UTF8):
        raise DataError(f"{path} starts as UTF-8, but mixes two encodings; save all of it as UTF-8")
    if start.startswith(codecs.BOM_UTF8) and not codecs.lookup(text.encoding).name.startswith("utf-8"):
        raise DataError(
            f"{path} starts as UTF-8, but its encoding is stated as {text.encoding}; correct that"
        )
    return json_table(source, text) if is_json else CsvTable(source, text)
