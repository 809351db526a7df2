"""The header of a GGUF file. The `gguf` package takes seconds a file; this skips the vocabulary."""

import contextlib
import math
import mmap
import re
import struct
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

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
_DAMAGE = (struct.error, KeyError, OverflowError, RecursionError)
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
    # Each tensor's ggml type and dimensions, in the file's order.
    layouts: dict[str, tuple[int, tuple[int, ...]]] = field(default_factory=dict)
    long_arrays: dict[str, int] = field(default_factory=dict)  # the type of each one's elements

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
class Opening:
    """What a file's first bytes say. The architecture's keys come before the long vocabulary."""

    metadata: dict[str, Any]
    has_all_metadata: bool
    tensor_count: int


class _Tensor(NamedTuple):
    offset: int
    name: str
    kind: int
    dimensions: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.dimensions)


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
    return read_parts(shards(path))


def read_parts(paths: list[Path]) -> Header:
    """As `read_model`, whatever the files are named."""
    return _read_model(tuple(paths), tuple(stamps(paths)))


@lru_cache(maxsize=512)
def _read_model(paths: tuple[Path, ...], _stamps: object) -> Header:
    headers = [read_header(path) for path in paths]
    tensors = {name: size for header in headers for name, size in header.tensors.items()}
    complete = all(h.complete for h in headers)
    parameters = sum(h.parameters for h in headers)
    layouts = {name: layout for header in headers for name, layout in header.layouts.items()}
    first = headers[0]
    return Header(first.metadata, tensors, complete, parameters, layouts, first.long_arrays)


def read_header(path: Path, *, whole: bool = False) -> Header:
    """The header of one file; with `whole`, its long arrays too. Raises OSError or GgufError."""
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise NotGguf("it is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return parse_header(data, whole=whole)


def parse_header(data: bytes | mmap.mmap, *, whole: bool = False) -> Header:
    try:
        return _Reader(data, whole=whole).header()
    except _DAMAGE:
        raise GgufError("its header is cut short or damaged") from None


def parse_opening(data: bytes) -> Opening | None:
    """None if the bytes don't begin a GGUF file."""
    if not data.startswith(b"GGUF"):
        return None
    try:
        return _Reader(data, whole=False).opening()
    except (GgufError, *_DAMAGE):
        return None


class _Reader:
    def __init__(self, data: bytes | mmap.mmap, *, whole: bool) -> None:
        self.data = data
        self.at = 4
        self.whole = whole
        self.long_arrays: dict[str, int] = {}

    def counts(self) -> tuple[int, int]:
        """The numbers of tensors and of metadata entries."""
        if (version := self.scalar(_U32)) not in (2, 3):
            raise GgufError(f"GGUF version {version} is not supported")
        return self.scalar(_U64), self.scalar(_U64)

    def opening(self) -> Opening:
        tensor_count, entry_count = self.counts()
        metadata = {}
        with contextlib.suppress(*_DAMAGE):
            for _ in range(entry_count):
                name, value = self.entry()
                if self.at <= len(self.data):
                    metadata[name] = value
        return Opening(metadata, len(metadata) == entry_count, tensor_count)

    def header(self) -> Header:
        tensor_count, entry_count = self.counts()
        metadata = dict(self.entry() for _ in range(entry_count))
        listed = [self.tensor() for _ in range(tensor_count)]
        layout = sorted(listed)

        alignment = metadata.get("general.alignment")
        alignment = alignment if isinstance(alignment, int) and alignment > 0 else 32
        data_size = len(self.data) - (self.at + -self.at % alignment)
        # Sizes come from the gaps between tensors, so that new quantisations need no table.
        ends = [*layout, _Tensor(data_size, "", 0, ())]
        sizes = {one.name: max(0, after.offset - one.offset) for one, after in pairwise(ends)}
        return Header(
            metadata=metadata,
            tensors=sizes,
            complete=_holds_last_tensor(layout, sizes),
            parameters=sum(tensor.elements for tensor in layout),
            layouts={tensor.name: (tensor.kind, tensor.dimensions) for tensor in listed},
            long_arrays=self.long_arrays,
        )

    def entry(self) -> tuple[str, Any]:
        name = self.text()
        kind = self.scalar(_U32)
        start = self.at
        value = self.value(kind)
        if kind == _ARRAY and not isinstance(value, list):
            (self.long_arrays[name],) = _U32.unpack_from(self.data, start)
        return name, value

    def tensor(self) -> _Tensor:
        name = self.text()
        if (rank := self.scalar(_U32)) > 8:
            raise GgufError("its header is damaged")
        dimensions = tuple(self.scalar(_U64) for _ in range(rank))
        kind = self.scalar(_U32)
        return _Tensor(self.scalar(_U64), name, kind, dimensions)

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
        if self.whole or count <= _LONGEST_KEPT_ARRAY:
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


def _holds_last_tensor(layout: list[_Tensor], sizes: dict[str, int]) -> bool:
    if not layout:
        return True
    *others, last = layout
    if last.kind in (0, 1, 30):  # F32, F16, BF16
        return sizes[last.name] >= last.elements * (4 if last.kind == 0 else 2)
    alike = [sizes[t.name] / t.elements for t in others if t.kind == last.kind and t.elements]
    return sizes[last.name] >= max(1, int(last.elements * min(alike, default=0.125)) - 64)


def header_if_readable(path: Path) -> Header | None:
    """None for a file that is broken or out of reach, as one inside a container is."""
    try:
        return read_model(path)
    except (OSError, ValueError):
        return None
