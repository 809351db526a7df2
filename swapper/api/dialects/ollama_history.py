"""The `context` of /api/generate: a list of numbers that a client sends back to go on talking.

Ollama's numbers are tokens. These are the messages themselves, three bytes to a number, so that the
next turn is an ordinary chat, which finds its cache after a swap. The first number is the version.
"""

from collections.abc import Sequence

import msgspec

from swapper.errors import Refusal

_VERSION_1 = 0x737701
_WIDTH = 3


class Said(msgspec.Struct, array_like=True):
    role: str
    content: str
    thinking: str = ""


def encode(history: Sequence[Said]) -> list[int]:
    data = msgspec.json.encode(history)
    data += b" " * (-len(data) % _WIDTH)
    numbers = (int.from_bytes(data[at : at + _WIDTH]) for at in range(0, len(data), _WIDTH))
    return [_VERSION_1, *numbers]


def decode(context: Sequence[int]) -> list[Said]:
    """Raises Refusal."""
    if not context:
        return []
    try:
        if context[0] == _VERSION_1:
            data = b"".join(number.to_bytes(_WIDTH) for number in context[1:])
            return msgspec.json.decode(data, type=list[Said])
    except (ValueError, OverflowError):
        pass
    fix = "Send one back whole as it came, or leave it out to start anew"
    raise Refusal("invalid_request", f"This `context` is not from a reply of swapper's. {fix}.")
