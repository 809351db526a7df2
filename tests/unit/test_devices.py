"""What the amdgpu driver reports, and which device a command is counted on."""

import pytest

from swapper.config.types import Model
from swapper.config.units import GIB, MIB
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.memory import offload
from swapper.memory import budget, meter
from swapper.system import amd
from swapper.system.devices import Device


def card(root, address, vram, gtt, *, used=(0, 0), **files):
    folder = root / "sys/devices" / address
    folder.mkdir(parents=True)
    sizes = {"vram_total": vram, "gtt_total": gtt, "vram_used": used[0], "gtt_used": used[1]}
    for name, value in ({f"mem_info_{k}": n for k, n in sizes.items()} | files).items():
        (folder / name).write_bytes(value if isinstance(value, bytes) else b"%a\n" % value)
    (link := root / f"sys/class/drm/card{address[6]}").mkdir(parents=True)
    (link / "device").symlink_to(folder)


def client(root, address, vram_kib, gtt_kib):
    """Under two descriptors."""
    (folder := root / "proc/42/fdinfo").mkdir(parents=True)
    text = f"drm-pdev:\t{address}\ndrm-client-id:\t7\n"
    text += f"drm-memory-vram:\t{vram_kib} KiB\ndrm-memory-gtt: \t{gtt_kib} KiB\n"
    for name in "56":
        (folder / name).write_text(text)


CARD, APU = {"gpu_metrics": b"\x78\x00\x01\x03"}, {"gpu_metrics": b"\x08\x01\x03\x00"}


@pytest.mark.unix("it reads the files of Linux's driver")
def test_a_card_counts_only_its_own_memory(tmp_path):
    card(tmp_path, "0000:03:00.0", 24 * GIB, 32 * GIB, used=(5 * MIB, 9), unique_id=b"5f3a", **CARD)
    client(tmp_path, "0000:03:00.0", 2048, 4096)
    expected = Device("rocm0", 24 * GIB, 5 * MIB, "GPU-5f3a", {42: 2 * MIB})
    assert amd.read([42], tmp_path) == [expected]


@pytest.mark.parametrize("sign", [APU, {"device": b"0x1586\n"}], ids=["metrics", "id"])
@pytest.mark.unix("it reads the files of Linux's driver")
def test_a_strix_halo_has_all_of_ram_and_its_buffers_are_the_models(tmp_path, monkeypatch, sign):
    """The figures are from reports on nix-amd-ai and nvtop."""
    card(tmp_path, "0000:c5:00.0", 4 * GIB, 96 * GIB, used=(GIB, 24 * GIB), **sign)
    client(tmp_path, "0000:c5:00.0", 5 * 1024, 24 * 1024 * 1024)
    monkeypatch.setattr(meter, "read_gpus", lambda pids=(): amd.read(pids, tmp_path))
    monkeypatch.setattr(meter.host, "read", lambda: Device("host", 124 * GIB, 28 * GIB))
    (host,) = meter.read_devices()
    assert (host.total, host.used) == (128 * GIB, 32 * GIB)
    assert budget.resolve("auto", [host], {})["host"] > 100 * GIB
    model = meter.Meter(None, True)
    model.pids = {42}
    assert model.sample(None, quickly=False) == {"host": 24 * GIB + 5 * MIB}
    assert model.private == 24 * GIB + 5 * MIB  # and so it is not another program's too
    assert model.unreleased() == ["rocm0"]


@pytest.mark.parametrize(("vram", "gtt", "is_unified"), [(0.5, 62, True), (96, 15, False)])
@pytest.mark.unix("it reads the files of Linux's driver")
def test_the_smallest_and_the_largest_carve_out(tmp_path, vram, gtt, is_unified):
    card(tmp_path, "0000:c5:00.0", int(vram * GIB), gtt * GIB, **APU)
    assert amd.read([], tmp_path)[0].is_unified == is_unified


INTEGRATED = Device("rocm0", GIB // 2, 0, is_unified=True)
DEVICES = [
    Device("rocm1", 16 * GIB, 0, "GPU-aaaa"),
    Device("rocm2", 16 * GIB, 0, "GPU-bbbb"),
    Device("host", 64 * GIB, 0, integrated=(INTEGRATED,)),
]
CHOICES = [
    ("", {}, {"rocm1", "rocm2"}),
    ("-sm tensor", {}, {"rocm1", "rocm2"}),
    ("--device ROCm1", {}, {"rocm1"}),
    ("--device ROCm0", {}, set()),
    ("", {"ROCR_VISIBLE_DEVICES": "GPU-bbbb"}, {"rocm2"}),
    ("--device ROCm1", {"HIP_VISIBLE_DEVICES": "0,2"}, {"rocm2"}),
    ("--device Vulkan0", {"GGML_VK_VISIBLE_DEVICES": "2"}, {"rocm2"}),
]


@pytest.mark.parametrize(("words", "env", "expected"), CHOICES)
def test_the_gpus_that_a_command_means(words, env, expected):
    command = Flags.of(Model(cmd=("llama-server", *words.split()), env=tuple(env.items())))
    assert offload.shares(command, DEVICES).keys() == expected
