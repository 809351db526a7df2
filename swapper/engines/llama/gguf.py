"""The header of a GGUF file. The `gguf` package takes seconds a file; this skips the vocabulary."""

import mmap
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from swapper.system.storage import stamps

_SCALARS = {
    kind: struct.Struct("<" + code)
    for kind, code in zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True)
}
_U32 = _SCALARS[4]
_U64 = _SCALARS[10]
_STRING = 8
_ARRAY = 9
_LONGEST_KEPT_ARRAY = 1024  # enough for a figure per layer
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


class GgufError(ValueError):
    pass


class NotGguf(GgufError):
    pass


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # a long array is replaced by its length
    tensors: dict[str, int]  # bytes by name
    complete: bool  # whether the file is long enough for its last tensor
    parameters: int = 0

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def get(self, name: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{name}")

    def number(self, name: str, default: int = 0) -> int:
        value = self.get(name)
        return value if isinstance(value, int) and value > 0 else default

    @property
    def recurrent(self) -> bool:
        """Whether some layers keep a running state, which can't be rewound like a KV cache."""
        prefixes = tuple(f"{self.architecture}.{p}." for p in ("ssm", "shortconv", "wkv", "kda"))
        return any(name.startswith(prefixes) for name in self.metadata)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    header: Header


def shards(path: Path) -> list[Path]:
    """Every file of a model that may be split."""
    if not (match := _SHARD.fullmatch(path.name)):
        return [path]
    numbers = range(1, int(match[3]) + 1)
    return [path.with_name(f"{match[1]}-{n:05d}-of-{match[3]}.gguf") for n in numbers] or [path]


def read_model(path: Path) -> Header:
    """The headers of all of a model's files, as one. Only a change has them read again."""
    paths = tuple(shards(path))
    return _read_model(paths, tuple(stamps(paths)))


@lru_cache(maxsize=512)
def _read_model(paths: tuple[Path, ...], _stamps: object) -> Header:
    headers = [read_header(path) for path in paths]
    tensors = {name: size for header in headers for name, size in header.tensors.items()}
    complete = all(h.complete for h in headers)
    parameters = sum(h.parameters for h in headers)
    return Header(headers[0].metadata, tensors, complete, parameters)


def read_header(path: Path) -> Header:
    """The header of one file. Raises OSError or GgufError."""
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise NotGguf("it is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return parse_header(data)


def parse_header(data: bytes | mmap.mmap) -> Header:
    try:
        return _Reader(data).header()
    except (struct.error, KeyError, OverflowError, RecursionError):
        raise GgufError("its header is cut short or damaged") from None


class _Reader:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data = data
        self.at = 4

    def header(self) -> Header:
        if (version := self.scalar(_U32)) not in (2, 3):
            raise GgufError(f"GGUF version {version} is not supported")
        tensor_count = self.scalar(_U64)
        entry_count = self.scalar(_U64)
        metadata = {self.text(): self.value(self.scalar(_U32)) for _ in range(entry_count)}
        layout = sorted(self.tensor() for _ in range(tensor_count))

        alignment = metadata.get("general.alignment")
        alignment = alignment if isinstance(alignment, int) and alignment > 0 else 32
        data_size = len(self.data) - (self.at + -self.at % alignment)
        # Sizes come from the gaps between tensors, so that new quantisations need no table.
        ends = [*layout, (data_size, "", 0, 0)]
        tensors = {name: max(0, after[0] - at) for (at, name, _, _), after in pairwise(ends)}
        parameters = sum(elements for *_, elements in layout)
        return Header(metadata, tensors, _holds_last_tensor(layout, tensors), parameters)

    def tensor(self) -> tuple[int, str, int, int]:
        name = self.text()
        elements = 1
        if (dimensions := self.scalar(_U32)) > 8:
            raise GgufError("its header is damaged")
        for _ in range(dimensions):
            elements *= self.scalar(_U64)
        kind = self.scalar(_U32)
        return self.scalar(_U64), name, kind, elements

    def scalar(self, layout: struct.Struct) -> Any:
        (value,) = layout.unpack_from(self.data, self.at)
        self.at += layout.size
        return value

    def text(self) -> str:
        length = self.scalar(_U64)
        self.at += length
        return self.data[self.at - length : self.at][:65536].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.scalar(_SCALARS[kind])
        kind = self.scalar(_U32)
        count = self.scalar(_U64)
        if count <= _LONGEST_KEPT_ARRAY:
            return [self.value(kind) for _ in range(count)]
        if kind == _STRING:
            at = self.at
            data = self.data
            length_at = _U64.unpack_from
            for _ in range(count):
                at += 8 + length_at(data, at)[0]
            self.at = at
        else:
            self.at += count * _SCALARS[kind].size
        return count


def _holds_last_tensor(layout: list[tuple[int, str, int, int]], sizes: dict[str, int]) -> bool:
    if not layout:
        return True
    *others, (_, name, kind, elements) = layout
    if kind in (0, 1, 30):  # F32, F16, BF16
        return sizes[name] >= elements * (4 if kind == 0 else 2)
    alike = [sizes[n] / count for _, n, k, count in others if k == kind and count]
    return sizes[name] >= max(1, int(elements * min(alike, default=0.125)) - 64)


def header_if_readable(path: Path) -> Header | None:
    """None for a file that is broken or out of reach, as one inside a container is."""
    try:
        return read_model(path)
    except (OSError, ValueError):
        return None
