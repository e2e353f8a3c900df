"""Decoding text files: the head, the encoding, and blocks of complete lines."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ensemble_lib.core.dependencies import require_modules
from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.store import Location
from ensemble_lib.io.reading.formats import read_first_bytes

HEAD_BYTES = 1 << 20
MAX_ROW_BYTES = 1 << 28
UTF_8 = "utf-8"


class Head(NamedTuple):
    """The decoded start of a text file."""

    text: str
    """Complete lines only."""
    encoding: str
    complete: bool
    """True if `text` is the whole file."""

    @property
    def line_end(self) -> bytes:
        return b"\r" if self.text.count("\r") > 2 * self.text.count("\n") else b"\n"


def read_head(file: Location, encoding: str | None, limit: int | None = None) -> Head:
    """Decode the first `limit` bytes (default `HEAD_BYTES`), detecting `encoding` if it is None.

    A partial last line is dropped. Raises InputError if the file is unreadable or undecodable, or
    `encoding` is unknown.
    """
    require_modules("chardet")
    import chardet  # on a cluster, only a driver that reads text has to have it

    limit = limit or HEAD_BYTES
    content = read_first_bytes(file, limit)
    complete = len(content) < limit
    era = chardet.EncodingEra.MODERN_WEB
    encoding = encoding or chardet.detect(content, max_bytes=limit, encoding_era=era)["encoding"]
    if encoding is None:
        raise InputError(f"{file} is damaged or is not text; set its --format or --encoding.")
    try:
        name = codecs.lookup(encoding).name
    except LookupError:
        raise InputError(f"There is no encoding {encoding!r}; try utf-8 or cp1252.") from None
    name = UTF_8 if name in ("ascii", "utf-8-sig") else name
    text = "".join(decode_chunks(str(file), [content], name, is_complete=complete))
    if not complete:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1] or text
    return Head(text.removeprefix("\ufeff"), name, complete)


def build_encoding_warnings(file: Location, head: Head) -> list[str]:
    """Return a warning with a decoded example if a non-Unicode encoding was detected; else [].

    A few accented letters cannot distinguish code pages, so the user must check the result.
    """
    word = re.search(r"\w{0,12}[^\x00-\x7f][^\s,;|\"@]{0,12}", head.text)
    if head.encoding.startswith("utf") or not word:
        return []
    return [
        f"{file.name} is not UTF-8 and was read as {head.encoding}, which gives {word[0]!r}; "
        "if that is wrong, set the correct encoding with --encoding."
    ]


def is_splittable(encoding: str) -> bool:
    """Return True if decoding can start after any line feed byte."""
    return (
        not encoding.startswith(("utf-16", "utf-32", "iso2022", "hz"))
        and "\n".encode(encoding) == b"\n"
    )


def decode_chunks(
    file: str, chunks: Iterable[bytes], encoding: str, is_complete: bool = True
) -> Iterator[str]:
    """Yield the text of `chunks`; unless `is_complete`, a truncated last character is allowed.

    Raises InputError for bytes that are invalid in `encoding`.
    """
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        yield from map(decoder.decode, chunks)
        # An engine may append a line terminator, which in UTF-16 is half a character.
        if is_complete and decoder.getstate()[0] not in (b"\n", b"\r"):
            yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        offset, content = getattr(error, "start", 0), getattr(error, "object", b"")
        context = content[max(offset - 20, 0) : offset + 20].decode(encoding, "replace")
        raise InputError(
            f"{format_uri(file)} is not in {encoding} at {context!r}; fix it, or set the correct "
            "encoding with --encoding, such as cp1252."
        ) from None


def cut_blocks(
    file: str,
    chunks: Iterable[bytes],
    encoding: str,
    line_end: bytes,
    find_last_row_end: Callable[[bytes], int] | None = None,
) -> Iterator[bytes]:
    """Yield UTF-8 blocks of complete rows, with line feeds as terminators.

    `find_last_row_end` returns the offset after a text's last complete row; by default rows are
    lines. Raises InputError for undecodable bytes, or if no row ends within `MAX_ROW_BYTES`.
    """
    remainder = b""
    for text in decode_chunks(file, chunks, encoding):
        content = remainder + text.encode(errors="replace").replace(line_end, b"\n")
        end = find_last_row_end(content) if find_last_row_end else content.rfind(b"\n") + 1
        if end:
            yield content[:end].removeprefix(codecs.BOM_UTF8)
        if len(remainder := content[end:]) > MAX_ROW_BYTES:
            raise InputError(
                f"No row terminator in {format_uri(file)}; check for an unclosed quote."
            )
    if remainder:
        yield remainder.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n") + b"\n"


def format_uri(uri: str) -> str:
    """Return `uri` for a message: a local file as a plain path."""
    return uri.removeprefix("file:")
