import base64
import random
from pathlib import Path

THINKS = f"--chat-template-file {Path(__file__).with_name('thinking.jinja')}"

WORDS = (  # noqa: SIM905
    "river stone garden window paper yellow market winter engine letter forest silver "
    "bridge candle harbor meadow pencil rocket summer theory valley wonder basket copper"
).split()


def prose(seed, length):
    """Exactly `length` characters, which the tiny models read as that many tokens."""
    rng = random.Random(seed)
    words = " ".join(rng.choice(WORDS) for _ in range(length // 5))
    return (
        f"{rng.choice('ABCDEFGHIJKLMNOPQRSTUVWXYZ')}{rng.randrange(1000)} {words}"[: length - 1]
        + "."
    )


def image(shade):
    """A grey square, as a part of a message."""
    data = base64.b64encode(b"P6 32 32 255\n" + bytes([shade]) * 32 * 32 * 3).decode()
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/x-portable-pixmap;base64,{data}"},
    }


def tool_loop(seed, length):
    """The messages between a question and its answer, when a file of this length was read."""
    call = {"role": "assistant", "content": "I will read it."}
    return [call, {"role": "tool", "tool_call_id": "c", "content": prose(seed, length)}]
