from pathlib import Path

import pytest

from swapper.config.types import Model
from swapper.config.units import GIB, MIB
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.gguf import GgufFile, Header
from swapper.engines.llama.memory import fit_params
from swapper.engines.llama.memory.memory_use import Files, from_headers, read_files
from swapper.models.naming import projector_for
from swapper.system import host, page_cache
from swapper.system.devices import Device
from tools import tiny_gguf

GPUS = [Device("cuda0", 24 * GIB, 0, "GPU-aaa"), Device("cuda1", 8 * GIB, 0, "GPU-bbb")]
# Seven layers of 1 MiB of attention and 10 MiB of experts, and 1 MiB at either end.
EXPERTS = Header(
    {
        "general.architecture": "x",
        "x.block_count": 7,
        "x.embedding_length": 256,
        "x.attention.head_count": 1,
    },
    {"token_embd.weight": MIB, "output.weight": MIB}
    | {f"blk.{n}.attn_k.weight": MIB for n in range(7)}
    | {f"blk.{n}.ffn_up_exps.weight": 10 * MIB for n in range(7)},
    complete=True,
)


def command(text, **env):
    return Flags.of(Model(cmd=("llama-server", *text.split()), env=tuple(env.items())))


PLACEMENTS = {  # flags, environment, MiB of weights and of KV on each device
    "by the size of each GPU": ("", {}, {"host": (1, 0), "cuda0": (66, 6), "cuda1": (12, 1)}),
    "tensor split": ("-ts 1,1", {}, {"host": (1, 0), "cuda0": (44, 4), "cuda1": (34, 3)}),
    "one visible": ("", {"CUDA_VISIBLE_DEVICES": "1"}, {"host": (1, 0), "cuda1": (78, 7)}),
    "renumbered": (
        "-dev CUDA1",
        {"CUDA_VISIBLE_DEVICES": "1,0"},
        {"host": (1, 0), "cuda0": (78, 7)},
    ),
    "none visible": ("", {"CUDA_VISIBLE_DEVICES": ""}, {"host": (79, 7)}),
    "no device": ("--device none", {}, {"host": (79, 7)}),
    "main GPU": ("-sm none -mg 1 -ngl 3", {}, {"host": (56, 5), "cuda1": (23, 2)}),
    "by variable": ("-dev CUDA0", {"LLAMA_ARG_N_GPU_LAYERS": "0"}, {"host": (79, 7)}),
    "all experts on the CPU": ("-dev CUDA0 -cmoe", {}, {"host": (71, 0), "cuda0": (8, 7)}),
    "some experts": ("-dev CUDA0 --n-cpu-moe 2", {}, {"host": (21, 0), "cuda0": (58, 7)}),
    "by pattern": (r"-dev CUDA0 -ot blk\.[56].*exps=CPU", {}, {"host": (21, 0), "cuda0": (58, 7)}),
    "cache in RAM": ("-dev CUDA0 -nkvo -ctk f32 -ctv f32", {}, {"host": (1, 14), "cuda0": (78, 0)}),
}


@pytest.mark.parametrize(("text", "env", "expected"), PLACEMENTS.values(), ids=PLACEMENTS)
def test_where_weights_and_cache_go(text, env, expected):
    parts = from_headers(Files(EXPERTS), command(f"-c 1024 {text}", **env), GPUS).parts
    assert {name: (p.weights / MIB, p.cache / MIB) for name, p in parts.items()} == expected


def test_a_draft_model_and_a_projector_count(tmp_path):
    tiny_gguf.dense(tmp_path / "a.gguf", seed=1)
    tiny_gguf.projector(tmp_path / "mmproj.gguf")
    base = f"-m {tmp_path}/a.gguf"

    def weights(more):
        given = command(f"{base} {more}")
        return from_headers(read_files(given), given, []).parts["host"].weights

    assert weights(f"-md {tmp_path}/a.gguf") == 2 * weights("")
    assert weights(f"--mmproj {tmp_path}/mmproj.gguf") > weights("")


def test_fit_params_names_gpus_as_the_process_sees_them():
    given = command("", CUDA_VISIBLE_DEVICES="1")
    estimate = fit_params.read_output(
        "CUDA0 700 80 100 \nHost 20 0 9\n", Files(EXPERTS), given, GPUS
    )
    assert estimate.memory["cuda1"] == (700 + 80 + 100 + 400) * MIB


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


CGROUPS = {
    "v2, limited above": {
        "proc/self/cgroup": "0::/outer/inner",
        "sys/fs/cgroup/outer/inner/memory.max": "max",
        "sys/fs/cgroup/outer/memory.max": 100 * MIB,
        "sys/fs/cgroup/outer/memory.current": 60 * MIB,
        "sys/fs/cgroup/outer/memory.stat": f"active_file {10 * MIB}\ninactive_file {20 * MIB}",
    },
    "v1, in a container": {
        "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 60 * MIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {30 * MIB}",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_ram_is_what_the_cgroup_allows(tmp_path, files):
    write(tmp_path, files)
    assert host.read(tmp_path) == Device("host", 100 * MIB, 30 * MIB)


def test_a_projector_is_paired_only_where_it_is_clear():
    gemma, qwen, named, unnamed = (
        GgufFile(Path(f"/m/{name}.gguf"), Header({}, {}, True))
        for name in ("gemma-Q4_0", "qwen-Q4_0", "mmproj-gemma-f16", "mmproj-F16")
    )
    assert projector_for(gemma, [gemma, qwen], [unnamed, named]) is named
    assert projector_for(qwen, [gemma, qwen], [unnamed, named]) is None
    assert projector_for(qwen, [qwen], [unnamed]) is unnamed


def test_warming_skips_what_is_cached_and_stops_when_told(tmp_path, monkeypatch):
    path = tmp_path / "weights"
    path.write_bytes(bytes(4 * page_cache.CHUNK))
    monkeypatch.setattr(page_cache, "_is_cached", lambda file, offset: offset < page_cache.CHUNK)
    assert page_cache.warm([path, tmp_path / "missing"], lambda: True) == 3 * page_cache.CHUNK
    assert page_cache.warm([path], iter([True, True, False]).__next__) == page_cache.CHUNK
