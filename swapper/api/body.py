"""A JSON request body, of which only the fields that swapper looks at are ever decoded."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.requests import Request

from swapper.api.context import runtime_of
from swapper.api.limits import check_nesting
from swapper.runtime.errors import Refusal

_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw])


def unreadable(error: Exception) -> Refusal:
    return Refusal("invalid_request", f"The body must be a JSON object, in UTF-8: {error}.")


class Body:
    def __init__(self, fields: dict[str, Any], original: bytes | None = None) -> None:
        self.fields = fields  # each still raw JSON, until it is changed
        self._original = original

    @classmethod
    def parse(cls, data: bytes) -> "Body":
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

    def integer(self, *names: str) -> int | None:
        """The first of these fields that holds a whole number from zero up."""
        values = (self.get(name) for name in names)
        return next((value for value in values if type(value) is int and value >= 0), None)

    def encode(self, changes: Mapping[str, Any]) -> bytes:
        if self._original is not None and not changes:
            return self._original
        return msgspec.json.encode({**self.fields, **changes})


async def read_json(request: Request) -> Body:
    data = await request.body()
    check_nesting(data, runtime_of(request).config.limits.json_depth)
    return Body.parse(data)
