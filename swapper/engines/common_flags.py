"""What the flags and variables that many servers share tell of a command. Pure."""

import math
import os
import re

from swapper.config.command import shell_words
from swapper.config.types import Model
from swapper.engines import containers

# As vLLM and SGLang spell them.
_CONTEXT = re.compile(r"--(?:max[-_]model[-_]len|context[-_]length)[ =](\d{1,9})(?!\S)")
_GPU_COUNT = re.compile(
    r"(?<!\S)--?(?:[tpd]p|(?:tensor|pipeline|data)[-_]parallel)(?:[-_]size)?[ =]([1-9]\d?)(?!\S)"
)
_VISIBILITY = re.compile(r"\b(\w+_VISIBLE_DEVICES)=[\"']?([\w,-]*)")


def context(model: Model) -> int | None:
    given = _CONTEXT.findall(" ".join(model.cmd))
    return int(given[-1]) if given else None


def gpu_count(model: Model) -> int:
    """The number of GPUs that the server spreads its model over."""
    return math.prod(map(int, _GPU_COUNT.findall(" ".join(model.cmd))))


def gpu_variables(model: Model) -> dict[str, str]:
    """The server's environment, with the choice of GPUs that its command makes."""
    env = {**os.environ, **dict(model.env)}
    env.update(_VISIBILITY.findall(" ".join(model.cmd)))
    run = containers.read(model.cmd)
    if run and (chosen := run.gpus()):
        env["CUDA_VISIBLE_DEVICES"] = chosen
    return env


def api_key(model: Model) -> str | None:
    """The key that the command gives its server."""
    words = iter(shell_words(model.cmd) or model.cmd)
    key = None
    for word in words:
        name, _, value = word.partition("=")
        if name in ("--api-key", "--api_key"):
            key = value or next(words, None)
    return key
