"""What stock llama-server can make of a model that Ollama has stored. Pure."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from swapper.engines.llama.flags import Flag, Flags
from swapper.engines.llama.gguf import Header

_ONLY_IN_OLLAMA = frozenset(
    "gptoss qwen25vl glm4moelite glmocr deepseekocr olmo3 nemotron_h_omni mllama".split()  # noqa: SIM905
)
_PACKED_IN = ("v.", "a.", "mm.", "mtp.")  # llama.cpp keeps these in files of their own
_FLAGS = {
    "temperature": "--temp",
    "top_k": "--top-k",
    "top_p": "--top-p",
    "min_p": "--min-p",
    "typical_p": "--typical",
    "seed": "--seed",
    "repeat_penalty": "--repeat-penalty",
    "repeat_last_n": "--repeat-last-n",
    "presence_penalty": "--presence-penalty",
    "frequency_penalty": "--frequency-penalty",
    "mirostat": "--mirostat",
    "mirostat_tau": "--mirostat-ent",
    "mirostat_eta": "--mirostat-lr",
    "num_predict": "-n",
    "num_gpu": "-ngl",
    "num_thread": "-t",
}


def why_unloadable(header: Header) -> str:
    if header.architecture in _ONLY_IN_OLLAMA:
        return f"only Ollama knows its architecture, {header.architecture}"
    if any(name.startswith(_PACKED_IN) for name in header.tensors):
        return "Ollama has packed its vision, audio or draft layers in a way that llama.cpp refuses"
    return ""


def arguments(parameters: Mapping[str, Any], adapters: Sequence[Path]) -> tuple[str, ...]:
    """The flags for Ollama's parameters. Only numbers count, so that no text becomes a flag."""
    numbers = {name: n for name, n in parameters.items() if type(n) in (int, float) and n >= -1}
    words = [
        word for name, n in numbers.items() if name in _FLAGS for word in (_FLAGS[name], str(n))
    ]
    return (*words, *(word for path in adapters for word in ("--lora", str(path))))


def parameters_in(command: Flags) -> dict[str, str]:
    """Ollama's parameters for the flags of a command."""
    given = {name: command.value(Flag((flag,))) for name, flag in _FLAGS.items()}
    return {name: value for name, value in given.items() if value and value[-1].isdigit()}
