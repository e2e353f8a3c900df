"""Detecting a file's format from its first bytes and its name."""

import re
from itertools import islice

from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.file_listing import FileListing
from ensemble_lib.engines.store import Location

WORKBOOK = "xlsx"
DUCKDB, POSTGRES, SQLITE = "duckdb", "postgres", "sqlite"
_FORMAT_BY_EXTENSION = {
    **{name: name for name in ("parquet", "orc", "avro", "csv", "json")},
    "pq": "parquet",
    "tsv": "csv",
    "jsonl": "json",
    "ndjson": "json",
    **dict.fromkeys(("xlsx", "xlsm", "xlsb", "xls", "ods"), WORKBOOK),
    **dict.fromkeys(("sqlite", "sqlite3"), SQLITE),
    "duckdb": DUCKDB,
}
FILE_FORMATS = set(_FORMAT_BY_EXTENSION.values())
_SIGNATURES = {
    rb"PAR1\x15": "parquet",
    rb"ORC.{0,64}[\x00-\x08]": "orc",
    rb"SQLite format 3\x00": SQLITE,
    rb".{8}DUCK.{2}\x00{6}": DUCKDB,
    rb"Obj\x01": "avro",
    rb"PK\x03\x04.*(Content_Types|xl/|_rels/|docProps/|opendocument)|\xd0\xcf\x11\xe0": WORKBOOK,
}
_UNSUPPORTED_SIGNATURES = {
    rb"PK\x03\x04|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|\x1f\x8b|PAR1\x15": (
        "has unsupported compression; unpack it, or for text use gzip and the extension .gz"
    ),
    rb"(?i)(\s*%[^\n]*\n)*+\s*@relation": "is an ARFF file; save the rows below @data as CSV",
    rb"(?i)\s*<(!doctype html|html|\?xml)": "is an HTML or XML page; export its table as CSV",
}
_SIGNATURE_BYTES = 16_384


def normalise_format_name(name: str | None) -> str | None:
    """Return the canonical name of a `--format` value; a connector's name is unchanged."""
    return name and _FORMAT_BY_EXTENSION.get(name.lower(), name)


def infer_format_from_name(file: Location) -> str | None:
    """Return the format of the file's extension, ignoring a compression suffix; None if unknown."""
    extensions = file.name.lower().split(".")[1:][-2:]
    for extension in reversed(extensions):
        if extension in _FORMAT_BY_EXTENSION:
            return _FORMAT_BY_EXTENSION[extension]
    return None


def detect_format(files: FileListing) -> str:
    """Return the format of one of the first files, by signature or name; the default is CSV.

    Raises InputError if there is no data file, or its signature is of an unsupported format.
    """
    first_files = list(islice(files.iter_data_files(), 3))
    file = next(filter(infer_format_from_name, first_files), first_files[0])
    # These formats compress their own contents, whatever their extension.
    start = read_first_bytes(file, _SIGNATURE_BYTES, decompress=False)
    for signature, format_name in _SIGNATURES.items():
        if re.match(signature, start, re.S):
            return format_name
    start = read_first_bytes(file, _SIGNATURE_BYTES)
    for pattern, reason in _UNSUPPORTED_SIGNATURES.items():
        if re.match(pattern, start):
            raise InputError(f"{file} {reason}.")
    is_json = re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', start)
    return infer_format_from_name(file) or ("json" if is_json else "csv")


def read_first_bytes(file: Location, limit: int, decompress: bool = True) -> bytes:
    """Return at most `limit` bytes from the start of `file`; raise InputError if unreadable."""
    try:
        return file.read_bytes(limit, decompress=decompress)
    except OSError as error:
        raise InputError(f"{file} is damaged or unreadable ({error}); replace it.") from None
