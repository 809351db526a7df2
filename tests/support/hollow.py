"""Models of any size whose weights are a hole in the file, so that they cost no time or disk."""

import math
import os

import gguf
import numpy as np

from tools import tiny_gguf


def write(path, shape, context=131_072):
    """The real llama-server loads it. All its weights are zero."""
    layers, width, feed_forward, heads, kv_heads, experts = shape
    out = gguf.GGUFWriter(path, "llama")
    tokens = tiny_gguf.UNPRINTED + tiny_gguf.PRINTED
    out.add_tokenizer_model("llama")
    out.add_token_list(tokens)
    out.add_chat_template(tiny_gguf.TEMPLATE)
    out.add_context_length(context)
    out.add_embedding_length(width)
    out.add_block_count(layers)
    out.add_feed_forward_length(feed_forward)
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_key_length(128)
    out.add_value_length(128)
    out.add_layer_norm_rms_eps(1e-5)
    many = (experts,) if experts else ()
    suffix = "_exps" if experts else ""
    block = {
        "attn_norm": (width,),
        "ffn_norm": (width,),
        "attn_q": (heads * 128, width),
        "attn_k": (kv_heads * 128, width),
        "attn_v": (kv_heads * 128, width),
        "attn_output": (width, heads * 128),
        f"ffn_gate{suffix}": (*many, feed_forward, width),
        f"ffn_up{suffix}": (*many, feed_forward, width),
        f"ffn_down{suffix}": (*many, width, feed_forward),
    }
    if experts:
        out.add_expert_count(experts)
        out.add_expert_used_count(2)
        block["ffn_gate_inp"] = (experts, width)
    shapes = {"token_embd": (len(tokens), width), "output_norm": (width,)}
    shapes |= {f"blk.{n}.{name}": sides for n in range(layers) for name, sides in block.items()}
    total = 0
    for name, sides in shapes.items():
        kind = gguf.GGMLQuantizationType.F32
        size = math.prod(sides) * 4
        if len(sides) > 1:
            kind = gguf.GGMLQuantizationType.Q4_0
            size = math.prod(sides) * 18 // 32
        out.add_tensor_info(f"{name}.weight", sides, np.dtype(np.float32), size, kind)
        total += size + -size % 32
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    out.close()
    start = path.stat().st_size
    os.truncate(path, start + -start % 32 + total)
    return path
