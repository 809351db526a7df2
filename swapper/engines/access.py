"""Who gets in at a server's own port, as found by asking it with and without a key."""

from dataclasses import dataclass, field

from swapper.system.machine import Machine

# llama-server guards the first. Most other servers lack it, and their key guards the second.
GUARDED_PATHS = ("/props", "/v1/models")
PATIENCE = 5
_REFUSED = (401, 403)
_NOT_READY = (None, 503)


@dataclass(frozen=True)
class Keys:
    """The keys that a server may ask for."""

    added: str | None = None  # made up by swapper for this process; a wrapper may have dropped it
    own: str | None = None  # of the model's command
    has_own: bool = False  # also where swapper can't read that key


@dataclass(frozen=True)
class Access:
    auth: dict[str, str] = field(default_factory=dict)  # the headers with which swapper gets in
    has_own_key: bool = False  # which clients must send, unless swapper has keys of its own
    is_open: bool | None = None  # to anyone. None until the server has answered


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


async def try_port(machine: Machine, url: str, keys: Keys) -> Access:
    """Test whether the port is closed, and find the key that opens it."""
    for path in GUARDED_PATHS:
        status = await machine.status_of(url + path, PATIENCE)
        if status != 404:
            break
    if status in _NOT_READY:
        return Access(bearer(keys.own or keys.added), keys.has_own)
    if status not in _REFUSED:
        return Access(bearer(keys.own), keys.has_own, is_open=True)
    if (
        keys.added
        and await machine.status_of(url + path, PATIENCE, bearer(keys.added)) not in _REFUSED
    ):
        return Access(bearer(keys.added), keys.has_own, is_open=False)
    return Access(bearer(keys.own), has_own_key=True, is_open=False)
