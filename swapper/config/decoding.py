"""Turning the YAML tree into the dataclasses of `types`, guided by their annotations."""

import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, dataclass_transform, get_args, get_origin

from swapper.config.document import Entries, Items, Node, Scalar, child_key, is_empty, to_plain
from swapper.config.problems import Kind, Report


class IgnoredItem(ValueError):
    """A value that llama-swap passes over, and so only earns a warning."""

    def __init__(self, message: str, kind: Kind = "problem") -> None:
        super().__init__(message)
        self.kind = kind  # of that warning


@dataclass(frozen=True, eq=False)
class Parsed:
    """Marks a type whose value comes from a scalar's text by `parse`, which raises ValueError."""

    parse: Callable[[str], Any]
    json_types: tuple[str, ...] = ("string",)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Section:
    """A map in the file, as a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


def key(default: Any, doc: str, *, name: str = "", unused: str = "", lenient: bool = False) -> Any:
    """A field that the file may set.

    `unused` says why swapper accepts it and doesn't act on it. A `lenient` key is ignored with a
    warning if its value is wrong, as releases that did not know the key have loaded such files.
    """
    metadata = {"doc": doc, "name": name, "unused": unused, "lenient": lenient}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def keys_of(kind: Any) -> dict[str, Field[Any]]:
    return {
        f.metadata["name"] or re.sub(r"_(.)", lambda m: m[1].upper(), f.name): f
        for f in fields(kind)
        if "doc" in f.metadata
    }


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the likeliest meant name, or nothing."""
    by_letters = {k.lower().replace("_", ""): k for k in known}
    letters = name.lower().replace("_", "").replace("-", "")
    close = difflib.get_close_matches(letters, by_letters, n=1, cutoff=0.7)
    return f'. Did you mean "{by_letters[close[0]]}"?' if close else ""


def _parse_bool(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "yes", "y", "on", "false", "no", "n", "off"):
        raise ValueError(f'"{text}" is neither true nor false. Write one of the two')
    return word in ("true", "yes", "y", "on")


def parse_int(text: str) -> int:
    if not re.fullmatch(r"[-+]?\d{1,18}(_\d{3})*(\.0)?", text.strip()):
        raise ValueError(f'"{text}" is not a whole number. Write digits only, like 5800')
    return int(text.strip().removesuffix(".0"))


def _parse_float(text: str) -> float:
    if not re.fullmatch(r"[-+]?(\d{1,18}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text.strip()):
        raise ValueError(f'"{text}" is not a number. Write it like 0.5')
    return float(text)


PLAIN_TYPES: dict[Any, Parsed] = {
    str: Parsed(str, ("string", "number")),
    bool: Parsed(_parse_bool, ("boolean",)),
    int: Parsed(parse_int, ("integer",)),
    float: Parsed(_parse_float, ("number",)),
}
_SHAPE_NAMES = {
    Scalar: "a single value",
    Items: "a list, with each item on a line that starts with `- `",
    Entries: "indented `key: value` lines",
}


def alternatives(kind: Any) -> tuple[Any, ...]:
    if get_origin(kind) in (Union, UnionType):
        return tuple(option for option in get_args(kind) if option is not NoneType)
    return (kind,)


def _shape(kind: Any) -> type[Node]:
    if is_dataclass(kind) or get_origin(kind) is dict:
        return Entries
    return Items if get_origin(kind) is tuple else Scalar


def _describe_shape(kind: Any) -> str:
    keys = f", with keys such as {', '.join(list(keys_of(kind))[:3])}" if is_dataclass(kind) else ""
    return _SHAPE_NAMES[_shape(kind)] + keys


def decode(node: Node, kind: Any, path: str, report: Report) -> Any:
    """The value, or MISSING after an error has been reported."""
    if kind is Any:
        return to_plain(node)
    if is_empty(node) and NoneType in get_args(kind):
        return None
    if is_empty(node) and _shape(kind) is Entries:
        node = Entries(node.place, {}, {})
    options = alternatives(kind)
    kind = next((option for option in options if isinstance(node, _shape(option))), None)
    if kind is None:
        wanted = " or ".join(_describe_shape(option) for option in options)
        report.error(path, f"this has the wrong shape. Write {wanted}")
        return MISSING
    if isinstance(node, Scalar):
        try:
            return _decode_scalar(node.text, kind)
        except ValueError as error:
            cause = ", or ".join([str(error), *(_describe_shape(o) for o in options if o != kind)])
            if isinstance(error, IgnoredItem):
                report.warn(path, cause, error.kind)
            else:
                report.error(path, cause)
            return MISSING
    if isinstance(node, Items):
        items = []
        for index, item in enumerate(node.items):
            report.places[f"{path}.{index}"] = item.place
            items.append(decode(item, get_args(kind)[0], f"{path}.{index}", report))
        return tuple(item for item in items if item is not MISSING)
    report.places.update((child_key(path, name), place) for name, place in node.key_places.items())
    if is_dataclass(kind):
        return _decode_section(node, kind, path, report)
    return {
        name: decode(value, get_args(kind)[1], child_key(path, name), report)
        for name, value in node.entries.items()
    }


def _decode_scalar(text: str, kind: Any) -> Any:
    if get_origin(kind) is Annotated:
        return get_args(kind)[1].parse(text)
    if get_origin(kind) is Literal:
        if (word := text.strip().lower()) not in get_args(kind):
            raise ValueError(f'"{text}" is not known. Write one of {", ".join(get_args(kind))}')
        return word
    return PLAIN_TYPES[kind].parse(text)


def _decode_section(node: Entries, kind: Any, path: str, report: Report) -> Any:
    known = keys_of(kind)
    values = {}
    for name, value in node.entries.items():
        here = child_key(path, name)
        if name not in known:
            hint = nearest(name, known)
            report.warn(here, f"swapper doesn't know this key, and ignores it{hint}")
        elif not is_empty(value):
            earlier_errors = len(report.errors)
            decoded = decode(value, known[name].type, here, report)
            if known[name].metadata["lenient"] and report.excuse(here, earlier_errors):
                continue
            values[known[name].name] = decoded
            if reason := known[name].metadata["unused"]:
                report.warn(here, f"this key has no effect: {reason}", "note")
    for name, spec in known.items():
        if spec.default is MISSING and spec.default_factory is MISSING and spec.name not in values:
            report.error(path, f"`{name}` is missing. Add it")
            return MISSING
    ignored = (
        f.name for f in known.values() if f.default is None and values.get(f.name) is MISSING
    )
    return kind(**values | dict.fromkeys(ignored))
