"""OpenAI's `dimensions`, which llama-server ignores. Pure."""

import base64
import math
from array import array
from typing import Any

import msgspec

from swapper.api.dialects.body import Body
from swapper.errors import Refusal

_vector = msgspec.json.Decoder(str | list[float | list[float]])


def dimensions_of(body: Body) -> int | None:
    """Raises Refusal."""
    dimensions = body.get("dimensions")
    if dimensions is None or (type(dimensions) is int and dimensions > 0):
        return dimensions
    raise Refusal("invalid_request", "`dimensions` must be a whole number from 1 up.")


def shortened(embedding: msgspec.Raw, dimensions: int) -> Any:
    """A vector, one in Base64 or a list of them, in the same form. Raises ValueError, Refusal."""
    given: Any = _vector.decode(embedding)
    if isinstance(given, str):
        numbers = array("f", base64.b64decode(given)).tolist()
        return base64.b64encode(array("f", _start_of(numbers, dimensions))).decode()
    if given and isinstance(given[0], list):
        return [_start_of(vector, dimensions) for vector in given]
    return _start_of(given, dimensions)


def _start_of(vector: list[float], dimensions: int) -> list[float]:
    """A vector that had the length 1 has it again."""
    if dimensions > len(vector):
        cause = f"`dimensions` is {dimensions}, but this model's vectors have {len(vector)}"
        raise Refusal("invalid_request", f"{cause}. Ask for no more, or leave it out.")
    start = vector[:dimensions]
    if start == vector or not math.isclose(math.hypot(*vector), 1, abs_tol=1e-4):
        return start
    length = math.hypot(*start) or 1
    return [value / length for value in start]
