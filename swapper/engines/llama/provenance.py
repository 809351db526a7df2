"""What has shaped a running llama-server's caches, which decides the snapshots that it may take.

Everything here blocks, and every hash is part of the snapshots' format.
"""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from swapper.config.types import Model
from swapper.engines.base import Provenance
from swapper.engines.launch import command_key
from swapper.engines.llama import flags
from swapper.engines.llama.command import harmless, identity, resolve, wrapped
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.server.probe import server_identity, server_parts
from swapper.engines.llama.server.sighting import Sighting
from swapper.engines.origin import IMAGE, Origin, Parts
from swapper.system.hashing import digest
from swapper.system.storage import stamps

MOST_EARLIER_COMMANDS = 4096


@dataclass(frozen=True)
class LlamaProvenance(Provenance):
    sighting: Sighting

    def changed_file(self) -> str:
        server = self.sighting.server
        plan = self.sighting.plan
        if server and not server.shows_everything:  # its files were unknown before it ran
            now = wrapped.stamps_of(resolve.input_files(server))
            return next(iter(wrapped.changed_after(now, plan.made_at)), "")
        changed = wrapped.changed_files(plan.inputs)
        if changed:
            return changed[0]
        return super().changed_file() if server else ""

    def origin(self) -> Origin:
        sighting = self.sighting
        parts = server_parts(self.capabilities, sighting.command)
        if sighting.command.options is not None:
            parts["llama.cpp"] = digest(parts["llama.cpp"], stamps(sighting.libraries))
        if not sighting.is_in_sight():
            hidden = sighting.hidden
            parts |= self._hidden_parts
            if hidden.process and hidden.process.has_slots_mounted:
                parts |= resolve.parts_in_container(hidden.process)
            if hidden.container:
                parts[IMAGE] = digest(hidden.container.image)
        model = self.engine.model
        return Origin(model.id, resolve.cache_parts(model, sighting.server), parts)

    def portable_identity(self) -> str:
        server = self.sighting.server
        model = self.engine.model
        if server and not server.shows_everything:
            model = resolve.as_direct(server)
        files = identity.portable_identity(model, self._model_path)
        if self._hidden_parts:
            return digest(files, self.capabilities.identity, self._hidden_parts)
        return digest(files, self.capabilities.identity)

    def earlier_identities(self, keys: Container[str], *, portable: bool) -> Iterator[str]:
        """Only a hash of the whole command names a snapshot that has no `Origin`.

        So this tries the command, and what it was before harmless flags were added.
        """
        identify = identity.portable_identity if portable else identity.local_identity
        commands = _with_fewer_flags(self.engine.model)
        for earlier in itertools.islice(commands, MOST_EARLIER_COMMANDS):
            if command_key(earlier) in keys:
                files = identify(earlier, self._model_path)
                yield digest(files, self.capabilities.identity)
                if Flags.of(earlier).program:  # then the server may not have been tried out
                    yield digest(files, server_identity(self.capabilities, None))

    @property
    def _model_path(self) -> str:
        """The model's file, as the server names it."""
        return str(self.capabilities.props.get("model_path", ""))

    @cached_property
    def _hidden_parts(self) -> Parts:
        """What shapes the caches of a server that is out of sight. Raises Unseen."""
        if self.sighting.is_in_sight():
            return {}
        return self.sighting.hidden.parts(self._model_path)


def _with_fewer_flags(model: Model) -> Iterator[Model]:
    """The model with each choice of its harmless flags left out.

    A projector counts as harmless here, as the caches made without one hold only text.
    """
    groups = list(flags.groups(model.cmd))
    names = {at: flags.normalized(group[0]) for at, group in enumerate(groups) if at}
    spare = [at for at, n in names.items() if harmless.is_flag(n) or n in flags.PROJECTOR.names]
    for count in range(len(spare) + 1):
        for dropped in itertools.combinations(spare, count):
            kept = (group for at, group in enumerate(groups) if at not in dropped)
            yield replace(model, cmd=tuple(word for group in kept for word in group))
