"""Images as Ollama's clients send them."""

import base64
import io

from PIL import Image


def picture(shade, kind="PNG"):
    data = io.BytesIO()
    Image.new("RGB", (56, 56), (shade, 90, 200)).save(data, kind, lossless=True)
    return base64.b64encode(data.getvalue()).decode()
