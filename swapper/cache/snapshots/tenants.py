"""Which snapshots are this swapper's, where several keep theirs under one root. Pure.

Each swapper is a tenant of the root. Its folders bear its id, and a note says which config it has.
"""

from collections.abc import Collection
from dataclasses import dataclass

import msgspec

VERSION = 1


class Note(msgspec.Struct, frozen=True):
    """What a tenant has written down about itself."""

    config: str = ""  # the path of its config, or of the folder that stands for one
    address: str = ""
    content: str = ""  # a checksum of the config, if that is a file
    ttl: float = 0  # of its snapshots; 0 for none
    version: int = VERSION


@dataclass(frozen=True)
class Tenant:
    """A tenant as another swapper finds it."""

    id: str
    note: Note  # blank where it can't be read
    commands: frozenset[str] = frozenset()  # the keys of those that it has folders for
    is_running: bool = False
    has_this_config: bool = False  # by its path
    is_config_gone: bool = False
    has_run_here: bool = False  # so a missing config is not just out of sight, as in a container
    had_no_config: bool = False
    has_only_our_models: bool = False  # it has snapshots, and this config runs the model of each


def own_among(tenants: Collection[Tenant], me: Note, commands: Collection[str]) -> Tenant | None:
    """The tenant that this swapper was in its earlier runs."""

    def likeness(tenant: Tenant) -> tuple[bool, bool, int]:
        shared = tenant.commands.intersection(commands)
        return tenant.note.address == me.address, tenant.note.content == me.content, len(shared)

    stopped = [tenant for tenant in tenants if not tenant.is_running]
    same = [tenant for tenant in stopped if tenant.has_this_config]
    former = [tenant for tenant in stopped if _has_become(tenant, me)]
    return max(same or former, key=likeness, default=None)


def _has_become(tenant: Tenant, me: Note) -> bool:
    """Whether the tenant's config was moved or renamed to this one, or this one is its first.

    The address alone shows nothing, as most swappers have the default one. A config may also be
    gone only for a while, as on another branch or on a disk that is not mounted.
    """
    if tenant.had_no_config:
        return tenant.note.address == me.address and tenant.has_only_our_models
    if not tenant.is_config_gone:
        return False
    if me.content and tenant.note.content == me.content:
        return True
    return tenant.has_run_here and tenant.has_only_our_models


def is_twin(tenant: Tenant, me: Note) -> bool:
    """Whether it is a further run of this very config, as when two were started at once."""
    if tenant.note.content != me.content:
        return False
    return tenant.has_this_config or (tenant.is_config_gone and bool(me.content))
