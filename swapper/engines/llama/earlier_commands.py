"""Finding the snapshots that have no `Origin`, which only a hash of the whole command names."""

import itertools
from collections.abc import Container, Iterator
from dataclasses import replace

from swapper.config.types import Model
from swapper.engines.capabilities import Capabilities
from swapper.engines.launch import command_key
from swapper.engines.llama import flags, harmless, identity
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.probe import server_identity
from swapper.system.hashing import digest

MOST_TRIED = 4096


def identities(
    model: Model, found: Capabilities, keys: Container[str], *, portable: bool
) -> Iterator[str]:
    """Of the command, and of what it was before harmless flags were added. It blocks."""
    identify = identity.portable_identity if portable else identity.local_identity
    for earlier in itertools.islice(_with_fewer_flags(model), MOST_TRIED):
        if command_key(earlier) in keys:
            files = identify(earlier, found.props.get("model_path", ""))
            yield digest(files, found.identity)
            if Flags.of(earlier).program:  # then the server may not have been tried out
                yield digest(files, server_identity(found, None))


def _with_fewer_flags(model: Model) -> Iterator[Model]:
    """A projector is among them, as the caches made without one hold only text."""
    groups = list(flags.groups(model.cmd))
    names = {at: flags.normalized(group[0]) for at, group in enumerate(groups) if at}
    spare = [at for at, n in names.items() if harmless.is_flag(n) or n in flags.PROJECTOR.names]
    for count in range(len(spare) + 1):
        for dropped in itertools.combinations(spare, count):
            kept = (group for at, group in enumerate(groups) if at not in dropped)
            yield replace(model, cmd=tuple(word for group in kept for word in group))
