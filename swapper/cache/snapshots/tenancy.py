"""This swapper's place among the tenants of a snapshot root. Everything here blocks.

`ID.tenant` holds a tenant's note, and is locked for as long as that swapper runs.
"""

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from swapper.cache.snapshots import files, folders, tenants
from swapper.cache.snapshots.tenants import Note, Tenant
from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.engines.launch import command_key
from swapper.engines.origin import Parts
from swapper.system import locks, presence
from swapper.system.file_system import create_private, make_private_folder
from swapper.system.hashing import checksum, digest

_NOTE = re.compile(r"[0-9a-f]{8}\.tenant")


def note_path(root: Path, tenant_id: str) -> Path:
    return root / f"{tenant_id}.tenant"


class Tenancy:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.id = ""
        self.note = Note()
        self.commands: frozenset[str] = frozenset()  # the keys of those in the config
        self._models: Mapping[str, Model] = {}
        self._lock: locks.Lock | None = None

    def describe(self, config: str, address: str, ttl: float, models: Mapping[str, Model]) -> None:
        """Say who this swapper is, at its start and after each reload."""
        self._models = models
        self.commands = frozenset(map(command_key, models.values()))
        content = self.note.content
        with contextlib.suppress(OSError):
            if presence.is_file(Path(config)):
                content = checksum(Path(config))
        self.note = Note(config, address, content, ttl)
        self.id = self.id or self._first_id_but(())
        if self._is_held():
            with contextlib.suppress(OSError), locks.turn(self.root):
                self._write_note()

    def hold(self) -> None:
        """Become the tenant that this swapper was before, or else a new one. Raises OSError."""
        if self._is_held():
            return
        self.release()
        make_private_folder(self.root)
        with locks.turn(self.root):
            found = self.tenants_of(self.root)
            taken = [tenant.id for tenant in found]
            own = tenants.own_among(found, self.note, self.commands)
            if own:
                self.id = own.id
            elif self.id in taken:
                self.id = self._first_id_but(taken)
            path = note_path(self.root, self.id)
            if not presence.exists(path):
                create_private(path).close()
            self._lock = locks.take(path)
            with contextlib.suppress(OSError):  # a read-only disk still restores
                self._write_note()
        if own and own.note.config and not own.has_this_config:
            for root in folders.roots_used_by(own.note.config, None):
                folders.roots_used_by(self.note.config, root)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def holds(self, root: Path) -> bool:
        return self._is_held() and os.path.realpath(root) == os.path.realpath(self.root)

    def tenants_of(self, root: Path) -> list[Tenant]:
        """A root's tenants. Call it within `locks.turn`, as it tries locks. Raises OSError."""
        commands: defaultdict[str, set[str]] = defaultdict(set)
        for folder in folders.under(root):
            if tenant_id := folders.tenant_of(folder):
                commands[tenant_id].add(folders.key_of(folder))
        noted = {path.stem for path in root.iterdir() if _NOTE.fullmatch(path.name)}
        return [self._read(root, name, commands[name]) for name in sorted({*noted, *commands})]

    def _read(self, root: Path, tenant_id: str, commands: set[str]) -> Tenant:
        path = note_path(root, tenant_id)
        is_running = False
        try:
            with locks.if_free(path) as is_free:
                is_running = not is_free
            note = msgspec.json.decode(path.read_bytes(), type=Note)
        except (FileNotFoundError, PermissionError, ValueError):
            note = Note()
        if not note.config or note.version != tenants.VERSION:
            is_own = tenant_id == self._first_id_but(()) and note.version == tenants.VERSION
            return Tenant(tenant_id, Note(), frozenset(commands), is_running, is_own)
        is_config_gone = _is_missing(Path(note.config))
        had_no_config = _is_home(note.config)
        may_be_former = not is_running and (is_config_gone or had_no_config)
        its_folders = [folders.of_tenant(root, key, tenant_id) for key in commands]
        return Tenant(
            id=tenant_id,
            note=note,
            commands=frozenset(commands),
            is_running=is_running,
            has_this_config=os.path.realpath(note.config) == os.path.realpath(self.note.config),
            is_config_gone=is_config_gone,
            has_run_here=bool(folders.roots_used_by(note.config, None)),
            had_no_config=had_no_config,
            has_only_our_models=may_be_former and self._runs_all_models_in(its_folders),
        )

    def _runs_all_models_in(self, their_folders: list[Path]) -> bool:
        """Whether the folders hold snapshots, and this config has the model of each.

        That is a model with the same id, whose command is the same or makes the same caches.
        """
        try:
            snapshots = [snapshot for folder in their_folders for snapshot in files.scan(folder)]
        except OSError:
            return False
        parts: dict[str, Parts | None] = {}  # by model id
        for snapshot in snapshots:
            key = folders.key_of(snapshot.path.parent)
            if snapshot.origin is None:
                if key not in self.commands:
                    return False
                continue
            model = self._models.get(snapshot.origin.model)
            if model is None:
                return False
            if command_key(model) != key:
                if model.id not in parts:
                    parts[model.id] = engine_for(model).cache_parts()
                if parts[model.id] != snapshot.origin.command:
                    return False
        return bool(snapshots)

    def _is_held(self) -> bool:
        path = note_path(self.root, self.id)
        return self._lock is not None and self._lock.is_on(path)

    def _first_id_but(self, taken: Iterable[str]) -> str:
        ids = (digest(self.note.config, number)[:8] for number in itertools.count())
        return next(tenant_id for tenant_id in ids if tenant_id not in taken)

    def _write_note(self) -> None:
        """Write the note in place, as a new file would not be the one that is locked."""
        data = msgspec.json.encode(self.note)
        with note_path(self.root, self.id).open("r+b") as file:
            if file.read() != data:
                file.seek(0)
                file.write(data)
                file.truncate()


def _is_home(config: str) -> bool:
    """A swapper that was given neither a config nor models goes by its user's home."""
    with contextlib.suppress(RuntimeError):
        return Path(config) == Path.home()
    return False


def _is_missing(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
