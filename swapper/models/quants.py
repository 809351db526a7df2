"""The quantisations among a repository's files, and the one to choose. Pure."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from swapper.config.units import MIB

QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,2})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?!\w)",
    re.IGNORECASE,
)
_COMPANION = re.compile(r"mmproj|imatrix|(^|[-.])(mtp|dflash|eagle3|dspark)-")
_PART = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_UNQUANTISED = re.compile(r"B?FP?(16|32)")


def by_quant(files: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files. One whose name gives no quantisation of its own goes by that name."""
    parts = defaultdict(list)
    for file in sorted(files):
        if file.endswith(".gguf") and not _COMPANION.search(PurePosixPath(file).name):
            parts[_PART.sub("", file)].append(file)
    tags = {stem: next(reversed(QUANT.findall(stem)), "").upper() for stem in parts}
    counts = Counter(tags.values())
    return {
        tag if tag and counts[tag] == 1 else re.sub(r"[^\w.-]+", "-", stem): parts[stem]
        for stem, tag in tags.items()
    }


def named(asked: str, tags: Iterable[str]) -> str | None:
    """In any case, and with or without the UD- that llama.cpp leaves out."""
    known = {tag.lower().removeprefix("ud-"): tag for tag in tags} | {t.lower(): t for t in tags}
    return known.get(asked.lower())


def spellings(name: str) -> tuple[str, ...]:
    """Of `REPO:QUANT`, itself first: as `named` takes it, but only in its own and in lower case."""
    names = name, name.replace(":UD-", ":")
    return tuple(dict.fromkeys([*names, *map(str.lower, names)]))


def is_projector(file: str) -> bool:
    return "mmproj" in PurePosixPath(file).name and file.endswith(".gguf")


def projector_of(model: str, files: Iterable[str]) -> str | None:
    """The nearest in the model's folder or above, and of those F16, which loses nothing."""

    def rank(file: str) -> tuple[int, bool, str]:
        return -len(PurePosixPath(file).parts), not re.search(r"(?<!b)f16", file, re.I), file

    found = filter(is_projector, files)
    above = (f for f in found if PurePosixPath(f).parent in PurePosixPath(model).parents)
    return min(above, key=rank, default=None)


def memory_for(size: int, *, on_gpu: bool) -> int:
    """A guess from the files alone, with room for a useful context."""
    return size + size // 5 + (512 if on_gpu else 64) * MIB


def best(sizes: Mapping[str, int], room: int, *, on_gpu: bool) -> str | None:
    """The largest that fits. Beyond 8 bits a model is only slower."""
    fitting = [tag for tag, size in sizes.items() if memory_for(size, on_gpu=on_gpu) <= room]
    quantised = [tag for tag in fitting if not _UNQUANTISED.fullmatch(tag)]
    if quantised:
        return max(quantised, key=sizes.__getitem__)
    return min(fitting, key=sizes.__getitem__, default=None)
