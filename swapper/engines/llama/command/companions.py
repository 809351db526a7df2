"""The flags for the projector and the draft that were found with a model. It blocks."""

from collections.abc import Sequence
from pathlib import Path

from swapper.config.types import Model
from swapper.engines.llama import flags, old_builds
from swapper.engines.llama.command.program import inspect, installed_server
from swapper.engines.llama.flags import Flag, Flags
from swapper.engines.llama.gguf import header_if_readable

_SPECULATION = Flag(("--spec-type",), "LLAMA_ARG_SPEC_TYPE")
_PROJECTOR_URL = Flag(("-mmu", "--mmproj-url"), "LLAMA_ARG_MMPROJ_URL")
# The architecture of the head that each type runs. Any other is an MTP head.
_HEAD_FOR = {
    "draft-mtp": "",
    "draft-eagle3": "eagle3",
    "draft-dflash": "dflash",
    "draft-dspark": "dflash",
}


def refuses_projector(args: Sequence[str]) -> bool:
    """Whether these arguments want none, or name their own."""
    given = Flags(tuple(args), {}, None)
    names_one = given.value(flags.PROJECTOR) or given.value(_PROJECTOR_URL)
    return bool(names_one) or given.has(flags.NO_PROJECTOR)


def projector_words(args: Sequence[str], projector: Path | None) -> tuple[str, ...]:
    if projector is None or refuses_projector(args):
        return ()
    return flags.PROJECTOR.names[-1], str(projector)


def draft_words(args: Sequence[str], draft: Path | None, heads: Sequence[Path]) -> tuple[str, ...]:
    """For the draft that goes with a model, or else for one of `heads` that `args` call for."""
    given = Flags(tuple(args), {}, None)
    if given.value(flags.DRAFT_MODEL) or given.value(flags.DRAFT_HUB_REPO):
        return ()
    types = ",".join(given.values(_SPECULATION)).split(",")
    if draft and (types == ["none"] or old_builds.is_old(inspect(Model(cmd=installed_server())))):
        return ()
    chosen = draft or _head_for(types, heads)
    return (flags.DRAFT_MODEL.names[-1], str(chosen)) if chosen else ()


def _head_for(types: Sequence[str], heads: Sequence[Path]) -> Path | None:
    """Of several, the one nearest to the repository's top, which is the one that -hf takes."""
    wanted = {_HEAD_FOR[name] for name in types if name in _HEAD_FOR}
    for path in sorted(heads, key=lambda path: (len(path.parts), path)) if wanted else ():
        header = header_if_readable(path)
        if header and header.complete:
            kind = header.architecture if header.architecture in _HEAD_FOR.values() else ""
            if kind in wanted:
                return path
    return None
