"""YAML as a tree of text with line numbers.

PyYAML's own loader can't be used: it reads `on` as true and `3.10` as 3.1, keeps the last of two
equal keys, and refuses an anchor that is defined twice. So only its parser runs, and a scalar
stays text until the key that it belongs to says what it is.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from swapper.config.problems import ConfigError, Place

MAX_DEPTH = 64

# llama-swap fills in `${env.X}` before it parses, so its braces may stand where YAML allows none.
_ENV_MACRO = re.compile(rb"\$\{(env\.\w+)\}")
_HIDDEN_MACRO = "$\ue000\\1\ue001".encode()
_BRACES = str.maketrans("\ue000\ue001", "{}")

_INTEGER = re.compile(r"[-+]?(0x[0-9a-fA-F_]{1,16}|0o?[0-7_]{1,22}|0|[1-9][0-9_]{0,24})")
_FLOAT = re.compile(r"[-+]?(\.\d+|\d+(\.\d*)?)([eE][-+]?\d{1,2})?")


@dataclass(frozen=True, slots=True)
class Scalar:
    place: Place
    text: str
    plain: bool  # unquoted, so it may mean a number, a boolean or nothing

    @property
    def value(self) -> str | int | float | bool | None:
        """The meaning that YAML 1.2 gives it where no key says otherwise."""
        if not self.plain:
            return self.text
        if self.text in ("", "~", "null", "Null", "NULL"):
            return None
        if self.text in ("true", "True", "TRUE", "false", "False", "FALSE"):
            return self.text.lower() == "true"
        if _INTEGER.fullmatch(self.text) and not self.text.endswith("_"):
            digits = self.text.replace("_", "")
            return int(digits, 8 if re.match(r"[-+]?0\d", digits) else 0)
        return float(self.text) if _FLOAT.fullmatch(self.text) else self.text


@dataclass(frozen=True, slots=True)
class Items:
    place: Place
    items: tuple["Node", ...]


@dataclass(frozen=True, slots=True)
class Entries:
    place: Place
    entries: dict[str, "Node"]
    key_places: dict[str, Place]


Node = Scalar | Items | Entries


def is_empty(node: Node) -> bool:
    return isinstance(node, Scalar) and node.value is None


def to_plain(node: Node) -> Any:
    if isinstance(node, Entries):
        return {name: to_plain(value) for name, value in node.entries.items()}
    return [to_plain(item) for item in node.items] if isinstance(node, Items) else node.value


def child_key(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def map_scalars(
    node: Node,
    key: str,
    change: Callable[[Scalar, str], Scalar],
    renames_keys_of: Callable[[str], bool],
) -> Node:
    """A copy of the tree with `change` applied to every value, and to the keys of some maps."""
    if isinstance(node, Scalar):
        return change(node, key)
    if isinstance(node, Items):
        items = (map_scalars(item, key, change, renames_keys_of) for item in node.items)
        return Items(node.place, tuple(items))
    changed = Entries(node.place, {}, {})
    for name, value in node.entries.items():
        place = node.key_places[name]
        new = change(Scalar(place, name, False), key).text if renames_keys_of(key) else name
        changed.entries[new] = map_scalars(value, child_key(key, new), change, renames_keys_of)
        changed.key_places[new] = place
    return changed


def events_of(data: bytes) -> Iterator[yaml.Event]:
    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    events: Iterator[yaml.Event] = yaml.parse(_ENV_MACRO.sub(_HIDDEN_MACRO, data), loader)
    return events


def parse(data: bytes, file: str, max_size: int) -> Entries:
    events = events_of(data)
    try:
        root = _Builder(events, file, max_size).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, data, file) from None
    except yaml.reader.ReaderError as error:
        line = data[: error.position].count(b"\n") + 1
        message = f"this is not UTF-8 text ({error.reason}). Save the file as UTF-8"
        raise ConfigError.at(Place(file, line), "", message) from None
    if is_empty(root):
        return Entries(Place(file, 1), {}, {})
    if not isinstance(root, Entries):
        raise ConfigError.at(root.place, "", "expected keys at the top level. Start with `models:`")
    return root


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes, file: str) -> ConfigError:
    for pasted, what in (("\u00a0", "a no-break space"), ("```", "a Markdown fence")):
        if (at := data.find(pasted.encode())) >= 0:
            cause = f"this is not valid YAML, and this line has {what}, as pasted text does"
            place = Place(file, data[:at].count(b"\n") + 1)
            return ConfigError.at(place, "", f"{cause}. Remove it")
    mark = error.problem_mark or error.context_mark
    if mark and re.search("escape|hexa?decimal", error.problem or ""):
        cause = "this is not valid YAML, as a backslash in double quotes begins an escape"
        fix = "Put the value in single quotes, or double each backslash"
        return ConfigError.at(Place(file, mark.line + 1), "", f"{cause}. {fix}")
    context = ""
    if error.context and error.context_mark:
        context = f" ({error.context}, from line {error.context_mark.line + 1})"
    return ConfigError.at(
        Place(file, mark.line + 1 if mark else 0),
        "",
        f"this is not valid YAML: {error.problem}{context}. Indent with spaces and not tabs, "
        "put a space after each colon, and quote values that hold `: `, `{` or `*`",
    )


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], file: str, max_size: int) -> None:
        self.events = events
        self.file = file
        self.max_size = max_size
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # with its size and height
        self.size = 0  # as if every alias were written out
        self.deepest = 0

    def document(self) -> Node:
        roots = [
            self.node(next(self.events), "", 0)
            for event in self.events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        roots = [root for root in roots if not is_empty(root)]
        if len(roots) > 1:
            message = "a second YAML document starts here. Remove the `---` line above it"
            raise ConfigError.at(roots[1].place, "", message)
        return roots[0] if roots else Scalar(Place(self.file), "", True)

    def node(self, event: Any, key: str, depth: int) -> Node:
        place = Place(self.file, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                message = f"*{event.anchor} names no anchor. Define &{event.anchor} above it"
                raise ConfigError.at(place, key, message)
            node, size, height = self.anchors[event.anchor]
            self.grow(size, depth + height, place, key)
            return node

        size_before = self.size
        deepest_before = self.deepest
        self.deepest = depth
        self.grow(8 + len(getattr(event, "value", "")), depth, place, key)
        if isinstance(event, yaml.ScalarEvent):
            node = Scalar(place, event.value.translate(_BRACES), not event.style and not event.tag)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Items(place, tuple(self.node(e, key, depth + 1) for e in self.children()))
        else:
            node = self.entries(place, key, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = node, self.size - size_before, self.deepest - depth
        self.deepest = max(self.deepest, deepest_before)
        return node

    def children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def entries(self, place: Place, key: str, depth: int) -> Entries:
        own = Entries(place, {}, {})
        merged: list[Node] = []
        for event in self.children():
            name = self.node(event, key, depth)
            if not isinstance(name, Scalar):
                raise ConfigError.at(name.place, key, "a key must be text. Put it in quotes")
            value = self.node(next(self.events), child_key(key, name.text), depth)
            if name.plain and name.text == "<<":
                merged += value.items if isinstance(value, Items) else [value]
                continue
            if first := own.key_places.get(name.text):
                message = f"this key is already on line {first.line}. Remove or rename one of them"
                raise ConfigError.at(name.place, child_key(key, name.text), message)
            own.entries[name.text] = value
            own.key_places[name.text] = name.place
        for source in merged:
            if not isinstance(source, Entries):
                raise ConfigError.at(source.place, key, "`<<` merges maps only. Point it at one")
            for inherited, value in source.entries.items():
                own.entries.setdefault(inherited, value)
                own.key_places.setdefault(inherited, source.key_places[inherited])
        return own

    def grow(self, size: int, depth: int, place: Place, key: str) -> None:
        self.size += size
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise ConfigError.at(place, "", f"nested over {MAX_DEPTH} levels deep. Flatten it")
        if self.size > self.max_size:
            raise ConfigError.at(place, key, too_large(self.max_size, "YAML aliases"))


def too_large(max_size: int, cause: str) -> str:
    return (
        f"with its {cause} written out, the config is over the limit of {max_size} bytes. "
        "Repeat less, or raise SWAPPER_MAX_CONFIG_SIZE in the environment"
    )
