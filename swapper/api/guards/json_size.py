"""Measuring a JSON text without parsing it, a piece at a time. Pure."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

PIECE = 256 << 10
_STEPS = bytes.maketrans(b"[{]}:", b"\x01\x01\xff\xff,")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}",:'))


class JsonSize(NamedTuple):
    depth: int = 0
    objects: int = 0  # and lists
    values: int = 0  # and names; an empty object or list counts twice


def measure(json: bytes, piece_size: int = PIECE) -> Iterator[JsonSize]:
    """The size so far, after each piece."""
    deepest = depth = objects = separators = in_string = 0
    escape = b""
    for start in range(0, len(json), piece_size):
        piece = escape + json[start : start + piece_size]
        escape = b""
        if in_string and b'"' not in piece and not piece.endswith(b"\\"):  # as in an image
            continue
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * piece.endswith(b"\\")
        parts = piece.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
        steps = outside.replace(b",", b"")
        deepest = max(deepest, max(accumulate(memoryview(steps).cast("b"), initial=depth)))
        opened = steps.count(1)
        depth = depth + 2 * opened - len(steps)
        objects = objects + opened
        separators += len(outside) - len(steps)
        yield JsonSize(deepest, objects, 1 + separators + objects)


def may_open_over(most: int, json: bytes) -> bool:
    """Whether it has more brackets. Over a long stretch `find` is much faster than `count`."""
    count = 0
    for bracket in b"[{":
        at = 0
        while count <= most and (at := json.find(bracket, at) + 1):
            count += 1
    return count > most
