"""Several config files as one, as llama-swap's -config-dir merges them."""

from dataclasses import replace

from swapper.config.document import Entries, Items, Node, Scalar, child_key, is_empty
from swapper.config.problems import ConfigError

_DEFINED_ONCE = {"models", "peers", "profiles", "selectors"}
_DEFINED_ONCE |= {"groups", "routing.router.settings.groups"}


def merge(first: Entries, second: Entries, key: str = "") -> Entries:
    merged = Entries(first.place, dict(first.entries), second.key_places | first.key_places)
    for name, value in second.entries.items():
        here = child_key(key, name)
        earlier = first.entries.get(name)
        if earlier is None:
            merged.entries[name] = value
        elif key in _DEFINED_ONCE or (both := _combine(earlier, value, here)) is None:
            message = f"this is already set at {first.key_places[name]}. Keep one of the two"
            raise ConfigError.at(second.key_places[name], here, message)
        else:
            merged.entries[name] = both
    return merged


def _combine(first: Node, second: Node, key: str) -> Node | None:
    if is_empty(first) or is_empty(second):
        return second if is_empty(first) else first
    if isinstance(first, Entries) and isinstance(second, Entries):
        return merge(first, second, key)
    if isinstance(first, Items) and isinstance(second, Items):
        return replace(first, items=first.items + second.items)
    same = isinstance(first, Scalar) and isinstance(second, Scalar) and first.value == second.value
    return first if same else None
