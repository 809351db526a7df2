"""The models among a repository's files, their tags, and the one to choose. Pure.

A model's tag is its quantisation. If it has none, or shares it, the tag is its file's name.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from types import MappingProxyType

from swapper.config.units import MIB
from swapper.engines.llama.gguf import shards
from swapper.models.kinds import Kind

Kinds = Mapping[str, Kind]  # by a file's name, where its header has told. Parts go by the first

QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?"
    r"(?:[IPT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?!\w)",
    re.IGNORECASE,
)
_DRAFT = re.compile(r"(^|/)(mtp|dflash|eagle3|dspark)(/|-[^/]*$)", re.IGNORECASE)
_PART = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_UNQUANTISED = re.compile(r"B?FP?(16|32)")
_UNKNOWN: Kinds = MappingProxyType({})


def first_part(file: str) -> str:
    return shards(Path(file))[0].as_posix()


def kind_of(file: str, kinds: Kinds = _UNKNOWN) -> Kind:
    """As its header has told, or else as its name suggests."""
    if known := kinds.get(first_part(file)):
        return known
    name = PurePosixPath(file).name.lower()
    if not file.endswith(".gguf"):
        return Kind.OTHER
    if "mmproj" in name:
        return Kind.PROJECTOR
    if _DRAFT.search(file):
        return Kind.DRAFT_HEAD
    if "imatrix" in name and not re.search(r"q\d|f16", name):
        return Kind.IMPORTANCE_MATRIX
    return Kind.MODEL


def by_quant(files: Collection[str], kinds: Kinds = _UNKNOWN) -> dict[str, list[str]]:
    """Each model's files, by its tag. Of several copies, it is the first of `copies`."""
    models = (file for file in sorted(files) if kind_of(file, kinds) is Kind.MODEL)
    files_of = _by_stem(models)
    sharing = defaultdict(list)
    for stem in files_of:
        sharing[quant_in(stem)].append(stem)
    tags = {_plainest(stems): quant for quant, stems in sharing.items() if quant}
    return {
        tags.get(stem) or as_tag(stem): copies(own[0], own)[0] for stem, own in files_of.items()
    }


def copies(file: str, files: Iterable[str]) -> list[list[str]]:
    """The sets of files that hold the same model: whole sets first, and of those the smallest."""
    sets = defaultdict(list)
    for other in sorted(_by_stem(files)[stem_of(file)]):
        sets[first_part(other)].append(other)
    return sorted(sets.values(), key=lambda parts: (bool(missing_parts(parts)), len(parts)))


def missing_parts(parts: Sequence[str]) -> list[str]:
    return [part for part in map(Path.as_posix, shards(Path(parts[0]))) if part not in parts]


def quant_in(name: str) -> str:
    return str(next(reversed(QUANT.findall(name)), "")).upper()


def stem_of(file: str) -> str:
    """What all parts and copies of a model are named after."""
    return _PART.sub("", file)


def _by_stem(files: Iterable[str]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for file in files:
        grouped[stem_of(file)].append(file)
    return grouped


def as_tag(stem: str) -> str:
    """The tag of a model that goes by its file's name."""
    return re.sub(r"[^\w.-]+", "-", stem)


def _plainest(stems: Sequence[str]) -> str | None:
    """The one that all the others only add words to, as X-MTP-Q4_0 does to X-Q4_0."""
    words = {stem: re.split(r"[-./]", stem.lower()) for stem in stems}
    shortest, *others = sorted(stems, key=lambda stem: len(words[stem]))
    for other in others:
        if len(words[other]) == len(words[shortest]) or set(words[shortest]) - set(words[other]):
            return None
    return shortest


def matching(asked: str, models: Mapping[str, Sequence[str]]) -> list[str]:
    """The tags that the user may mean. As in llama.cpp, any words of a file's name will do."""
    if tag := named(asked, models):
        return [tag]
    tags = {stem_of(files[0]): tag for tag, files in models.items()}
    wanted = as_tag(stem_of(asked)).lower()
    if exact := [tag for stem, tag in tags.items() if as_tag(stem).lower() == wanted]:
        return exact
    words = re.compile(rf"(^|[-.]){re.escape(wanted)}($|[-.])")
    stems = [stem for stem in tags if words.search(as_tag(stem).lower())]
    if stems and (plainest := _plainest(stems)):
        return [tags[plainest]]
    return [tags[stem] for stem in stems]


def named(asked: str, tags: Collection[str]) -> str | None:
    """In any case, and with or without the UD- that llama.cpp leaves out."""
    known = {tag.lower().removeprefix("ud-"): tag for tag in tags} | {t.lower(): t for t in tags}
    return known.get(asked.lower())


def spellings(name: str) -> tuple[str, ...]:
    """Of `REPO:QUANT`, itself first: as `named` takes it, but only in its own and in lower case."""
    names = name, name.replace(":UD-", ":")
    return tuple(dict.fromkeys([*names, *map(str.lower, names)]))


def names_for(name: str, file: str) -> tuple[str, ...]:
    """A stored model's: `REPO:TAG`, the same by its file's name, and llama.cpp's own for it."""
    repository = name.partition(":")[0]
    tags = filter(None, (as_tag(stem_of(file)), last_word(file)))
    return tuple(dict.fromkeys([*spellings(name), *(f"{repository}:{tag}" for tag in tags)]))


def last_word(file: str) -> str:
    """The tag under which llama.cpp lists a file of its cache, if it has one."""
    found = re.search(r"[-.](\w+)$", stem_of(file), re.ASCII)
    return found[1].upper() if found else ""


def is_projector(file: str, kinds: Kinds = _UNKNOWN) -> bool:
    """One that is named as such. A repository of parts also has encoders under other names."""
    return kind_of(file) is kind_of(file, kinds) is Kind.PROJECTOR


def projector_of(model: str, files: Iterable[str], kinds: Kinds = _UNKNOWN) -> str | None:
    """The nearest in the model's folder or above that is named for it, and of those F16."""
    own_words = _words_of_family(model)

    def rank(file: str) -> tuple[int, bool, bool, str]:
        is_anothers = not _words_of_family(file) <= own_words
        loses_precision = not re.search(r"(?<!b)f16", file, re.IGNORECASE)
        return -len(PurePosixPath(file).parts), is_anothers, loses_precision, file

    found = (file for file in files if is_projector(file, kinds))
    above = (f for f in found if PurePosixPath(f).parent in PurePosixPath(model).parents)
    return min(above, key=rank, default=None)


def _words_of_family(file: str) -> set[str]:
    name = QUANT.sub("", stem_of(PurePosixPath(file).name)).lower()
    return set(re.findall(r"[a-z0-9]+", name)) - {"mmproj", "model"}


def memory_for(size: int, *, on_gpu: bool) -> int:
    """A guess from the files alone, with room for a useful context."""
    return size + size // 5 + (512 if on_gpu else 64) * MIB


def best(sizes: Mapping[str, int], room: int, *, on_gpu: bool) -> str | None:
    """The largest that fits. Beyond 8 bits a model is only slower."""
    fitting = [tag for tag, size in sizes.items() if memory_for(size, on_gpu=on_gpu) <= room]
    quantised = [tag for tag in fitting if not _UNQUANTISED.fullmatch(quant_in(tag))]
    if quantised:
        return max(quantised, key=sizes.__getitem__)
    return min(fitting, key=sizes.__getitem__, default=None)
