"""Debian systems to test on. Each test boots a copy of its own.

With SWAPPER_RELEASE=COMMIT in the environment, they get that commit in place of the working tree.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from tests.machine import internet
from tests.machine.manual import CONFIG, OWN, SYSTEMS
from tests.machine.system import HOME, PASSWORD, USER, System
from tests.support.servers import MODELS, ROOT
from tools import debian

# What pipx, uv, a build from the clone and `make run` fetch, beside swapper's own needs.
INSTALLERS = ("pip", "setuptools", "wheel", "hatchling", "editables", "uv")
OF_THE_DEMO = ("gguf", "ml_dtypes", "safetensors")
SETTINGS = {
    "etc/hostname": "debian\n",
    "etc/hosts": "127.0.0.1 localhost debian\n",
    "etc/pip.conf": "[global]\nno-index = true\nfind-links = /opt/index\n",
    "etc/uv/uv.toml": 'no-index = true\nfind-links = ["/opt/index"]\n',
    "etc/llama.cpp/config.ini": "[*]\nn-predict = 8\nthreads = 1\n",  # tiny models never stop
}
TWO_MODELS = f"""\
budget: 4GiB
models:
  architect:
    cmd: llama-server --port ${{PORT}} -m {HOME}/models/architect.gguf -c 2048
  editor:
    cmd: llama-server --port ${{PORT}} -m {HOME}/models/editor.gguf -c 2048
groups:
  one-at-a-time: {{members: [architect, editor]}}
"""


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(1800))  # the first also installs Debian


@pytest.fixture(scope="session")
def scratch():
    if reason := debian.why_no_boot():
        pytest.exit(f"This machine can't boot a Debian system, as {reason}.", returncode=1)
    with debian.scratch_folder() as folder:
        yield folder


def _copy_tree(commit, target):
    """The files of a commit, or with None those that the working tree has now."""
    target.mkdir(parents=True)
    if commit:
        packing = f"git archive {commit}"
    else:
        packing = "git ls-files -z -co --exclude-standard | tar c --null --ignore-failed-read -T -"
    packed = subprocess.run(packing, shell=True, cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "x", "-C", target], input=packed.stdout, check=True)


def _build_wheel(source, target):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", target]
    subprocess.run(build, cwd=source, check=True)


def _download_index(target):
    """The wheels that stand in for PyPI, for Debian's Python. They are kept between runs."""
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    cache = debian.folder() / "index"
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", cache]
    download += ["--python-version=3.11", "--only-binary=:all:"]
    download += ["--constraint", ROOT / "requirements-dev.txt"]
    subprocess.run([*download, *needs, *INSTALLERS, *OF_THE_DEMO], check=True)
    shutil.copytree(cache, target)


@pytest.fixture(scope="session")
def new_system(scratch):
    engine = internet.packed_llama_cpp()
    return lambda layers: System(layers, Path(tempfile.mkdtemp(dir=scratch)), engine)


@pytest.fixture(scope="session")
def fresh(scratch, new_system):
    """The layers of a system whose user has a clone, its wheel and two models, and no more."""
    files = scratch / "files"
    home = files / "opt/home"
    _copy_tree(os.environ.get("SWAPPER_RELEASE"), home / "swapper")
    _build_wheel(home / "swapper", files / "opt/wheel")
    _copy_tree("5dd5b13", scratch / "release")
    _build_wheel(scratch / "release", files / "opt/released-wheel")
    _download_index(files / "opt/index")
    shutil.copytree(internet.llama_cpp(), files / "opt/llama.cpp", symlinks=True)
    (home / "models").mkdir()
    shutil.copy(MODELS / "tiny-a.gguf", home / "models/architect.gguf")
    shutil.copy(MODELS / "tiny-b.gguf", home / "models/editor.gguf")
    for name, text in SETTINGS.items():
        (files / name).parent.mkdir(parents=True, exist_ok=True)
        (files / name).write_text(text)
    subprocess.run(["chmod", "-R", "a+rX", files], check=True)

    system = new_system([files, debian.build()])
    try:
        system.boot()
        system.root(f"useradd -m -s /bin/bash -G sudo {USER}; echo {USER}:{PASSWORD} | chpasswd")
        system.root(f"cp -r /opt/home/. {HOME}; chown -R {USER}: {HOME}; chmod 750 {HOME}")
    finally:
        layers = system.as_layers()
    return layers


@pytest.fixture(scope="session")
def with_swapper(fresh, new_system):
    """The layers of one whose user has installed the wheel, and has a llama.cpp and a config."""
    system = new_system(fresh)
    try:
        system.boot()
        system.write(CONFIG, TWO_MODELS)
        terminal = system.log_in()
        terminal.run("pipx install /opt/wheel/*.whl", "pipx ensurepath")
        terminal.run("echo 'PATH=$PATH:/opt/llama.cpp' >>~/.profile")
    finally:
        layers = system.as_layers()
    return layers


def _running(system):
    try:
        system.boot()
        yield system
        journal = system.root("journalctl --no-pager | grep -i swapper || true")
        print(journal)
        assert "Traceback" not in journal
    finally:
        system.shut_down()


@pytest.fixture
def fresh_system(fresh, new_system):
    yield from _running(new_system(fresh))


@pytest.fixture
def system(with_swapper, new_system):
    yield from _running(new_system(with_swapper))


@pytest.fixture(params=[OWN, SYSTEMS], ids=["own", "systems"])
def unit(request):
    return request.param
