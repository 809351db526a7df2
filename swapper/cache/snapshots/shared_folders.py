"""The folders of releases that had no tenants, in which several swappers' snapshots may mix.

A snapshot there names its `maker`, which is a digest of a config's path and a listen address. The
first release left even that out. The folders are named `COMMAND` or `COMMAND.1`. What no swapper
moves out of them stays until it has been unused for a week, or for `ttl` if that is longer.
Everything here blocks.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

from swapper.cache.records import Snapshot
from swapper.cache.snapshots import files, folders
from swapper.cache.snapshots.tenancy import Tenancy
from swapper.cache.snapshots.tenants import Note
from swapper.system import locks
from swapper.system.hashing import digest

_USUAL_HOSTS = ("127.0.0.1", "0.0.0.0", "", "localhost", "[::]", "[::1]")
_USUAL_PORTS = ("8080", "8443", "0")


def under(root: Path) -> list[Path]:
    return [folder for folder in folders.under(root) if not folders.tenant_of(folder)]


def scan(root: Path) -> list[Snapshot]:
    """The snapshots in a root's shared folders. Raises OSError."""
    return [snapshot for folder in under(root) for snapshot in files.scan(folder)]


def own_among(snapshots: list[Snapshot], tenancy: Tenancy) -> list[Snapshot]:
    """The snapshots of this config at any address, and unsigned ones of one of its commands."""
    makers = _own_makers({_maker_of(snapshot) for snapshot in snapshots} - {""}, tenancy.note)

    def is_own(snapshot: Snapshot) -> bool:
        if snapshot.maker:
            return _maker_of(snapshot) in makers
        return folders.key_of(snapshot.path.parent) in tenancy.commands

    return list(filter(is_own, snapshots))


def move_in(snapshots: list[Snapshot], tenancy: Tenancy) -> list[Snapshot]:
    """Move snapshots to the tenant's folders, but not from under a swapper that runs."""
    moved = []
    for folder in {snapshot.path.parent for snapshot in snapshots}:
        target = folders.of_tenant(tenancy.root, folders.key_of(folder), tenancy.id)
        with contextlib.suppress(OSError), locks.if_free(folder) as is_free:
            if not is_free:
                continue
            folders.make(target)
            for old in (snapshot for snapshot in snapshots if snapshot.path.parent == folder):
                new = replace(old, path=target / old.path.name, maker=None)
                files.move(old.path, new)
                moved.append(new)
            folder.rmdir()  # if that was all
    return moved


def move_in_unsigned(fits: Callable[[Snapshot], bool], tenancy: Tenancy) -> list[Snapshot]:
    """Move in the snapshots that name no maker, and have turned out to fit one of the models."""
    with contextlib.suppress(OSError):
        return move_in([s for s in scan(tenancy.root) if not s.maker and fits(s)], tenancy)
    return []


def _maker_of(snapshot: Snapshot) -> str:
    """A snapshot's maker, without the number that the second of two like swappers added."""
    return (snapshot.maker or "").partition(".")[0]


def _own_makers(makers: Collection[str], me: Note) -> set[str]:
    """A digest can't be read, so the addresses that this config may have had are tried."""
    own: set[str] = set()
    for address in _likely_addresses(me.address):
        if len(own) == len(makers):
            break
        if (maker := digest(me.config, address)[:16]) in makers:
            own.add(maker)
    return own


def _likely_addresses(address: str) -> Iterator[str]:
    host, _, port = address.rpartition(":")
    yield address
    for other_host in _USUAL_HOSTS:
        for other_port in (port, *_USUAL_PORTS):
            yield f"{other_host}:{other_port}"
    for number in range(1 << 16):
        yield f"{host}:{number}"
