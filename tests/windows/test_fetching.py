"""swapper pull and swapper engine install on Windows, against a hub on loopback."""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import huggingface_hub
import pytest

from tests.support.hub import COMMIT, REPOSITORY
from tests.support.newcomer import Newcomer, gguf
from tests.support.servers import llama
from tools import tiny_gguf

NAME = f"{REPOSITORY}:Q8_0"
pytestmark = pytest.mark.timeout(600)  # each runs several commands, which start slowly under Wine


@pytest.fixture
def newcomer(tmp_path):
    """With Windows' own folders, and a name that no code page holds."""
    person = Newcomer(tmp_path / "Zoë 山田")
    person.env |= {name: "" for name in person.env if name.startswith("XDG_")}
    person.env |= {
        "USERPROFILE": str(person.home),
        "APPDATA": str(person.home / "AppData/Roaming"),
        "LOCALAPPDATA": str(person.home / "AppData/Local"),
        "OLLAMA_MODELS": "",
    }
    yield person
    person.hub.shutdown()


def files_in(newcomer):
    folder = newcomer.cache / "models--acme--tiny-GGUF"
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf"))


def run(newcomer, *args, **env):
    done = newcomer.cli(*args, **env)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_a_split_model_is_pulled_served_and_removed_while_it_is_loaded(serve, newcomer, tmp_path):
    with tiny_gguf.written(tmp_path / "big-Q4_K_M.gguf", "llama", 1, split_max_tensors=12) as out:
        tiny_gguf.add_vocabulary(out)
        tiny_gguf.add_layers(out, [1, 1])
        out.norms("", tiny_gguf.WIDTH, "output_norm")
    parts = {f"Q4_K_M/{p.name}": p.read_bytes() for p in sorted(tmp_path.glob("big-*"))}
    ways_out = (r"..\..\..\out-Q4_K_M.gguf", "C:out-Q4_K_M.gguf", "NUL.Q4_K_M.gguf")
    newcomer.hub.files = parts | dict.fromkeys(ways_out, gguf("tiny-a"))
    run(newcomer, "pull", REPOSITORY)
    assert files_in(newcomer) == [f"snapshots/{COMMIT}/{name}" for name in parts]
    cache = huggingface_hub.scan_cache_dir(newcomer.cache)
    assert (cache.size_on_disk, cache.warnings) == (sum(map(len, parts.values())), [])
    assert [*newcomer.cache.glob("*/blobs/*")] == []

    swapper = newcomer.serve(serve)
    assert swapper.chat(f"{REPOSITORY}:Q4_K_M").text
    assert "was deleted" in run(newcomer, "models", "remove", REPOSITORY, "--yes")
    assert [*newcomer.cache.glob("models--*")] == []
    assert swapper.post(REPOSITORY).status_code == 404


def test_an_update_fetches_only_what_has_changed_and_spares_what_is_open_or_named(newcomer):
    hub = newcomer.hub
    hub.files["mmproj-F16.gguf"] = gguf("tiny-mmproj")
    run(newcomer, "pull", NAME)
    first = newcomer.cache / f"models--acme--tiny-GGUF/snapshots/{COMMIT}/tiny-Q8_0.gguf"
    hub.downloads.clear()
    hub.publish("d" * 40, {"tiny-Q8_0.gguf": gguf("tiny-a", padding=1)})
    with first.open("rb"):
        assert "Kept the older files" in run(newcomer, "pull", NAME)
    assert [name for name, *_ in hub.downloads] == ["tiny-Q8_0.gguf"]
    assert len(files_in(newcomer)) == 4

    config = newcomer.put("swapper.yaml", json.dumps({"models": {"old": llama(first)}}).encode())
    assert "names it" in run(newcomer, "pull", NAME)
    assert first.exists() and len(hub.downloads) == 1
    config.unlink()
    assert "was deleted" in run(newcomer, "models", "remove", "--all", "--yes")
    assert files_in(newcomer) == []


def test_a_file_that_another_program_has_fetched_is_used_and_never_deleted(newcomer):
    theirs = f"{newcomer.cache}/models--acme--tiny-GGUF/snapshots/{COMMIT}/tiny-Q8_0.gguf"
    newcomer.put(theirs, gguf("tiny-a"))
    run(newcomer, "pull", NAME)
    assert "has not pulled" in newcomer.cli("models", "remove", NAME, "--yes").stderr
    assert Path(theirs).exists() and newcomer.hub.downloads == []


def test_the_models_of_other_programs_are_found_where_windows_has_them(serve, newcomer):
    weights = [gguf("tiny-a", padding) for padding in range(4)]
    newcomer.put("AppData/Local/llama.cpp/acme_flat-GGUF_flat-Q4_0.gguf", weights[0])
    newcomer.put(".lmstudio/models/acme/studio-GGUF/studio-Q4_0.gguf", weights[1])
    in_hub = f".cache/huggingface/hub/models--acme--hub-GGUF/snapshots/{COMMIT}"
    newcomer.put(f"{in_hub}/Q4_0/hub-Q4_0.gguf", weights[2])
    newcomer.put_in_ollama("registry.ollama.ai/library/tiny/latest", model=weights[3])
    (newcomer.home / ".ollama").mkdir()
    newcomer.ollama.rename(newcomer.home / ".ollama/models")
    swapper = newcomer.serve(serve)
    names = {f"acme/{name}-GGUF:Q4_0" for name in ("flat", "studio", "hub")} | {"tiny:latest"}
    assert {model["id"] for model in swapper.status()["models"]} == names
    assert swapper.chat("tiny").text and swapper.chat("acme/hub-GGUF").text


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def test_the_engine_is_installed_from_a_zip_used_at_once_and_replaced(newcomer):
    program = Path(shutil.which("llama-server"))
    build = zipped({"llama-server.exe": program.read_bytes(), "ggml-cuda.dll": b""})
    others = (folder for folder in os.get_exec_path() if not Path(folder, program.name).exists())
    # Wine adds WINEPATH to a new process's PATH.
    newcomer.env |= {"PATH": os.pathsep.join(others), "WINEPATH": ""}
    home = newcomer.home / "AppData/Local/swapper/engine"
    hub = newcomer.hub

    hub.assets = {"llama-b1-bin-win-cpu-x64.zip": build}
    said = run(newcomer, "run", "--yes", NAME, "Hello")
    assert "llama-b1-bin-win-cpu-x64 has the right digest" in said and "is on PATH" not in said
    assert "is installed already" in run(newcomer, "engine", "install")

    hub.assets = {"llama-b2-bin-win-cpu-x64.zip": build[:-50]}
    assert "Can't install llama.cpp" in newcomer.cli("engine", "install").stderr

    hub.assets = {
        "llama-b3-bin-win-cuda-12.4-x64.zip": build,
        "cudart-llama-bin-win-cuda-12.4-x64.zip": zipped({"cudart64_12.dll": b""}),
    }
    assert "NVIDIA's driver" in run(newcomer, "engine", "install", "--backend", "cuda")
    assert (home / "llama-b3-bin-win-cuda-12.4-x64/cudart64_12.dll").exists()
    assert "llama-b3-bin-win-cuda-12.4-x64" in newcomer.cli("doctor").stdout

    hub.assets = {"llama-b4-bin-win-cpu-x64.zip": build}
    run(newcomer, "engine", "install")
    left = sorted(path.name for path in home.iterdir())
    assert left == ["current", "llama-b3-bin-win-cuda-12.4-x64", "llama-b4-bin-win-cpu-x64"]
