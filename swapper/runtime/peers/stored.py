"""The peers' last lists, kept in a file so that their models are served at once after a restart."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import anyio
import msgspec
from anyio.to_thread import run_sync

from swapper.config.listed import Listed
from swapper.system.file_system import make_private_folder
from swapper.system.hashing import digest
from swapper.system.storage import explain, state_home, write_atomically
from swapper.telemetry.events import Events


class PeerList(msgspec.Struct, frozen=True):
    fetched_at: Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # Unix time
    rows: tuple[Listed, ...]


class _File(msgspec.Struct):
    version: Literal[1]
    lists: dict[str, PeerList]  # by source


class StoredLists:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._path = Path()
        self._lists: dict[str, PeerList] = {}
        self._writing = anyio.Lock()

    async def open(self, config_name: str) -> None:
        """A file that can't be read costs nothing that the next fetch won't bring."""
        self._path = state_home() / "peers" / f"{digest(config_name)}.json"
        with contextlib.suppress(OSError, ValueError, RecursionError):
            data = await anyio.Path(self._path).read_bytes()
            self._lists = msgspec.json.decode(data, type=_File).lists

    def get(self, source: str) -> PeerList | None:
        return self._lists.get(source)

    async def keep(self, lists: dict[str, PeerList]) -> None:
        """The file is written only when the models have changed, so that a disk can sleep."""
        lasting = {source: _without_status(fetched) for source, fetched in lists.items()}
        has_changed = _rows_of(lasting) != _rows_of(self._lists)
        self._lists = lasting
        if not has_changed:
            return
        async with self._writing:
            try:
                await run_sync(self._write, _File(version=1, lists=self._lists))
            except OSError as error:
                self._events.warn(f"A restart will forget the peers' models. {explain(error)}")

    def _write(self, content: _File) -> None:
        make_private_folder(self._path.parent)
        write_atomically(self._path, msgspec.json.encode(content))


def _without_status(fetched: PeerList) -> PeerList:
    return PeerList(fetched.fetched_at, tuple(replace(row, status="") for row in fetched.rows))


def _rows_of(lists: dict[str, PeerList]) -> dict[str, tuple[Listed, ...]]:
    return {source: fetched.rows for source, fetched in lists.items()}
