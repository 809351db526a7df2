"""Text files as editors and shells save them. Pure."""

import codecs
import contextlib


def as_utf8(data: bytes) -> bytes:
    """A file's content, less Notepad's byte order mark and the UTF-16 of PowerShell's `>`.

    What can't be decoded stays as it is, for its reader to refuse.
    """
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with contextlib.suppress(UnicodeError):
            return data.decode("utf-16").encode()
    return data.removeprefix(codecs.BOM_UTF8)
