"""What stock llama-server can make of a model that Ollama has stored. Pure."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from swapper.engines.llama.flags import TEMPLATE_FILE, Flag, Flags, groups
from swapper.engines.llama.gguf import Header
from swapper.engines.ollama_parameters import WHOLE_CONTEXT, as_llama_takes_it

_ONLY_IN_OLLAMA = frozenset(
    "gptoss qwen25vl glm4moelite glmocr deepseekocr olmo3 nemotron_h_omni mllama".split()  # noqa: SIM905
)
# llama.cpp keeps these in files of their own.
_PACKED_IN = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_STRING = 8  # GGUF's number for the type
TEMPLATE = Flag(("--chat-template",))
_TRANSLATED = "{# from Ollama #}"  # tells a translation from a template that the config gives
_SHORTEST_CONTEXT = 4  # as in Ollama. llama-server aborts with less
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
_LLAMA_3_VOCABULARY = 128256
_LLAMA_3_END_OF_TEXT = 128001
_LLAMA_3_END_OF_TURN = 128009


def why_unloadable(header: Header) -> str:
    """Of a model or a projector that only works with the patches which Ollama gives llama.cpp."""
    if header.architecture in _ONLY_IN_OLLAMA:
        return f"only Ollama knows its architecture, {header.architecture}"
    if header.architecture == "clip":
        has_type = any(key.endswith("projector_type") for key in header.metadata)
        return "" if has_type else "its projector is of an old kind, which llama.cpp refuses"
    if any(name.startswith(_PACKED_IN) for name in header.tensors):
        return "Ollama has packed its vision, audio or draft layers in a way that llama.cpp refuses"
    if header.metadata.get("split.count", 0) not in (0, 1):
        return "it is split into files whose names llama.cpp can't follow"
    if _is_in_ollamas_layout(header):
        return f"it is Ollama's own layout of {header.architecture}, which llama.cpp can't run"
    return ""


def _is_in_ollamas_layout(header: Header) -> bool:
    tensors = header.tensors
    rows = _rows(header, "token_embd.weight")
    match header.architecture:
        case "gemma3":
            lacks_epsilon = header.get("attention.layer_norm_rms_epsilon") is None
            hides_rope = header.get("rope.global.freq_base") and not header.get("rope.freq_base")
            is_embedding = "dense.0.weight" in tensors
            return bool(lacks_epsilon or hides_rope or is_embedding or _vocabulary(header) > rows)
        case "gemma3n":
            return rows != _rows(header, "per_layer_token_embd.weight")
        case "gemma4":
            return header.metadata.get("tokenizer.ggml.model") == "llama"
        case "lfm2":
            return "output_norm.weight" in tensors and "token_embd_norm.weight" not in tensors
        case "qwen3next" | "qwen35" | "qwen35moe":
            return any(name.endswith(".ssm_dt") for name in tensors)
        case "qwen3vl" | "qwen3vlmoe":
            return header.get("rope.dimension_sections") is None
        case "laguna":
            return "blk.0.attn_g.weight" in tensors
        case "nemotron_h_moe":
            return any(".ffn_latent_in" in name for name in tensors)
        case "bert":
            return _holds_texts(header, "tokenizer.ggml.precompiled_charsmap")
    return False


def _rows(header: Header, tensor: str) -> int:
    _, dimensions = header.layouts.get(tensor, (0, ()))
    return dimensions[-1] if dimensions else 0


def _vocabulary(header: Header) -> int:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list):
        return len(tokens)
    return tokens if isinstance(tokens, int) else 0


def _holds_texts(header: Header, key: str) -> bool:
    value = header.metadata.get(key)
    if isinstance(value, list):
        return any(isinstance(item, str) for item in value)
    return header.long_arrays.get(key) == _STRING


def arguments(
    header: Header, parameters: Mapping[str, Any], adapters: Sequence[Path]
) -> tuple[str, ...]:
    """The flags for Ollama's parameters. Only numbers count, so that no text becomes a flag."""
    words = []
    for name, given in parameters.items():
        if name in _FLAGS and type(given) in (int, float):
            value = as_llama_takes_it(name, given)
            if value is not None:
                words += [_FLAGS[name], str(value)]
    for path in adapters:
        words += ["--lora", str(path)]
    return (*words, *_llama_3_repairs(header))


def _llama_3_repairs(header: Header) -> list[str]:
    """Early files of Llama 3 name no pre-tokenizer, and the wrong token as the end of a reply."""
    if header.architecture != "llama" or _vocabulary(header) != _LLAMA_3_VOCABULARY:
        return []
    words = []
    if header.metadata.get("tokenizer.ggml.pre", "default") in ("", "default"):
        words += ["--override-kv", "tokenizer.ggml.pre=str:llama-bpe"]
    has_turns = "<|eot_id|>" in str(header.metadata.get("tokenizer.chat_template"))
    if has_turns and header.metadata.get("tokenizer.ggml.eos_token_id") == _LLAMA_3_END_OF_TEXT:
        words += ["--override-kv", f"tokenizer.ggml.eos_token_id=int:{_LLAMA_3_END_OF_TURN}"]
    return words


def template_arguments(jinja: str) -> tuple[str, ...]:
    return TEMPLATE.names[0], _TRANSLATED + jinja


def uses_translation(command: Flags) -> bool:
    is_given = (command.value(TEMPLATE) or "").startswith(_TRANSLATED)
    return is_given and not command.value(TEMPLATE_FILE)


def without_translation(argv: Sequence[str]) -> list[str]:
    kept = (group for group in groups(argv) if not group[-1].startswith(_TRANSLATED))
    return [word for group in kept for word in group]


def context_for(header: Header, num_ctx: int | None) -> int | None:
    """As in Ollama, it is no more than the model was trained on, which is all a request may use."""
    if num_ctx is None or num_ctx <= 0:
        return None
    return max(_SHORTEST_CONTEXT, min(num_ctx, header.number("context_length") or num_ctx))


def parameters_in(command: Flags) -> dict[str, str]:
    """Ollama's parameters for the flags of a command."""
    given = {name: command.value(Flag((flag,))) for name, flag in _FLAGS.items()}
    if given["repeat_last_n"] == str(WHOLE_CONTEXT):
        given["repeat_last_n"] = "-1"
    return {name: value for name, value in given.items() if value and value[-1].isdigit()}
