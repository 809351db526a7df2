"""Flags that a build of llama-server refuses, and what to write in their place. Pure."""

import difflib
import re
from collections.abc import Iterator

from swapper.engines.llama.flags import Flags, normalized

_GONE = "Remove it"
REPLACEMENTS = {
    name: advice
    for names, advice in (
        ("--no-mmap", "Write `--load-mode none`"),
        ("--mmap", "Write `--load-mode mmap`"),
        ("--mlock", "Write `--load-mode mmap+mlock`"),
        ("-dio --direct-io", "Write `--load-mode dio`"),
        ("-cpent --checkpoint-every-n-tokens", "Write `--checkpoint-min-step N`"),
        ("-ndio --no-direct-io -dt --defrag-thold --tts-use-guide-tokens", _GONE),
        ("-mv --model-vocoder -hfv -hfrv --hf-repo-v -hffv --hf-file-v", _GONE),
    )
    for name in names.split()
}
_REMOVED = "the argument has been removed. "
_SHELL_OPERATOR = re.compile(r"\d?[|&;<>].*")


def refusals(command: Flags) -> Iterator[str]:
    """A sentence for each flag that its program refuses, or may refuse if it can't be asked."""
    options = command.options
    words = iter(map(normalized, command.words))
    for word in words:
        if command.shell_program and _SHELL_OPERATOR.fullmatch(word):
            return
        if options is None:
            if word in REPLACEMENTS:
                advice = _replacement(word, command)
                yield f"llama.cpp 1.0.0 refuses {word}. {advice} for that build"
        elif option := options.get(word):
            for _ in range(option.values):
                next(words, None)
            if option.description.startswith(_REMOVED):
                advice = option.description.removeprefix(_REMOVED).partition(" (env:")[0]
                yield f"this llama-server refuses {word}; {advice}"
        elif re.fullmatch(r"--?[a-zA-Z][\w.-]*(=.*)?", word):
            yield f"this llama-server refuses {word.partition('=')[0]}{_advice(word, command)}"


def _replacement(name: str, command: Flags) -> str:
    """What to write in place of a flag. One --load-mode stands for what were several."""
    words = dict.fromkeys(map(normalized, command.words))
    modes = [word for word in words if "--load-mode" in REPLACEMENTS.get(word, "")]
    if name not in modes or len(modes) == 1:
        return REPLACEMENTS[name]
    if "--mlock" in modes:
        mode = "mmap+mlock" if set(modes) == {"--mlock", "--mmap"} else "mlock"
    else:
        mode = "dio" if {"-dio", "--direct-io"} & set(modes) else "none"
    return f"Write `--load-mode {mode}` in place of {' and '.join(modes)}"


def _advice(word: str, command: Flags) -> str:
    assert command.options
    name, joined, _ = word.partition("=")
    if joined and name in command.options:
        return "=VALUE. Write a space in place of the ="
    if name in REPLACEMENTS:
        return f". {_replacement(name, command)}"
    close = difflib.get_close_matches(name, command.options, n=1, cutoff=0.8)
    return f". Did you mean {close[0]}?" if close else ". Remove it, or use a build that has it"
