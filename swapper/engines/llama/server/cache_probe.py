"""Trying a running server's caches out with a few tokens, as no route describes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from swapper.engines.capabilities import EngineError, FileSizes, Lora
from swapper.engines.llama.server.client import LlamaClient
from swapper.system import presence
from swapper.system.file_system import is_in_use, patiently
from swapper.system.storage import new_snapshot_path

_TOKENS = list(range(1, 13))  # enough for a checkpoint, which falls 4 before a prompt's end


class WrongFolder(Exception):
    """The server saved a slot, but not where swapper looks."""


@dataclass(frozen=True)
class CacheProbe:
    """Trials of a server's caches, which run in slot 0 before any request has."""

    server: LlamaClient
    lora: Lora

    async def likeliest_tokens(self) -> Any:
        """The likeliest tokens after a fixed prompt, which show what a command may hide."""
        options = {"n_probs": 5, "temperature": 0, "cache_prompt": False}
        answer = await self.server.evaluate(0, [1, 2, 3, 4], self.lora, **options)
        return answer.get("completion_probabilities") if isinstance(answer, dict) else None

    async def saved_size(self, folder: Path) -> int:
        """The size of a trial save. Raises WrongFolder, or PermissionError if it can't be read."""
        path = new_snapshot_path(folder)
        try:
            _, size = await self.server.save(0, path.name)
            if not presence.exists(path):
                raise WrongFolder
            path.open("rb").close()
            if not size:
                raise EngineError("it wrote nothing", 500)
            return size
        finally:
            if presence.exists(path):
                with anyio.CancelScope(shield=True):
                    await run_sync(_delete, path)

    async def clears_idle_slots(self, slots: int) -> bool:
        """Whether a request in one slot empties the idle ones. Slot 0 must hold something."""
        if slots > 1:
            await self.server.reset(1, self.lora)
            await self.server.erase(1)
        return await self.server.erase(0) == 0

    async def file_sizes(self, folder: Path) -> FileSizes:
        sizes = []
        for count in (1, 2, len(_TOKENS)):
            await self.server.evaluate(0, _TOKENS[:count], self.lora, cache_prompt=False)
            sizes.append(await self.saved_size(folder))
        one, two, all_of_them = sizes
        # Where the two rates differ, the higher one never takes a partial file for a whole one.
        per_token = max(two - one, (all_of_them - two) / (len(_TOKENS) - 2))
        return FileSizes(one - per_token, per_token, has_checkpoints=per_token > two - one)

    async def can_cut_back(self) -> bool:
        """Whether a live slot can lose its last tokens, which a recurrent state can't."""
        await self.server.evaluate(0, _TOKENS, self.lora, cache_prompt=False)
        return await self._reused([*_TOKENS[:-2], 20, 21]) == len(_TOKENS) - 2

    async def fills_slots_from_ram(self) -> bool:
        """Whether a pinned request gets a prompt that had left its slot, whoever sent that."""
        await self._reused(_TOKENS)
        await self._reused([20])
        return await self._reused([*_TOKENS, 21]) > 0

    async def _reused(self, tokens: list[int]) -> int:
        answer = await self.server.evaluate(0, tokens, self.lora, cache_prompt=True)
        return int(answer.get("timings", {}).get("cache_n", 0))


def _delete(path: Path) -> None:
    """One that another program keeps open goes with the next start's unfinished files."""
    try:
        patiently(path.unlink)
    except OSError as error:
        if not is_in_use(error):
            raise
