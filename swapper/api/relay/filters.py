"""A model's `useModelName` and `filters`, applied to a JSON request in llama-swap's order."""

import copy
from dataclasses import dataclass
from typing import Any

from swapper.api.dialects.body import Body
from swapper.config.sections import Filters

_ABSENT = object()


@dataclass(frozen=True)
class _Default:
    """A value that is set only where the request has none."""

    value: Any


def apply_filters(body: Body, filters: Filters, asked_for: str, model_name: str) -> Body:
    changes = [(path, _ABSENT) for path in (*filters.strip_params, *filters.old_strip_params)]
    changes += _settings(filters.set_params)
    changes += _settings(filters.set_params_by_id.get(asked_for, {}))
    if not changes and not model_name:
        return body
    changed = Body(dict(body.fields))
    if model_name:
        changed.fields["model"] = model_name
    for path, value in changes:
        first, *rest = path.split(".")
        if first != "model":
            if rest and first in changed.fields:
                changed.fields[first] = changed.get(first)
            _put(changed.fields, [first, *rest], value)
    return changed


def _settings(block: dict[str, Any]) -> list[tuple[str, Any]]:
    """By path. One that ends in `?` gives a default, unless the block also has it without."""
    defaults = {path[:-1]: _Default(value) for path, value in block.items() if path.endswith("?")}
    forced = {path: value for path, value in block.items() if not path.endswith("?")}
    return sorted((defaults | forced).items())


def _put(holder: Any, path: list[str], value: Any) -> None:
    name, *rest = path
    place: Any = name
    if isinstance(holder, list):
        if not name.isdecimal() or int(name) >= len(holder):
            return
        place = int(name)
    elif name not in holder and value is _ABSENT:
        return
    if rest:
        inner = holder[place] if isinstance(holder, list) else holder.get(place)
        if not isinstance(inner, dict | list) and value is not _ABSENT:
            inner = holder[place] = {}
        if isinstance(inner, dict | list):
            _put(inner, rest, value)
    elif value is _ABSENT:
        del holder[place]
    elif not isinstance(value, _Default):
        holder[place] = copy.deepcopy(value)  # a later path may reach into it
    elif isinstance(holder, dict):
        holder.setdefault(place, copy.deepcopy(value.value))
