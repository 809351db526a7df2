"""A JSON Schema for editors, made from the same types that read the config."""

from dataclasses import MISSING, is_dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

from swapper.config.decoding import PLAIN_TYPES, alternatives, keys_of
from swapper.config.types import Config

_MACRO = {"type": "string", "pattern": r"\$\{"}


def json_schema() -> dict[str, Any]:
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "swapper's config"}
    return head | _schema(Config)


def _schema(kind: Any) -> dict[str, Any]:
    if kind is Any:
        return {}
    if len(options := alternatives(kind)) > 1:
        return {"anyOf": [_schema(option) for option in options]}
    kind = options[0]
    origin = get_origin(kind)
    arguments = get_args(kind)
    if is_dataclass(kind):
        return _section(kind)
    if origin is dict:
        return {"type": ["object", "null"], "additionalProperties": _schema(arguments[1])}
    if origin is tuple:
        return {"type": ["array", "null"], "items": _schema(arguments[0])}
    if origin is Literal:
        return {"anyOf": [{"enum": list(arguments)}, _MACRO]}
    types = (arguments[1] if origin is Annotated else PLAIN_TYPES[kind]).json_types
    typed = {"type": [*types, "null"]}
    return typed if "string" in types else {"anyOf": [typed, _MACRO]}


def _section(kind: Any) -> dict[str, Any]:
    properties = {}
    required = []
    for name, field in keys_of(kind).items():
        unused = field.metadata["unused"]
        notes = {"description": f"Has no effect: {unused}." if unused else field.metadata["doc"]}
        properties[name] = notes | _schema(field.type)
        if field.default is MISSING and field.default_factory is MISSING:
            required.append(name)
    section = {"type": ["object", "null"], "properties": properties}
    return section | ({"required": required} if required else {})
