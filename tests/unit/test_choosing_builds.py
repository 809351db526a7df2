"""Which of llama.cpp's builds are worth a try."""

import pytest

from swapper.engines.llama.install.builds import Asset, choose
from swapper.errors import CommandError
from swapper.system.hardware import Hardware
from tests.support.releases import KINDS

ASSETS = [Asset(f"llama-b1-bin-{kind}.tar.gz", 1, "") for kind in KINDS]
FOR_WINDOWS = """
    cpu-x64 cpu-arm64 vulkan-x64 vulkan-arm64 cuda-12.4-x64 cuda-13.5-x64 cuda-13.5-arm64
    rocm-10.0-x64 sycl-x64 openvino-2026.4.1-x64 opencl-adreno-arm64
"""
ASSETS += [Asset(f"llama-b1-bin-win-{kind}.zip", 1, "") for kind in FOR_WINDOWS.split()]
ASSETS += [Asset(f"cudart-llama-bin-win-cuda-{v}-x64.zip", 1, "") for v in ("12.4", "13.5")]


def nvidia(driver, *cards, arch="x64", system="Linux"):
    return Hardware(system, arch, ("cuda0",), driver, cards)


def kinds(hardware, asked=None, assets=ASSETS):
    builds = choose(assets, hardware, asked).builds
    return " ".join(build.name.split("-", 4)[4].removesuffix("-x64") for build in builds)


CASES = {
    "no GPU": (Hardware("Linux", "x64"), "x64"),
    "RTX 40, driver 580": (nvidia((13, 0), (8, 9)), "cuda-13.5 cuda-12.8 vulkan x64"),
    "T4, driver 580": (nvidia((13, 0), (7, 5)), "cuda-12.8 vulkan x64"),
    "A100, driver 580": (nvidia((13, 0), (8, 0)), "cuda-12.8 vulkan x64"),
    "RTX 30 beside H100": (nvidia((13, 0), (8, 6), (9, 0)), "cuda-12.8 vulkan x64"),
    "H100, a new driver": (nvidia((13, 5), (9, 0)), "cuda-13.5 cuda-12.8 vulkan x64"),
    "GTX 10, a new driver": (nvidia((13, 5), (6, 1)), "cuda-12.8 vulkan x64"),
    "RTX 30, driver 535": (nvidia((12, 2), (8, 6)), "cuda-12.8 vulkan x64"),
    "RTX 20, driver 550": (nvidia((12, 4), (7, 5)), "vulkan x64"),
    "RTX 30, CUDA 11": (nvidia((11, 8), (8, 6)), "vulkan x64"),
    "DGX Spark": (nvidia((13, 0), (12, 1), arch="arm64"), "cuda-13.5-arm64 vulkan-arm64 arm64"),
    "GH200, driver 580": (nvidia((13, 0), (9, 0), arch="arm64"), "vulkan-arm64 arm64"),
    "AMD": (Hardware("Linux", "x64", ("rocm0",)), "vulkan x64"),
    "AMD with ROCm": (Hardware("Linux", "x64", ("rocm0",), has_rocm=True), "vulkan rocm-10.0 x64"),
    "Intel": (Hardware("Linux", "x64", ("intel-arc",)), "vulkan x64"),
    "Apple silicon": (Hardware("Darwin", "arm64", ("metal",)), "arm64"),
    "IBM Z": (Hardware("Linux", "s390x"), "s390x"),
    "Windows": (Hardware("Windows", "x64"), "cpu"),
    "Windows, RTX 50": (
        nvidia((13, 0), (12, 0), system="Windows"),
        "cuda-13.5 cuda-12.4 vulkan cpu",
    ),
    "Windows, GTX 10": (nvidia((13, 0), (6, 1), system="Windows"), "cuda-12.4 vulkan cpu"),
    "Windows, AMD": (Hardware("Windows", "x64", ("rocm",), has_rocm=True), "vulkan rocm-10.0 cpu"),
    "Windows on Arm": (Hardware("Windows", "arm64"), "cpu-arm64"),
}


@pytest.mark.parametrize(("hardware", "expected"), CASES.values(), ids=CASES)
def test_the_builds_to_try_from_the_best_down(hardware, expected):
    assert kinds(hardware) == expected


def test_a_backend_that_is_asked_for():
    plain = Hardware("Linux", "x64")
    assert kinds(plain, "sycl") == "sycl-fp32 sycl-fp16"
    assert kinds(plain, "cuda") == "cuda-12.8"
    with pytest.raises(CommandError, match=r"7\.5 it needs a driver with CUDA 12\.8, and .* 12\.4"):
        kinds(nvidia((12, 4), (7, 5)), "cuda")
    with pytest.raises(CommandError, match=r"no metal build for Darwin on x64\. It has: cpu\."):
        kinds(Hardware("Darwin", "x64"), "metal")


def test_a_file_whose_upload_has_not_ended_is_passed_over():
    unfinished = Asset("llama-b1-bin-ubuntu-vulkan-x64.tar.gz", 0, "", state="open")
    assets = [unfinished, *(asset for asset in ASSETS if "vulkan" not in asset.name)]
    assert kinds(Hardware("Linux", "x64", ("rocm0",)), assets=assets) == "x64"


def test_a_driver_whose_library_does_not_answer_is_named():
    choice = choose(ASSETS, Hardware("Linux", "x64", ("nvidia",)))
    assert [build.backend for build in choice.builds] == ["vulkan", "cpu"]
    assert "nvidia-smi" in choice.left_out[0]


def test_windows_runtime_for_cuda_is_found_although_its_name_has_no_tag():
    builds = choose(ASSETS, nvidia((13, 0), (8, 9), system="Windows")).builds
    assert [build.libraries and build.libraries.name for build in builds] == [
        "cudart-llama-bin-win-cuda-13.5-x64.zip",
        "cudart-llama-bin-win-cuda-12.4-x64.zip",
        None,
        None,
    ]
    assert kinds(Hardware("Windows", "arm64"), "opencl") == "opencl-adreno-arm64"
