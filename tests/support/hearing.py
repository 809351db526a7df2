"""An audio encoder for the tiny dense models, with which the real llama-server transcribes."""

import io
import wave

import numpy as np

from tools.tiny_gguf import WIDTH, written

MEL_BINS = 80
FRAMES = 1500
STACKED = 50  # frames for each token, so that a recording takes 30
SIZE = 32


def write_encoder(path):
    with written(path, "clip", seed=9) as out:
        out.add_type("mmproj")
        out.add_clip_has_audio_encoder(True)
        out.add_clip_projector_type("ultravox")
        out.add_audio_embedding_length(SIZE)
        out.add_audio_feed_forward_length(SIZE)
        out.add_audio_projection_dim(WIDTH)
        out.add_audio_block_count(1)
        out.add_audio_head_count(1)
        out.add_audio_attention_layernorm_eps(1e-5)
        out.add_audio_num_mel_bins(MEL_BINS)
        out.add_audio_stack_factor(STACKED)
        for number, channels in enumerate((MEL_BINS, SIZE), start=1):
            kernel = out.noise(SIZE, channels, 3).astype(np.float16)
            out.add_tensor(f"a.conv1d.{number}.weight", kernel)
            out.add_tensor(f"a.conv1d.{number}.bias", out.noise(SIZE, 1))
        out.weights("a.", position_embd=(FRAMES, SIZE))
        parts = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down")
        out.weights("a.blk.0.", **dict.fromkeys(parts, (SIZE, SIZE)))
        out.norms("a.blk.0.", SIZE, "ln1", "ln2")
        for part in ("ln1", "ln2", "attn_q", "attn_v"):
            out.add_tensor(f"a.blk.0.{part}.bias", out.noise(SIZE))
        out.weights("mm.a.mlp.", **{"1": (2 * SIZE, SIZE * STACKED), "2": (WIDTH, SIZE)})
        out.norms("mm.a.", SIZE * STACKED, "norm_pre")
        out.norms("mm.a.", SIZE, "norm_mid")
    return path


def recording():
    data = io.BytesIO()
    with wave.open(data, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((np.sin(np.arange(16000) / 5) * 9000).astype("<i2").tobytes())
    return data.getvalue()
