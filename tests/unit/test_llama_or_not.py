"""Which commands count as llama-server's, and what all the others are spared."""

from pathlib import Path

import pytest

from swapper.config.command import split_script
from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.engines.launch import Setup
from swapper.engines.llama.engine import LlamaEngine
from swapper.system.devices import Device

SETUP = Setup(5800, Path("/slots"), snapshots=True, has_saved=True, can_write=True, spare_ram=1)


def model(command, **keys):
    return Model(cmd=split_script(command), **keys)


OTHERS = [
    "vllm serve meta-llama/Llama-3.1-8B --served-model-name llama-server",
    "/opt/venv/bin/python3.12 -m vllm.entrypoints.openai.api_server --model /llama.cpp/a.gguf",
    "env HF_HOME=/data/hf uv run --directory /opt/x vllm serve /models/llama-server",
    "conda run -n sgl python -m sglang.launch_server --model-path llama",
    "bash -c 'source /opt/bin/activate && CUDA_VISIBLE_DEVICES=1 exec vllm serve llama | tee log'",
    "env OLLAMA_HOST=127.0.0.1:1 /usr/bin/ollama serve",
    "/opt/llama.cpp/whisper-server -m small.bin -fa --no-mmap",
    "nice sd-server --diffusion-model flux.gguf --llm llama.gguf",
    "python -u /opt/ComfyUI/main.py --cache-ram 4",
    "python -m llama_cpp.server --model a.gguf",
    "docker run --name a abetlen/llama-cpp-python --model a.gguf",
    "ssh box docker run vllm/vllm-openai --model llama",
    "sudo docker run --name llama-server lmsysorg/sglang python3 -m sglang.launch_server",
    "sh -c 'docker run --name a -v /llama.cpp:/m vllm/vllm-openai --model /m/a.gguf'",
    "docker run --name a --entrypoint whisper-server ghcr.io/mostlygeek/llama-swap:unified",
    "docker run --name a my/infer:1 --model meta-llama/Llama-3-8B",
    "docker run --name a my/infer:1 --model=meta-llama/Llama-3-8B",
    "docker run --name a my/infer:1 --model /models/llama-3 --max-model-len 8192",
    "docker run --name a my/infer:1 /models/llama-3 --served-model-name=llama-server",
    "docker run --name a localai/localai llama-3.2-1b-instruct",
    "docker compose up ollama",
    "timeout 1h vllm serve llama",
    "bash -o pipefail -c 'exec vllm serve llama'",
]


@pytest.mark.parametrize("command", OTHERS)
def test_another_server_gets_nothing_of_llama_servers(command):
    engine = engine_for(model(command))
    run = engine.plan(SETUP).launch.command
    assert (list(run.argv), run.env) == (list(split_script(command)), {})
    assert not (engine.is_named() or engine.can_resize or [*engine.warnings(snapshots=True)])
    assert engine.why_no_snapshots(with_doubts=True) == "its server can't save slots"
    assert engine.explain("CUDA out of memory").endswith(". Free some memory.")


NAMED = [
    "llama-server -m /models/vllm/whisper-server.gguf --alias sd-server",
    "llama-server.exe -m a.gguf",
    "taskset -c 0-7 /usr/local/bin/ik-llama-server -m a.gguf",
    "sudo -u ollama llama serve -m a.gguf",
    "sh -c 'whisper-server & llama-server -m a.gguf'",
    "docker run --name vllm ghcr.io/ggml-org/llama.cpp:server -m /vllm/a.gguf",
    "docker run kyuz0/amd-strix-halo-toolboxes:rocm-7.2 llama-server -m a.gguf",
    "docker run --entrypoint /app/llama-server my/vllm-and-more -m a.gguf",
]
MAY_HIDE_IT = [
    "/home/user/bin/run-qwen.sh 5800",
    "env A=b /opt/start --alias whisper-server",
    "nice start.sh sd-server",
    "python launch.py --like vllm serve",
    "llama-docker llama31-8b --no-warmup",
    "/bin/sh -c 'LLAMA_ARG_PORT=1 docker compose up orpheus'",
    "docker compose -f /home/user/vllm/docker-compose.yml up",
    "docker run -v /ollama:/m my/image -m /m/a.gguf",
    "docker run my/image -m models/a.gguf",
    "docker run my/image --model=models/a.gguf",
]


@pytest.mark.parametrize("command", NAMED + MAY_HIDE_IT)
def test_a_command_that_may_hide_llama_server_counts_as_its_own_unless_it_parks(command):
    assert isinstance(engine_for(model(command)), LlamaEngine)
    assert isinstance(engine_for(model(command, park="vllm")), LlamaEngine) == (command in NAMED)


@pytest.mark.parametrize(
    ("command", "shares"),
    [
        ("vllm serve m", {"cuda0": 1}),
        ("sd-server -ngl 0 -ts 1,1", {"cuda0": 1}),
        ("env CUDA_VISIBLE_DEVICES=2 vllm serve m", {"cuda2": 1}),
        ("vllm serve m --tensor-parallel-size 2", {"cuda0": 0.5, "cuda1": 0.5}),
        ("docker run --gpus device=1,2 lmsysorg/sglang --tp 2", {"cuda1": 0.5, "cuda2": 0.5}),
    ],
)
def test_another_servers_size_lies_on_the_gpus_that_it_uses(command, shares, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices = [Device(f"cuda{n}", 1 << 30, 0) for n in range(3)]
    assert engine_for(model(command)).gpu_shares(devices) == shares


@pytest.mark.parametrize("command", ["vllm serve m --api-key k", "sh -c 'vllm serve --api-key=k'"])
def test_another_servers_own_key_is_read(command):
    assert engine_for(model(command)).plan(SETUP).launch.key == "k"


@pytest.mark.parametrize("command", ["vllm serve m", "docker run vllm/vllm-openai --model llama"])
def test_a_figure_that_llama_servers_engine_has_stored_is_found(command):
    engine = engine_for(model(command))
    stored = LlamaEngine(engine.model)
    assert engine.earlier_fingerprint() == stored.fingerprint()
    assert engine.fingerprint() == stored.earlier_fingerprint()


def test_a_script_gets_advice_for_the_server_that_has_spoken():
    explain = engine_for(model("./start.sh")).explain
    assert "Lower -c" in explain("ggml_cuda: cudaMalloc failed: out of memory")
    assert "Lower -c" not in explain("torch.OutOfMemoryError: CUDA out of memory")


@pytest.mark.parametrize(
    ("line", "is_container"),
    [
        ('echo "on $HOST, no docker needed"', False),
        ("printf 'podman is slower' >&2", False),
        ("echo starting; docker compose up", True),
        ('echo "$(docker run image)"', True),
        ("echo 'docker run image' | sh", True),
    ],
)
def test_a_scripts_message_starts_no_container(tmp_path, line, is_container):
    (tmp_path / "start.sh").write_text(f"#!/bin/sh\n{line}\nexec llama-server\n")
    assert (
        engine_for(model(f"sh {tmp_path.as_posix()}/start.sh")).may_be_in_container()
        == is_container
    )
