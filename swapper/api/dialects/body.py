"""A JSON request body, of which only the fields that swapper looks at are ever decoded."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from swapper.errors import Refusal


class _Role(msgspec.Struct):
    role: Any = None


_roles = msgspec.json.Decoder(list[_Role])
_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw])
_FIRST_HALF = rb"\\ud[89ab][0-9a-f]{2}"  # of a surrogate pair
_SECOND_HALF = rb"\\ud[c-f][0-9a-f]{2}"
_LONE_HALF = re.compile(
    rb"(?i)%b(?!%b)|(?<!%b)%b" % (_FIRST_HALF, _SECOND_HALF, _FIRST_HALF, _SECOND_HALF)
)


def _without_half_characters(data: bytes) -> bytes:
    """A client in JavaScript sends half an emoji wherever it has cut a text within one.

    As in Ollama, that becomes the replacement character.
    """
    plain = data.replace(rb"\\", rb"\u005c")  # so that every backslash begins an escape
    mended, halves = _LONE_HALF.subn(rb"\\ufffd", plain)
    return mended if halves else data


def unreadable(error: Exception) -> Refusal:
    return Refusal("invalid_request", f"The body must be a JSON object, in UTF-8: {error}.")


class Body:
    def __init__(self, fields: dict[str, Any], original: bytes | None = None) -> None:
        self.fields = fields  # each still raw JSON, until it is changed
        self._original = original

    @classmethod
    def parse(cls, data: bytes) -> "Body":
        with contextlib.suppress(ValueError):
            return cls(_top_level.decode(data), data)
        data = _without_half_characters(data)
        try:
            return cls(_top_level.decode(data), data)
        except ValueError as error:
            raise unreadable(error) from None

    def get(self, name: str) -> Any:
        value = self.fields.get(name)
        try:
            return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value
        except ValueError as error:
            raise unreadable(error) from None

    def roles(self, name: str) -> list[Any]:
        """Of the messages in this field, whose texts it skips. Empty if it holds anything else."""
        value = self.fields.get(name)
        try:
            raw = value if isinstance(value, msgspec.Raw) else msgspec.json.encode(value)
            return [message.role for message in _roles.decode(raw)]
        except ValueError:
            return []

    def integer(self, *names: str) -> int | None:
        """The first of these fields that holds a number from zero up, without its fraction."""
        values = (self.get(name) for name in names)
        numbers = (value for value in values if type(value) in (int, float) and value >= 0)
        return next(map(int, numbers), None)

    def with_extra_params(self) -> "Body":
        """As llama-server reads a Responses request: these fields win."""
        extra = self.get("extra_params")
        return Body(self.fields | extra) if isinstance(extra, dict) else self

    def encode(self, changes: Mapping[str, Any]) -> bytes:
        if self._original is not None and not changes:
            return self._original
        fields = {**self.fields, **changes}
        extra = self.get("extra_params") if changes and "extra_params" not in changes else None
        if isinstance(extra, dict):  # or it would win
            fields["extra_params"] = {name: extra[name] for name in extra if name not in changes}
        return msgspec.json.encode(fields)
