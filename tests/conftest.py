import compileall
import gc
import json
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import forking
from tests.support.clusters import Cluster, Nats
from tests.support.disks import UNPRIVILEGED
from tests.support.garbage import lasting_objects
from tests.support.newcomer import Newcomer
from tests.support.servers import MODELS, ON_WINDOWS, ROOT, Bare, Swapper, llama_command

RELEASES = ["8042a25", "5dd5b13"]  # the commits of main that were released
FAKE_NVML = str(ROOT / "tests/support/nvml")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Chromium would emulate a GPU, and build its address bar's menus as web pages for each window.
# It heeds only the last list of features, so this one repeats those of Playwright's that matter.
UNUSED_FEATURES = [
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "SpareRendererForSitePerProcess"),
    *("HttpsUpgrades", "HttpsFirstBalancedModeAutoEnable", "PaintHolding", "MediaRouter"),
    *("OptimizationHints", "NetworkTimeServiceQuerying", "AimEnabled", "PreconnectToSearch"),
    *("AvoidUnnecessaryBeforeUnloadCheckSync", "DestroyProfileOnBrowserClose", "LensOverlay"),
]
LEAN = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--in-process-gpu",
    "--enable-features=NetworkServiceInProcess2",
    "--process-per-site",
    f"--disable-features={','.join(UNUSED_FEATURES)}",
]
gc.set_threshold(20_000)  # allocations between collections; Python's own is 700
os.environ["GGML_NO_BACKTRACE"] = "1"  # or an abort waits for a debugger
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or llama.cpp's threads spin while one waits for a core
# No test needs a public authority, and each new HTTP client would read all of their certificates.
os.environ.pop("SSL_CERT_FILE", None)
os.environ["SSL_CERT_DIR"] = os.devnull
# Benchmarks allow no forks, as they need the real command's memory.
forking.allow()
forking.allow(prefix=UNPRIVILEGED)
forking.allow(pythonpath=str(ROOT / "tests/support/extended"))  # routes are made at import
for _folder in ("crowded", "faulty", "hasty", "impatient", "nvml"):
    forking.allow_patches(ROOT / "tests/support" / _folder)
# No test may find the models or the engine of whoever runs it. Podman needs its own home.
if "PODMAN" not in os.environ:
    _home = tempfile.TemporaryDirectory(prefix="swapper-tests-")
    os.environ["HOME"] = _home.name
    if ON_WINDOWS:
        os.environ["USERPROFILE"] = _home.name
        os.environ["APPDATA"] = str(Path(_home.name, "AppData/Roaming"))
        os.environ["LOCALAPPDATA"] = str(Path(_home.name, "AppData/Local"))
    for _name in [n for n in os.environ if n.startswith(("XDG_", "HF_", "LLAMA_CACHE"))]:
        del os.environ[_name]
os.environ["OLLAMA_MODELS"] = os.devnull
if ON_WINDOWS:  # where a test that times out ends pytest with no teardown
    from swapper.system.windows.groups import _enter_own_job

    _enter_own_job()

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=20_000, deadline=None, database=None)
settings.load_profile("quick")


def pytest_sessionstart(session):
    is_set_up = shutil.which("llama-server") and (MODELS / "tiny-a.gguf").exists()
    if not is_set_up and not all("tests/unit" in path for path in session.config.args):
        pytest.exit("llama-server or the test models are missing. Run `make test`.", returncode=1)


def pytest_runtest_setup(item):
    if ON_WINDOWS and (mark := item.get_closest_marker("unix")):
        pytest.skip(*mark.args, **mark.kwargs)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting_objects():
        return (yield)


def pytest_unconfigure():
    gc.freeze()  # or pytest and Python would look through every object several times as they end


@pytest.fixture
def serve(tmp_path, request):
    """Starts swapper. Any fault of its own fails the test."""
    started, ram = [], not request.node.get_closest_marker("disk_only")

    def start(models=None, *, folder=None, args=None, env=None, key=None, prefix=(), **config):
        folder = folder or tmp_path / f"swapper{len(started)}"
        config = {"models": models or {}, **config}
        started.append(Swapper(folder, config, args=args, env=env, key=key, prefix=prefix, ram=ram))
        return started[-1]

    yield start
    for swapper in started:
        swapper.close()
        print(swapper.log[-6000:])
    assert [fault for swapper in started for fault in swapper.faults()] == []


@pytest.fixture
def bare():
    """Starts a llama-server that never swaps, as the reference."""
    started = []

    def start(name="tiny-a", flags="", command=None, env=None):
        started.append(Bare(command or llama_command(name, flags), env))
        return started[-1].ready()

    yield start
    for server in started:
        server.close()


@pytest.fixture
def newcomer(tmp_path):
    """Somebody with an empty home, and a hub on loopback."""
    person = Newcomer(tmp_path / "home")
    yield person
    person.hub.shutdown()


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path, Nats(tmp_path / "nats"))
    yield cluster
    cluster.close()
    for node in cluster.nodes:
        print(node.name, node.log[-3000:])
    assert [fault for node in cluster.nodes for fault in node.faults()] == []


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Gives the environment in which swapper sees fake NVIDIA GPUs of these MiB."""

    def install(*totals, attribution="exact", **driver):
        settings = {"totals": totals, "attribution": attribution, **driver}
        (tmp_path / "gpus.json").write_text(json.dumps(settings))
        monkeypatch.setenv("FAKE_GPUS", str(tmp_path))
        return {"PYTHONPATH": FAKE_NVML}

    return install


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(64)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def gate(tmp_path):
    """A fake server's reply waits until this file is touched."""
    return tmp_path / "gate"


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """The environment in which `swapper` is an earlier release, from git's history."""
    folder = tmp_path_factory.mktemp("release")
    packed = subprocess.run(
        ["git", "archive", request.param, "swapper"], cwd=ROOT, stdout=subprocess.PIPE
    )
    assert packed.returncode == 0, "The upgrade tests need git's history: git fetch --unshallow"
    subprocess.run(["tar", "x", "-C", folder], input=packed.stdout, check=True)
    compileall.compile_dir(folder, quiet=1)
    forking.allow(pythonpath=str(folder))
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        program = Path(shutil.which("chromium")).resolve()
        yield playwright.chromium.launch(executable_path=program, args=QUIET + LEAN)


@pytest.fixture
def visit(browser):
    """Opens a tab. A script error, or a request to anywhere else, fails the test."""
    window, problems = browser.new_context(viewport={"width": 1280, "height": 900}), []

    def visit(url):
        page = window.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda m: "Content Security" in m.text and problems.append(m.text))
        page.on("request", lambda r: r.url.startswith(url) or problems.append(r.url))
        page.goto(f"{url}/")
        return page

    yield visit
    window.close()
    assert problems == []
