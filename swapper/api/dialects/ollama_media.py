"""The `images` of Ollama's requests, which are bare Base64, as llama-server takes them."""

import base64
import io
import re
from collections.abc import Sequence
from typing import Any

from swapper.api.dialects.base import Json
from swapper.api.dialects.body import Body
from swapper.errors import Refusal

MARKER = "<__media__>"  # stands for an image in a raw prompt, until the server's own is known
RIFF = b"UklGR"  # the start of WebP and of WAV, in Base64
MOST_PIXELS = 50_000_000  # in all the WebP images of one request
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif"}  # by the start of their Base64
_NUMBERED_TAG = re.compile(r"\[img-([0-9]{1,6})\]")


def chat_content(text: str, images: Sequence[str]) -> list[Json]:
    """Each `[img]` in the text is the place of the next image. Those left over come first."""
    first, *rest = text.split("[img]", len(images))
    parts = [_part(data) for data in images[len(rest) :]]
    parts.append({"type": "text", "text": first})
    for data, following in zip(images, rest, strict=False):
        parts += [_part(data), {"type": "text", "text": following}]
    return parts


def raw_prompt(text: str, images: Sequence[str]) -> Json:
    """`[img-0]` in the text is the place of the first image. Those with no place come first."""
    placed = [int(number) for number in _NUMBERED_TAG.findall(text)]
    if len(set(placed)) < len(placed) or max(placed, default=0) >= len(images):
        message = f"The prompt may name each of its {len(images)} images once, from [img-0] on."
        raise Refusal("invalid_request", message)
    others = sorted(set(range(len(images))) - set(placed))
    return {
        "prompt_string": MARKER * len(others) + _NUMBERED_TAG.sub(MARKER, text),
        "multimodal_data": [images[number] for number in (*others, *placed)],
    }


def with_servers_marker(body: Body, props: Any) -> Body:
    """llama-server makes up its marker as it starts. Only `raw_prompt` leaves a decoded prompt."""
    prompt = body.fields.get("prompt")
    if not (isinstance(prompt, dict) and isinstance(props, dict) and "prompt_string" in prompt):
        return body
    text = str(prompt["prompt_string"]).replace(MARKER, props.get("media_marker", MARKER))
    return Body(body.fields | {"prompt": prompt | {"prompt_string": text}})


def is_sound(data: str) -> bool:
    """Ollama takes a recording among the images."""
    return _riff_type(data) == b"WAVE"


def _part(data: str) -> Json:
    if is_sound(data):
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    url = f"data:image/{_IMAGE_TYPES.get(data[:4], 'png')};base64,{data}"
    return {"type": "image_url", "image_url": {"url": url}}


def _riff_type(data: str) -> bytes:
    try:
        start = base64.b64decode(data[:16])
    except ValueError:
        return b""
    return start[8:] if start.startswith(b"RIFF") else b""


def without_webp(body: Body) -> Body:
    """With PNG in its place, as llama-server needs ffmpeg for WebP. It blocks. Raises Refusal."""
    converter = _Converter()
    holders = body.fields.keys() & {"images", "messages", "input"}
    return Body(body.fields | {name: converter.within(name, body.get(name)) for name in holders})


class _Converter:
    def __init__(self) -> None:
        self._pixels = 0

    def within(self, name: str, value: Any) -> Any:
        """The value of a field with this name, with the images in it converted."""
        if isinstance(value, list):
            return [self.within(name, item) for item in value]
        if isinstance(value, dict):
            return {key: self.within(key, item) for key, item in value.items()}
        if isinstance(value, str) and name in ("images", "image_url", "url", "data"):
            head, comma, data = value.rpartition(",")
            if _riff_type(data) == b"WEBP":
                return head.replace("webp", "png") + comma + self._png(data)
        return value

    def _png(self, data: str) -> str:
        from PIL import Image  # it is large, and seldom needed

        png = io.BytesIO()
        try:
            with Image.open(io.BytesIO(base64.b64decode(data)), formats=["WEBP"]) as image:
                self._pixels += image.width * image.height
                if self._pixels > MOST_PIXELS:
                    raise Image.DecompressionBombError
                image.save(png, "PNG", compress_level=1)
        except Image.DecompressionBombError:
            message = f"The WebP images have over {MOST_PIXELS:,} pixels. Send smaller ones."
            raise Refusal("invalid_request", message) from None
        except (OSError, EOFError, ValueError):
            message = "A WebP image in this request is damaged or cut short. Send it again."
            raise Refusal("invalid_request", message) from None
        return base64.b64encode(png.getvalue()).decode()
