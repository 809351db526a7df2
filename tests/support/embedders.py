"""Tiny random-weight models that embed or rank, in which a character is a token."""

import gguf
import numpy as np

from tools import tiny_gguf
from tools.tiny_gguf import WIDTH


def with_cache(path):
    """Like Qwen3-Embedding: it has a KV cache, and its vector is that of the last token."""
    with tiny_gguf.written(path, "llama", seed=1) as out:
        tiny_gguf.add_vocabulary(out)
        tiny_gguf.add_layers(out, [1])
        out.norms("", WIDTH, "output_norm")
        out.add_add_eos_token(True)
        out.add_pooling_type(gguf.PoolingType.LAST)
    return path


def without_cache(path, context=512, ranks=False):
    """A BERT, which must have a whole text in one batch."""
    tokens = tiny_gguf.UNPRINTED + tiny_gguf.PRINTED
    with tiny_gguf.written(path, "bert", seed=2) as out:
        out.add_tokenizer_model("llama")
        out.add_token_list(tokens)
        out.add_add_eos_token(True)
        out.add_sep_token_id(2)
        out.add_token_type_count(1)
        out.add_context_length(context)
        out.add_embedding_length(WIDTH)
        out.add_block_count(1)
        out.add_feed_forward_length(WIDTH)
        out.add_head_count(1)
        out.add_layer_norm_eps(1e-5)
        out.add_causal_attention(False)
        out.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)
        out.weights("", token_embd=(len(tokens), WIDTH), position_embd=(context, WIDTH))
        parts = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
        out.weights("blk.0.", **dict.fromkeys(parts, (WIDTH, WIDTH)))
        for norm in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
            out.norms("", WIDTH, norm)
            out.add_tensor(f"{norm}.bias", np.zeros(WIDTH, np.float32))
        if ranks:
            out.weights("", **{"cls.output": (1, WIDTH)})
    return path
