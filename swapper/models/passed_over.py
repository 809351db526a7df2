"""Files that hold a model, but not under a name that llama.cpp takes. Pure."""

import re
from pathlib import PurePosixPath

_PIECE = re.compile(r"(.*\.gguf)[.-](?:part\d+of\d+|split-[a-z]+)", re.IGNORECASE)


def why_passed_over(file: str) -> str:
    """The cause and the fix. Empty for any other file."""
    name = PurePosixPath(file).name
    if piece := _PIECE.fullmatch(name):
        fix = f"Join the pieces in order into {piece[1]}, and serve that by its path"
        return f"it is a piece of a file that was cut up, which llama.cpp can't read. {fix}"
    if name.lower().endswith(".gguf") and not name.endswith(".gguf"):
        return "a repository's models must end in .gguf in lower case. Serve this one by its path"
    return ""
