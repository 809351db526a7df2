"""swapper engine install on the machines that people have."""

import fcntl
import os
import shutil
import subprocess
import time

import pytest

from tests.support.fake_machines import MACHINE, mac
from tests.support.releases import Releases, files_of, listed
from tests.support.servers import wait_until

T4 = {
    "FAKE_CUDA": listed("CUDA0", "Tesla T4", 14913),
    "FAKE_VULKAN": listed("Vulkan0", "Tesla T4", 15360),
    "FAKE_LIBRARIES": "libcuda.so.1 libvulkan.so.1",
}
DEBIAN_12 = {"FAKE_GLIBC": "36"}
CUDA_13, CUDA_12, VULKAN, CPU = (
    f"llama-b1-bin-ubuntu-{kind}x64" for kind in ("cuda-13.5-", "cuda-12.8-", "vulkan-", "")
)


@pytest.fixture
def releases(newcomer):
    with Releases() as releases:
        releases.publish("b1")
        newcomer.env |= {"SWAPPER_RELEASES_URL": f"{releases.url}/releases", "PATH": "/nowhere"}
        newcomer.env |= MACHINE
        yield releases


def install(newcomer, *args, code=0, **env):
    run = newcomer.cli("engine", "install", *args, **env)
    assert run.returncode == code, run.stderr
    return run.stderr


def engines(newcomer):
    return newcomer.home / ".local/share/swapper/engine"


def installed(newcomer):
    return (engines(newcomer) / "current").resolve().name


def test_a_build_whose_ptx_the_driver_cannot_compile_is_left_out(newcomer, releases, gpus):
    gpus(15000, cuda=13000, capability=(8, 9))
    install(newcomer, **T4)
    assert releases.take_fetched() == [CUDA_13, f"cudart-{CUDA_13}"]

    gpus(15000, cuda=13000, capability=(7, 5))
    doctor = newcomer.cli("doctor", **T4)
    said = install(newcomer, **T4, CUDA_VISIBLE_DEVICES="")
    assert installed(newcomer) == CUDA_12
    assert releases.take_fetched() == [CUDA_12, f"cudart-{CUDA_12}"]
    reason = "capability 7.5 it needs a driver with CUDA 13.5, and the driver has CUDA 13.0"
    assert reason in said
    assert "It sees Tesla T4." in said
    assert (doctor.returncode, reason in doctor.stdout) == (1, True)


def test_vulkan_is_tried_where_the_c_library_is_too_old_for_cuda(newcomer, releases, gpus):
    gpus(15000, cuda=13000)
    said = install(newcomer, **T4, **DEBIAN_12)
    assert releases.take_fetched() == [CUDA_13, CUDA_12, VULKAN]
    assert f"{CUDA_12} does not run here: it needs GLIBC_2.38" in said
    assert sorted(os.listdir(engines(newcomer))) == ["current", VULKAN]  # noqa: PTH208


def test_a_build_is_kept_only_if_it_sees_the_card(newcomer, releases, gpus):
    gpus(15000)
    integrated = listed("Vulkan0", "Intel(R) Iris(R) Xe Graphics (ADL GT2)", 16000)
    said = install(newcomer, **T4 | {"FAKE_LIBRARIES": "libvulkan.so.1", "FAKE_VULKAN": integrated})
    assert installed(newcomer) == CPU
    assert f"{CUDA_12} does not see the GPU: libcuda.so.1 is missing" in said
    assert f"{VULKAN} does not see the GPU" in said
    assert "models will run on the CPU" in said

    said = install(newcomer, "--backend", "vulkan")
    assert installed(newcomer) == VULKAN
    assert "on Debian and Ubuntu, install libvulkan1" in said
    assert "install libvulkan1" in newcomer.cli("doctor").stdout


def test_a_build_that_uses_the_gpu_is_not_replaced_by_a_worse_one(newcomer, releases, gpus):
    gpus(15000)
    only_cuda = T4 | {"FAKE_LIBRARIES": "libcuda.so.1"}
    install(newcomer, **only_cuda)
    releases.publish("b2")
    del releases.files["/storage/cudart-llama-b2-bin-ubuntu-cuda-12.8-x64.tar.gz"]
    assert "answered 404" in install(newcomer, code=1, **T4)
    said = install(newcomer, "--backend", "vulkan", code=1, **only_cuda)
    assert f"{CUDA_12} stays installed, as it sees Tesla T4" in said
    assert installed(newcomer) == CUDA_12


def test_a_python_under_rosetta_gets_the_build_with_metal(newcomer, releases):
    metal = listed("MTL0", "Apple M4", 18186) + "\n" + listed("BLAS", "Accelerate", 0)
    said = install(newcomer, **mac("x86_64"), FAKE_METAL=metal)
    assert installed(newcomer) == "llama-b1-bin-macos-arm64"
    assert "It sees Apple M4." in said


def test_what_github_may_answer(newcomer, releases):
    limit = {"x-ratelimit-remaining": 0, "x-ratelimit-reset": int(time.time()) + 3000}
    releases.refusals = [(403, limit)]
    assert "asks for no more requests for" in install(newcomer, code=1)
    releases.publish("b2", names_it=False)
    releases.refusals = [(403, {"retry-after": 1})]
    assert "Waiting for that" in install(newcomer)
    assert installed(newcomer) == CPU.replace("b1", "b2")


def test_one_installs_at_a_time_and_clears_what_a_killed_one_has_left(newcomer, releases):
    (engines(newcomer) / "trial-x/programs").mkdir(parents=True)
    (engines(newcomer) / "cudart-llama-b0-bin-ubuntu-cuda-12.8-x64.tar.gz.part").touch()
    held = os.open(engines(newcomer), os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    assert "is being installed already" in install(newcomer, code=1)
    fcntl.flock(held, fcntl.LOCK_UN)
    os.close(held)
    install(newcomer)
    assert {path.name for path in engines(newcomer).iterdir()} == {"current", CPU}


def test_the_stand_in_lists_and_complains_as_the_real_program_does(tmp_path):
    stand_in = tmp_path / "llama-server"
    stand_in.write_bytes(files_of("ubuntu-vulkan-x64")["llama-server"])
    stand_in.chmod(0o755)
    env = os.environ | {"GGML_BACKEND_PATH": "libvulkan.so.1.absent"}

    def complaining(server):
        """The real program may exit before it has written its log."""
        run = subprocess.run([server, "--list-devices"], env=env, capture_output=True, text=True)
        return run if "failed to load" in run.stderr else None

    ours = complaining(stand_in)
    real = wait_until(lambda: complaining(shutil.which("llama-server")))
    assert (real.returncode, ours.returncode) == (0, 0)
    assert real.stdout.splitlines()[0] == ours.stdout.splitlines()[0]
    assert ours.stderr.replace("libvulkan.so.1:", "libvulkan.so.1.absent:") in real.stderr
