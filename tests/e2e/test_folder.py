"""swapper serve FOLDER, with no config."""

import shutil

import gguf
import pytest
import yaml

from tests.support.builds import IS_OLD
from tests.support.servers import MODELS, run_cli, user
from tests.support.texts import image
from tools import tiny_gguf

HUB = "hub/models--acme--Chat-GGUF"
EXPECTED = [
    "Chat-Q8_0",
    "Plain",
    "Seeing-Q4_K_M",
    *["Seeing-Q4_K_M:vision"] * IS_OLD,  # there, a projector costs a model its snapshots
    "embedder",
    "it-s-é",
    "split",
]


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "my models"

    def put(name, source=None):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(MODELS / f"{source}.gguf", path) if source else path

    put(f"{HUB}/blobs/abc123", "tiny-a")
    for revision in ("old", "new"):
        put(f"{HUB}/snapshots/{revision}/Chat-Q8_0.gguf").symlink_to("../../blobs/abc123")
    put("lmstudio/acme/Seeing-GGUF/Seeing-Q4_K_M.gguf", "tiny-b")
    put("lmstudio/acme/Seeing-GGUF/mmproj-model-f16.gguf", "tiny-mmproj")
    put("Plain/model.gguf", "tiny-hybrid")
    put("it's #é.gguf", "tiny-a")
    put("style.gguf", "tiny-lora")
    put("mood.gguf", "tiny-control-vector")
    put("arriving.gguf.part", "tiny-a")
    put("half.gguf").write_bytes((MODELS / "tiny-a.gguf").read_bytes()[:-100])
    put("lonely-00001-of-00002.gguf", "tiny-a")
    put("page.gguf").write_text("<html>Not found</html>")
    for name, options in (("embedder", {}), ("split", {"split_max_tensors": 12})):
        with tiny_gguf.written(put(f"{name}.gguf"), "llama", 1, **options) as out:
            tiny_gguf.add_vocabulary(out)
            tiny_gguf.add_layers(out, [1, 1])
            out.norms("", tiny_gguf.WIDTH, "output_norm")
            if name == "embedder":
                out.add_pooling_type(gguf.PoolingType.MEAN)
    return root


def check_serves_all(swapper):
    assert [model["id"] for model in swapper.http.get("/v1/models").json()["data"]] == EXPECTED
    for name in set(EXPECTED) - {"embedder"}:
        assert swapper.chat(name).text
    seeing = swapper.chat("Seeing-Q4_K_M:vision", [user([image(0)])]).headers["x-swapper-model"]
    assert seeing == ("Seeing-Q4_K_M:vision" if IS_OLD else "Seeing-Q4_K_M")
    assert swapper.chat("chat").headers["x-swapper-model"] == "Chat-Q8_0"
    embedding = swapper.http.post("/v1/embeddings", json={"model": "embedder", "input": "Hi"})
    assert len(embedding.json()["data"][0]["embedding"]) == tiny_gguf.WIDTH
    assert set(swapper.states().values()) == {"ready"}
    without = {
        model["id"] for model in swapper.status()["models"] if not model["snapshots"]["enabled"]
    }
    assert without == ({"Seeing-Q4_K_M:vision", "embedder"} if IS_OLD else {"embedder"})


def test_one_command_serves_a_folder(serve, folder):
    swapper = serve(args=["serve", folder, "--listen", "127.0.0.1:0"])
    check_serves_all(swapper)
    for name, why in {
        "style.gguf": "LoRA adapter",
        "mood.gguf": "control vector",
        "arriving.gguf.part": "still being downloaded",
        "half.gguf": "cut short",
        "lonely-00001-of-00002.gguf": "not all there",
        "page.gguf": "not a GGUF",
    }.items():
        swapper.wait_for_log(f"Skipped {name}: .*{why}")

    loads = swapper.loads()
    (folder / "arriving.gguf.part").rename(folder / "arriving.gguf")
    assert swapper.chat("arriving").text
    swapper.chat("split")
    assert swapper.loads() == loads + 1


def test_config_init_writes_the_same(serve, folder):
    written = run_cli("config", "init", folder)
    assert "# Skipped style.gguf" in written.stdout
    check_serves_all(serve(**yaml.safe_load(written.stdout)))


def test_the_context_is_chosen_to_fit(tmp_path):
    shutil.copy(MODELS / "tiny-wide.gguf", tmp_path)
    assert "-c 2048\n" in run_cli("config", "init", tmp_path, "--budget", "1GiB").stdout
    assert "-c 8192\n" in run_cli("config", "init", tmp_path, "--budget", "9GiB").stdout


def test_a_missing_llama_server_or_folder_is_explained(folder):
    assert "conda install" in run_cli("serve", folder, env={"PATH": ""}).stderr
    assert "is not a folder" in run_cli("serve", folder / "nope").stderr


def test_a_config_beside_a_folder_may_name_its_models(serve, folder):
    args = ["serve", folder, "--config", "swapper.yaml", "--listen", "127.0.0.1:0"]
    swapper = serve({"Plain": {"resident": True}}, defaultModel="plain", args=args)
    assert swapper.chat(None).headers["x-swapper-model"] == "Plain"
    assert swapper.model("Plain")["resident"]


def test_settings_for_a_vision_name_still_apply(serve, folder):
    args = ["serve", folder, "--config", "swapper.yaml", "--listen", "127.0.0.1:0"]
    swapper = serve({"Seeing-Q4_K_M:vision": {"resident": True}}, args=args)
    assert swapper.chat("Seeing-Q4_K_M:vision", [user([image(0)])]).text
    assert swapper.model("Seeing-Q4_K_M:vision")["resident"]


def test_a_newer_file_takes_no_name_from_an_older_one(tmp_path):
    for publisher in ("zeta", "acme"):
        (tmp_path / publisher).mkdir()
        shutil.copy(MODELS / "tiny-a.gguf", tmp_path / publisher / "X-Q8_0.gguf")
        models = yaml.safe_load(run_cli("config", "init", tmp_path).stdout)["models"]
        assert "zeta" in models["X-Q8_0"]["cmd"]
