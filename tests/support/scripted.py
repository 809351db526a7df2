"""A model for the real llama-server that calls a tool, and says "Done." once it has the result.

Its layers add nothing, so each token alone decides the next. The end of a prompt is one token,
whose text tells whether a tool's result comes before it.
"""

import gguf
import numpy as np

from tools import tiny_gguf
from tools.tiny_gguf import HEAD_SIZE, PRINTED, UNPRINTED, WIDTH

END = "<|im_end|>"


class Silent(tiny_gguf.Writer):
    def noise(self, *shape, scale=0):
        return np.zeros(shape, np.float32)


def write(path, template, opening, call, done, *, hybrid=False):
    """`opening` ends each prompt of the template. `call` and `done` are lists of tokens."""
    scripts = {opening: call, f"</tool_response>{END}\n{opening}": done}
    kind = gguf.TokenType
    tokens = [*UNPRINTED, *PRINTED, "<|im_start|>", END]
    kinds = [kind.UNKNOWN, *[kind.CONTROL] * 2, *[kind.BYTE] * 256]
    kinds += [kind.NORMAL] * len(PRINTED) + [kind.CONTROL] * 2
    end, follows = len(tokens) - 1, {}
    for start, script in scripts.items():
        follows |= {len(tokens) + step: len(tokens) + step + 1 for step in range(len(script))}
        tokens += [start, *(piece.replace(" ", "▁") for piece in script)]
        kinds += [kind.USER_DEFINED, *[kind.NORMAL] * len(script)]
    embeddings, logits = np.zeros((2, len(tokens), WIDTH), np.float32)
    embeddings[:, 0], logits[end, 0] = 1, 10
    for axis, (token, following) in enumerate(follows.items(), start=1):
        embeddings[token] = np.eye(WIDTH)[axis]
        logits[following, axis] = 10

    out = Silent(path, "lfm2" if hybrid else "llama", 0, 0)
    out.add_tokenizer_model("llama")
    out.add_token_list(tokens)
    out.add_token_scores([0.0] * len(tokens))
    out.add_token_types(kinds)
    out.add_eos_token_id(end)
    out.add_add_space_prefix(False)
    out.add_chat_template(template)
    out.add_tensor("token_embd.weight", embeddings)
    out.add_tensor("output.weight", logits)
    tiny_gguf.add_layers(out, [0, 1] if hybrid else [1], context=131072)
    out.norms("", WIDTH, "token_embd_norm" if hybrid else "output_norm")
    if hybrid:
        out.add_uint32("lfm2.shortconv.l_cache", 3)
        out.norms("blk.1.", HEAD_SIZE, "attn_q_norm", "attn_k_norm")
    out.finish()
