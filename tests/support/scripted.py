"""A model for the real llama-server that calls a tool, and says "Done." once it has the result.

Its layers add nothing, so each token alone decides the next. The end of a prompt is one token,
whose text tells what comes before it. A question that ends in "??" is answered with no tool.
"""

import json

import gguf
import numpy as np

from tests.support.servers import ROOT
from tools import tiny_gguf
from tools.tiny_gguf import HEAD_SIZE, PRINTED, UNPRINTED, WIDTH

END = "<|im_end|>"
OPENING = "<|im_start|>assistant\n"
TEMPLATES = ROOT / ".local/llama.cpp-1.0.0/source/models/templates"
QWEN_3_5 = TEMPLATES / "Qwen3.5-4B.jinja"
ARCHITECTURES = {"dense": "llama", "hybrid": "lfm2", "windowed": "gemma3"}


class Silent(tiny_gguf.Writer):
    def noise(self, *shape, scale=0):
        return np.zeros(shape, np.float32)


def qwen_2_5(path, tool, arguments):
    call = ["<tool_call>\n", json.dumps({"name": tool, "arguments": arguments}), "\n</tool_call>"]
    template = (TEMPLATES / "Qwen-Qwen2.5-7B-Instruct.jinja").read_text()
    write(path, template, OPENING, call, ["Done."])


def qwen_3(path, tool, arguments, *, answer="Done.", **model):
    call = ["<think>\nLook.\n</think>\n\n", "<tool_call>\n"]
    call += [json.dumps({"name": tool, "arguments": arguments}), "\n</tool_call>"]
    done = ["<think>\nSeen.\n</think>\n\n", answer]
    template = (TEMPLATES / "Qwen-Qwen3-0.6B.jinja").read_text()
    write(path, template, OPENING, call, done, **model)


def qwen_3_5(path, tool, arguments, *, answer="Done.", template=None, **model):
    given = [f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items()]
    call = ["Look.", "\n</think>\n\n", "<tool_call>\n", f"<function={tool}>\n", *given]
    call.append("</function>\n</tool_call>")
    done = ["Seen.\n</think>\n\n", answer]
    template = template or QWEN_3_5.read_text()
    write(path, template, f"{OPENING}<think>\n", call, done, **{"layers": "hybrid", **model})


def write(path, template, opening, call, done, *, layers="dense", depth=1):
    """`opening` ends each prompt of the template. `call` and `done` are lists of tokens."""
    scripts = {
        opening: call,
        f"</tool_response>{END}\n{opening}": done,
        f"??{END}\n{opening}": done,
    }
    kind = gguf.TokenType
    tokens = [*UNPRINTED, *PRINTED, "<|im_start|>", END]
    kinds = [kind.UNKNOWN, *[kind.CONTROL] * 2, *[kind.BYTE] * 256]
    kinds += [kind.NORMAL] * len(PRINTED) + [kind.CONTROL] * 2
    end, follows = len(tokens) - 1, {}
    tokens += scripts
    kinds += [kind.USER_DEFINED] * len(scripts)
    for script in (call, done):
        first = len(tokens)
        follows |= {tokens.index(start): first for start in scripts if scripts[start] is script}
        follows |= {first + step: first + step + 1 for step in range(len(script) - 1)}
        tokens += [piece.replace(" ", "▁") for piece in script]
        kinds += [kind.NORMAL] * len(script)
    embeddings, logits = np.zeros((2, len(tokens), WIDTH), np.float32)
    embeddings[:, 0], logits[end, 0] = 1, 10
    for axis, (token, following) in enumerate(follows.items(), start=1):
        embeddings[token] = np.eye(WIDTH)[axis]
        logits[following, axis] = 10

    out = Silent(path, ARCHITECTURES[layers], 0, 0)
    out.add_tokenizer_model("llama")
    out.add_token_list(tokens)
    out.add_token_scores([0.0] * len(tokens))
    out.add_token_types(kinds)
    out.add_eos_token_id(end)
    out.add_add_space_prefix(False)
    out.add_chat_template(template)
    out.add_tensor("token_embd.weight", embeddings)
    out.add_tensor("output.weight", logits)
    _add_layers(out, layers, depth)
    out.finish()


def _add_layers(out, layers, depth):
    kv_heads = {"dense": [1], "hybrid": [0, 1], "windowed": [1] * 6}[layers] * depth
    heads = tiny_gguf.HEADS if layers == "hybrid" else 1
    tiny_gguf.add_layers(out, kv_heads, context=131072, heads=heads)
    out.norms("", WIDTH, "token_embd_norm" if layers == "hybrid" else "output_norm")
    if layers == "hybrid":
        out.add_uint32("lfm2.shortconv.l_cache", 3)
    if layers == "windowed":
        out.add_sliding_window(64)
    for layer, attends in enumerate(kv_heads):
        if attends and layers != "dense":
            out.norms(f"blk.{layer}.", HEAD_SIZE, "attn_q_norm", "attn_k_norm")
        if layers == "windowed":
            out.norms(f"blk.{layer}.", WIDTH, "post_attention_norm", "post_ffw_norm")
