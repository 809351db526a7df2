"""`${env.NAME}` and `${name}`, in llama-swap's order of expansion."""

import re
from collections.abc import Mapping
from dataclasses import Field, replace
from decimal import Decimal
from typing import Any

from swapper.config.command import drop_comment_lines
from swapper.config.document import Entries, Node, Scalar, is_empty, map_scalars, too_large
from swapper.config.problems import ConfigError, Report, describe

PORT = "${PORT}"
SLOT_DIR = "${SLOT_DIR}"
PID = "${PID}"

_NAME = re.compile(r"[A-Za-z0-9_-]{1,63}")
_USE = re.compile(r"\$\{([A-Za-z0-9_-]+)\}")
_ENV_USE = re.compile(r"\$\{env\.([A-Za-z_][A-Za-z0-9_]*)\}")
_RESERVED = ("PORT", "MODEL_ID", "PID")
_SECRETS = ("apiKeys", "apiKeys.key", "cluster.secret")  # `sk-${env.X}` must not become `sk-`


def fill_environment(root: Entries, environ: Mapping[str, str]) -> Entries:
    def fill(scalar: Scalar, key: str) -> Scalar:
        def value_of(match: re.Match[str]) -> str:
            name = match[1]
            if name not in environ:
                message = f"the variable {name} is not set. Set it in swapper's environment"
                raise ConfigError.at(scalar.place, key, message)
            if "\n" in environ[name]:
                message = f"the variable {name} holds a line break. Remove it from the value"
                raise ConfigError.at(scalar.place, key, message)
            if key in _SECRETS and not environ[name]:
                message = f"the variable {name} is empty, and a key is made of it. Give it a value"
                raise ConfigError.at(scalar.place, key, message)
            return environ[name]

        return replace(scalar, text=_ENV_USE.sub(value_of, scalar.text))

    filled = map_scalars(root, "", fill, lambda key: True)
    assert isinstance(filled, Entries)
    return filled


def as_text(scalar: Scalar) -> str:
    """A macro's value inside other text. Numbers come out as Go prints them, as in llama-swap."""
    value = scalar.value
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, float):
        return str(value)
    number = Decimal(repr(value)).normalize()
    if -4 <= number.adjusted() < 6:
        return f"{number:f}"
    return f"{number.scaleb(-number.adjusted()):f}e{number.adjusted():+03d}"


class Expander:
    def __init__(self, report: Report, known_keys: Mapping[str, Field[Any]], max_size: int) -> None:
        self.report = report
        self.known_keys = known_keys
        self.max_size = max_size
        self.size = 0

    def document(self, root: Entries) -> Entries:
        shared = self.declarations(root.entries.get("macros"), "macros")
        entries = dict(root.entries)
        for key, node in root.entries.items():
            if key == "models" and isinstance(node, Entries):
                models = {name: self.model(name, m, shared) for name, m in node.entries.items()}
                entries[key] = replace(node, entries=models)
            elif key != "macros" and key in self.known_keys:
                earlier_errors = len(self.report.errors)
                entries[key] = self.expand(node, key, _Scope(shared, self), ())
                is_lenient = self.known_keys[key].metadata["lenient"]
                if is_lenient and self.report.excuse(key, earlier_errors):
                    del entries[key]
        return replace(root, entries=entries)

    def model(self, name: str, node: Node, shared: dict[str, Scalar]) -> Node:
        if not isinstance(node, Entries):
            return node
        own = self.declarations(node.entries.get("macros"), f"models.{name}.macros")
        scope = _Scope({"MODEL_ID": Scalar(node.place, name, False)} | shared | own, self)
        entries = dict(node.entries)
        for key, value in node.entries.items():
            if key in ("cmd", "cmdStop") and isinstance(value, Scalar):
                value = replace(value, text=drop_comment_lines(value.text))
            if key != "macros":
                filled_later = (PORT, SLOT_DIR, PID) if key == "cmdStop" else (PORT, SLOT_DIR)
                entries[key] = self.expand(value, f"models.{name}.{key}", scope, filled_later)
        return replace(node, entries=entries)

    def declarations(self, node: Node | None, key: str) -> dict[str, Scalar]:
        if node is None or is_empty(node):
            return {}
        if not isinstance(node, Entries):
            raise ConfigError.at(node.place, key, "expected a map. Write `name: value` lines")
        macros = {}
        for name, value in node.entries.items():
            if not _NAME.fullmatch(name):
                problem = "a macro's name is 1 to 63 letters, digits, `_` or `-`. Rename it"
            elif name in _RESERVED:
                problem = f"swapper fills in ${{{name}}} itself. Rename this macro"
            elif not isinstance(value, Scalar) or is_empty(value):
                problem = 'a macro needs text, a number or a boolean. Write "" for nothing'
            elif f"${{{name}}}" in value.text:
                problem = "a macro can't use itself. Remove the use, or rename one of the two"
            else:
                macros[name] = value
                continue
            raise ConfigError.at(node.key_places[name], f"{key}.{name}", problem)
        return macros

    def expand(self, node: Node, key: str, scope: "_Scope", filled_later: tuple[str, ...]) -> Node:
        def change(scalar: Scalar, key: str) -> Scalar:
            expanded = scope.substitute(scalar, key, len(scope.macros))
            for use in dict.fromkeys(_USE.findall(expanded.text)):
                if f"${{{use}}}" not in filled_later:
                    problem = _unknown_macro(use, scope.macros)
                    self.report.errors.append(describe(scalar.place, key, problem))
            return expanded

        return map_scalars(node, key, change, lambda key: key.endswith(".setParamsByID"))

    def spend(self, size: int, scalar: Scalar, key: str) -> None:
        self.size += size
        if self.size > self.max_size:
            raise ConfigError.at(scalar.place, key, too_large(self.max_size, "macros"))


def _unknown_macro(name: str, macros: Mapping[str, Scalar]) -> str:
    if name in macros:
        return f"${{{name}}} is used by a macro that stands above it. Move {name} up"
    if name in ("PORT", "SLOT_DIR", "MODEL_ID", "PID"):
        return f"${{{name}}} works only in {'cmdStop' if name == 'PID' else 'a model'}. Remove it"
    return (
        f"${{{name}}} is not a defined macro. Add it under `macros`, "
        f"or write ${{env.{name}}} for an environment variable"
    )


class _Scope:
    """One list of macros, in which each may use only those before it."""

    def __init__(self, macros: dict[str, Scalar], expander: Expander) -> None:
        self.macros = macros
        self.expander = expander
        self.position = {name: index for index, name in enumerate(macros)}
        self.expanded: dict[str, Scalar] = {}

    def value(self, name: str, key: str) -> Scalar:
        if name not in self.expanded:
            self.expanded[name] = self.substitute(self.macros[name], key, self.position[name])
        return self.expanded[name]

    def substitute(self, scalar: Scalar, key: str, visible: int) -> Scalar:
        def is_visible(name: str) -> bool:
            return self.position.get(name, visible) < visible

        def text_of(use: re.Match[str]) -> str:
            text = as_text(self.value(use[1], key)) if is_visible(use[1]) else use[0]
            if key in _SECRETS and not text:
                message = f"the macro {use[1]} is empty, and a key is made of it. Give it a value"
                raise ConfigError.at(scalar.place, key, message)
            self.expander.spend(len(text), scalar, key)
            return text

        if (whole := _USE.fullmatch(scalar.text)) and is_visible(whole[1]):
            value = self.value(whole[1], key)  # it keeps its type
            self.expander.spend(len(value.text), scalar, key)
            return replace(value, place=scalar.place)
        text, uses = _USE.subn(text_of, scalar.text)
        return Scalar(scalar.place, text, False) if uses else scalar
