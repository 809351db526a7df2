"""The bytes of GGUF files of each kind that repositories hold."""

import functools
import tempfile
from pathlib import Path

import gguf

from tools import tiny_gguf


def _written(architecture, fill, seed=1, split_max_tensors=0):
    """The bytes of each of its parts."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.gguf")
        with tiny_gguf.written(path, architecture, seed, split_max_tensors) as out:
            fill(out)
        return [part.read_bytes() for part in sorted(Path(folder).iterdir())]


def _fill_model(out):
    tiny_gguf.add_vocabulary(out)
    tiny_gguf.add_layers(out, [1, 1])
    out.norms("", tiny_gguf.WIDTH, "output_norm")


@functools.cache
def model(seed=1):
    return _written("llama", _fill_model, seed)[0]


def split_model(stem):
    """Its two parts, by their names."""
    parts = _written("llama", _fill_model, split_max_tensors=12)
    return {f"{stem}-0000{n}-of-00002.gguf": data for n, data in enumerate(parts, start=1)}


def embedder():
    def fill(out):
        _fill_model(out)
        out.add_pooling_type(gguf.PoolingType.MEAN)

    return _written("llama", fill)[0]


def model_with_head():
    """A whole model that also holds an MTP head, as Qwen's do."""

    def fill(out):
        out.add_uint32("qwen35.nextn_predict_layers", 1)
        _fill_model(out)
        out.norms("blk.1.nextn.", tiny_gguf.WIDTH, "eh_proj")

    return _written("qwen35", fill)[0]


def head(architecture="qwen35", width=tiny_gguf.WIDTH):
    """A draft head. One that was cut out of a model has that model's architecture and layers."""

    def fill(out):
        out.add_block_count(41)
        out.add_embedding_length(width)
        if architecture == "qwen35":
            out.add_uint32("qwen35.nextn_predict_layers", 1)
        tiny_gguf.add_vocabulary(out)
        out.norms("blk.40.nextn." if architecture == "qwen35" else "blk.0.", width, "eh_proj")

    return _written(architecture, fill)[0]


def projector(width=tiny_gguf.WIDTH, projector_type="gemma3"):
    """Only its header is of use."""

    def fill(out):
        out.add_clip_projector_type(projector_type)
        out.add_vision_projection_dim(width)
        out.norms("mm.", 32, "norm")

    return _written("clip", fill)[0]


def importance_matrix():
    def fill(out):
        out.add_type("imatrix")
        out.norms("blk.0.", 32, "attn_q")

    return _written("", fill)[0]


def image_model():
    return _written("flux", lambda out: out.norms("double_blocks.0.", 32, "norm"))[0]
