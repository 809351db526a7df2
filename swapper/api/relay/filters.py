"""A model's `useModelName` and `filters`, applied to a JSON request in llama-swap's order."""

import copy
from typing import Any

from swapper.api.dialects.body import Body
from swapper.config.sections import Filters

_ABSENT = object()


def apply_filters(body: Body, filters: Filters, asked_for: str, model_name: str) -> Body:
    changes = [(path, _ABSENT) for path in (*filters.strip_params, *filters.old_strip_params)]
    changes += sorted(filters.set_params.items())
    changes += sorted(filters.set_params_by_id.get(asked_for, {}).items())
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
    else:
        holder[place] = copy.deepcopy(value)  # a later path may reach into it
