"""The real llama-server refuses the layouts of Ollama's that a tiny model can be given."""

import shlex
import subprocess

import pytest

from swapper.engines.llama.command.from_ollama import why_unloadable
from swapper.engines.llama.gguf import read_header
from tests.support.newcomer import gguf
from tests.support.servers import MODELS, PATIENCE, free_port
from tools import tiny_gguf

AS_MODEL = "-m {}"
AS_PROJECTOR = f"-m {MODELS / 'tiny-a.gguf'} --mmproj {{}}"


def without_epsilon(path):
    path.write_bytes(gguf("tiny-windowed").replace(b"rms_epsilon", b"rms_unknown"))


def without_projector_type(path):
    path.write_bytes(gguf("tiny-mmproj").replace(b"projector_type", b"projector_none"))


def with_output_norm(path):
    with tiny_gguf.written(path, "lfm2", seed=3) as out:
        tiny_gguf.add_vocabulary(out)
        tiny_gguf.add_layers(out, [0, 1])
        out.add_uint32("lfm2.shortconv.l_cache", 3)
        out.norms("", tiny_gguf.WIDTH, "output_norm")
        out.norms("blk.1.", tiny_gguf.HEAD_SIZE, "attn_q_norm", "attn_k_norm")


@pytest.mark.parametrize(
    ("write", "flags", "words"),
    [
        (without_epsilon, AS_MODEL, "layer_norm_rms_epsilon"),
        (with_output_norm, AS_MODEL, "token_embd_norm"),
        (without_projector_type, AS_PROJECTOR, "projector type"),
    ],
)
def test_what_swapper_skips_does_not_load(tmp_path, write, flags, words):
    file = tmp_path / "model.gguf"
    write(file)
    command = shlex.split(f"llama-server --port {free_port()} {flags.format(file)}")
    run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode != 0
    assert words in run.stderr
    assert why_unloadable(read_header(file))
