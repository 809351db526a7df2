"""What lies under a snapshot root outside the folders that this swapper holds. It all blocks."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from swapper.cache.records import Left, Record, Snapshot
from swapper.cache.snapshots import files, folders, shared_folders, tenants
from swapper.cache.snapshots.tenancy import Tenancy, note_path
from swapper.cache.snapshots.tenants import Tenant
from swapper.config.sections import Snapshots
from swapper.system import locks


@dataclass
class Survey:
    """Where the snapshots lie that are to be forgotten."""

    own_folders: list[Path] = field(default_factory=list)
    own_in_shared: list[Snapshot] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)

    def leave(self, snapshots: Iterable[Snapshot], config: str, *, is_running: bool) -> None:
        conversations: defaultdict[Path, set[str]] = defaultdict(set)
        for snapshot in snapshots:
            conversations[snapshot.path.parent].add(snapshot.record.conversation)
        if conversations:
            count = len(set().union(*conversations.values()))
            self.left.append(Left(count, config, is_running, sorted(map(str, conversations))))


def survey(tenancy: Tenancy, is_meant: Callable[[Record], bool]) -> Survey:
    """Look in every root that this config has had. Raises OSError.

    Other configs' roots are searched only for configs that are gone, as one may have become this.
    """
    found = Survey()
    used = _existing([tenancy.root, *folders.roots_used_by(tenancy.note.config, None)])
    for root in used.values():
        _survey_tenants(found, root, tenancy, is_meant)
        _survey_shared_folders(found, root, tenancy, is_meant)
    for real_path, root in _existing(folders.roots_of_all_configs()).items():
        if real_path not in used:
            with contextlib.suppress(OSError):
                _survey_orphans(found, root, tenancy, is_meant)
    return found


def _existing(roots: Iterable[Path]) -> dict[str, Path]:
    """The roots that exist, by their real paths. Of two names for one, the first is kept."""
    found: dict[str, Path] = {}
    for root in roots:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            root.stat()
            found.setdefault(os.path.realpath(root), root)
    return found


def _survey_tenants(
    found: Survey, root: Path, tenancy: Tenancy, is_meant: Callable[[Record], bool]
) -> None:
    with locks.turn(root):
        present = tenancy.tenants_of(root)
    if tenancy.holds(root):
        own = next((tenant for tenant in present if tenant.id == tenancy.id), None)
    else:
        own = tenants.own_among(present, tenancy.note, tenancy.commands)
    for tenant in present:
        if tenant is own or (tenants.is_twin(tenant, tenancy.note) and not tenant.is_running):
            found.own_folders += _folders_of(root, tenant)
        else:
            _leave_tenant(found, root, tenant, is_meant)


def _survey_orphans(
    found: Survey, root: Path, tenancy: Tenancy, is_meant: Callable[[Record], bool]
) -> None:
    with locks.turn(root):
        present = tenancy.tenants_of(root)
    for tenant in present:
        if tenant.is_config_gone and not tenant.is_running:
            if tenants.is_twin(tenant, tenancy.note):
                found.own_folders += _folders_of(root, tenant)
            else:
                _leave_tenant(found, root, tenant, is_meant)


def _leave_tenant(
    found: Survey, root: Path, tenant: Tenant, is_meant: Callable[[Record], bool]
) -> None:
    theirs = []
    for folder in _folders_of(root, tenant):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            theirs += [snapshot for snapshot in files.scan(folder) if is_meant(snapshot.record)]
    found.leave(theirs, tenant.note.config, is_running=tenant.is_running)


def _survey_shared_folders(
    found: Survey, root: Path, tenancy: Tenancy, is_meant: Callable[[Record], bool]
) -> None:
    unused = []
    for folder in shared_folders.under(root):
        meant = [snapshot for snapshot in files.scan(folder) if is_meant(snapshot.record)]
        with locks.if_free(folder) as is_free:
            if is_free:
                unused += meant
                files.delete(files.unfinished(folder, files.scan(folder)))
            else:
                found.leave(meant, "", is_running=True)
    own = shared_folders.own_among(unused, tenancy)
    found.own_in_shared += own
    found.leave(set(unused).difference(own), "", is_running=False)


def _folders_of(root: Path, tenant: Tenant) -> list[Path]:
    return [folders.of_tenant(root, key, tenant.id) for key in tenant.commands]


def clear_expired(tenancy: Tenancy, now: float) -> None:
    """Delete what a stopped swapper would itself delete at its next start, which may never come."""
    root = tenancy.root
    with contextlib.suppress(OSError), locks.turn(root):
        for tenant in tenancy.tenants_of(root):
            if tenant.is_running or tenant.id == tenancy.id or not tenant.note.config:
                continue
            emptied = [_clear(folder, tenant.note.ttl, now) for folder in _folders_of(root, tenant)]
            if all(emptied):
                note_path(root, tenant.id).unlink()
        if own_ttl := tenancy.note.ttl:  # their makers' ttl is not known
            for folder in shared_folders.under(root):
                _clear(folder, max(own_ttl, Snapshots().ttl), now)


def _clear(folder: Path, ttl: float, now: float) -> bool:
    """Delete a folder's expired snapshots. Returns whether the folder has gone too."""
    with contextlib.suppress(OSError), locks.if_free(folder) as is_free:
        if is_free:
            whole = files.scan(folder)
            files.delete(files.unfinished(folder, whole))
            for snapshot in whole:
                if 0 < ttl < now - snapshot.used_at:
                    files.delete(files.parts_of(snapshot.path))
            folder.rmdir()
            return True
    return False
