"""What a question about usage means: its period, its grouping and its keys. Pure."""

import math
from collections.abc import Iterable, Mapping
from typing import cast, get_args

from swapper.config.types import Config
from swapper.config.units import parse_duration
from swapper.errors import Refusal, printable, quote
from swapper.service.usage.database import Key, kept_since
from swapper.service.usage.figures import Grouping
from swapper.system.hashing import owner_for

IS_OFF = "No usage is kept, as the config has `history: false`."


def parse_period(text: str | None) -> float:
    """Seconds, from a duration or `all`. Raises Refusal."""
    if text == "all":
        return math.inf
    try:
        return parse_duration((text or "7d")[:100])
    except ValueError as error:
        raise Refusal("invalid_request", printable(f"since: {error}, or all.")) from None


def parse_grouping(text: str | None) -> Grouping:
    """Raises Refusal."""
    if text and text not in get_args(Grouping):
        raise Refusal("invalid_request", f"Usage can't go by {quote(text)}. Use model, key or day.")
    return cast(Grouping, text or "model")


def start_of(seconds: float, keep: float, now: float) -> float:
    """The Unix time at which a period of this length begins, as far as it is kept."""
    return max(now - seconds, kept_since(keep, now), 0)


def key_names(config: Config) -> dict[str, str]:
    """The name of each of the config's keys by its digest. It is empty if the key has none."""
    return {owner_for(key.secret): key.name for key in config.api_keys.values()}


def keys_called(name: str | None, stored: Iterable[Key], names: Mapping[str, str]) -> set[str]:
    """The digests of the keys that a report shows with this name or id. None means all."""
    if name is None:
        return {key.digest for key in stored}
    found = {key.digest for key in stored if name in (key.id, names.get(key.digest, key.name))}
    return found | {digest for digest, known_as in names.items() if known_as and known_as == name}
