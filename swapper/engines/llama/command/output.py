"""What llama-server's log lines mean."""

import re

from swapper.engines.failures import OUT_OF_MEMORY
from swapper.engines.llama.command.refused_flags import REPLACEMENTS
from swapper.system.shell import EXPANDED
from swapper.system.storage import homes

LOADED = "model loaded"  # it loads only once the port is its own
LISTENING = re.compile(r"listening on (\S+)")  # after that, once it heeds signals
PORT_TAKEN = "couldn't bind HTTP server socket"
TEMPLATE_REFUSED = re.compile(r"supplied chat template is not supported|template parsing error")
UNEXPANDED = f"No shell expands {' or '.join(EXPANDED)} here; write ${{env.{homes.HOME_VARIABLE}}}"
_PYTORCH = re.compile(r"torch\.|CUDA out of memory|Traceback \(most recent call last\)")
FAILURES = {
    f"failed to open GGUF file '[{EXPANDED}]": UNEXPANDED,
    "failed to open GGUF file": "Check the path after -m",
    "invalid magic characters": "That file is not a GGUF model",
    "not within the file bounds": "The model file is incomplete; download it again",
    'error while handling argument "-fa"': "Newer builds need `-fa on`",
    **{f"invalid argument: {flag}$": advice for flag, advice in REPLACEMENTS.items()},
    "failed to parse server config file": "Correct that file",
    "invalid argument: |error while handling argument": "Check that flag in `cmd`",
    PORT_TAKEN: "Another program holds its port",
    OUT_OF_MEMORY.pattern: "Lower -c or -ngl, or free some memory",
}


# After a colon, its message for a request that it has rejected may quote that request.
_REJECTED = re.compile(r"""(got exception: .*?"message":"[^:"\n]*):.*""")


def without_requests(lines: str) -> str:
    return _REJECTED.sub(r"\1 [the rest may quote a request]", lines)


def is_from_python(text: str) -> bool:
    """Whether the output is that of a server built on PyTorch, which llama-server is not."""
    return "ggml" not in text and _PYTORCH.search(text) is not None
