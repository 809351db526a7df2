"""swapper serve PATH..., with no config or with one that only holds settings."""

import json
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


def put_models(folder, **names):
    folder.mkdir(exist_ok=True)
    for name, source in names.items():
        shutil.copy(MODELS / f"{source}.gguf", folder / f"{name}.gguf")
    return folder


def serve_with_settings(serve, *paths, **config):
    args = ["serve", *paths, "--config", "swapper.yaml", "--listen", "127.0.0.1:0"]
    return serve(args=args, **config)


def listed(swapper):
    return [model["id"] for model in swapper.http.get("/v1/models").json()["data"]]


def check(tmp_path, config, *paths):
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump(config))
    words = ["config", "check", *paths, "--config", tmp_path / "settings.yaml", "--json"]
    return json.loads(run_cli(*words).stdout)


def test_found_models_take_a_context_and_arguments(serve, tmp_path):
    folder = put_models(tmp_path / "m", one="tiny-a", two="tiny-b")
    swapper = serve_with_settings(
        serve,
        folder,
        discovered={"context": "1k", "args": "--top-k 7 --temp 0.5"},
        models={"two": {"context": 2048, "args": "--temp 0.25"}},
    )

    def settings(name):
        swapper.chat(name)
        found = swapper.http.get(f"/props?model={name}").json()["default_generation_settings"]
        return found["n_ctx"], found["params"]["top_k"], found["params"]["temperature"]

    assert [settings("one"), settings("two")] == [(1024, 7, 0.5), (2048, 7, 0.25)]
    put_models(folder, three="tiny-a")
    assert settings("three") == (1024, 7, 0.5)

    loads = swapper.loads()
    swapper.write_config(swapper.config | {"models": {"two": {"args": ["-c", "512"]}}})
    swapper.http.post("/api/reload").raise_for_status()
    assert [settings("one"), settings("two")] == [(1024, 7, 0.5), (512, 7, 0.5)]
    assert swapper.loads() == loads + 1


def test_config_check_takes_what_serve_takes(tmp_path, folder):
    single = put_models(tmp_path / "more", single="tiny-a", unwanted="tiny-b") / "single.gguf"
    config = {"discovered": {"context": 4096}, "models": {"Plain": {"ttl": 60}}}
    aliased = check(tmp_path, {"models": {"chat": {"ttl": 9}}}, folder)["models"]
    assert aliased["Chat-Q8_0"]["ttl"] == 9
    result = check(tmp_path, config, folder, single, folder / "Plain", tmp_path / "unplugged")
    assert sorted(result["models"]) == sorted([*EXPECTED, "single"])
    assert result["models"]["Plain"]["argv"][-2:] == ["-c", "4096"]
    assert result["models"]["embedder"]["argv"][-2:] == ["-ub", "2048"]
    assert any("unplugged: it does not exist" in warning for warning in result["warnings"])
    assert "swapper serve FOLDER" in check(tmp_path, {"models": config["models"]})["errors"][0]
    assert run_cli("config", "check", folder, tmp_path / "settings.yaml").returncode == 0


def test_one_file_is_served_with_its_projector(serve, folder):
    beside = put_models(folder / "lmstudio/acme/Seeing-GGUF", **{"Seeing-Q8_0": "tiny-b"})
    args = ["serve", beside / "Seeing-Q8_0.gguf", "--listen", "127.0.0.1:0", folder / "Plain"]
    swapper = serve(args=args)
    assert listed(swapper) == ["Plain", "Seeing-Q8_0", *["Seeing-Q8_0:vision"] * IS_OLD]
    assert swapper.chat("Seeing-Q8_0:vision", [user([image(0)])]).text
    assert "LoRA adapter" in run_cli("serve", folder / "style.gguf").stderr


@pytest.mark.parametrize(
    ("config", "kind", "words"),
    [
        ({"discovered": {"context": 32}}, "errors", "like 32768 or 32k"),
        ({"discovered": {"args": "--port 9"}}, "errors", "swapper sets --port itself"),
        (
            {"discovered": {"args": "--frobnicate"}},
            "warnings",
            "discovered.args: this llama-server",
        ),
        ({"models": {"Chat-Q80": {"ttl": 1}}}, "warnings", 'Did you mean "Chat-Q8_0"'),
        ({"models": {"x": {"cmd": "sh ${PORT}", "args": {"a": 1}}}}, "warnings", "beside `cmd`"),
    ],
)
def test_settings_that_can_not_work_are_explained(tmp_path, config, kind, words):
    result = check(tmp_path, config, put_models(tmp_path / "m", **{"Chat-Q8_0": "tiny-a"}))
    assert result["valid"] == (kind == "warnings")
    assert words in " ".join(result[kind])


@pytest.mark.parametrize(
    "together",
    [
        {"groups": {"both": {"members": ["gone", "kept"], "swap": False}}},
        {"matrix": {"vars": {"g": "gone"}, "sets": {"both": "g & kept", "again": "gone"}}},
    ],
    ids=["groups", "matrix"],
)
def test_deleting_a_file_that_has_settings_stops_no_other_model(serve, tmp_path, together):
    folder = put_models(tmp_path / "m", gone="tiny-a", kept="tiny-b")
    swapper = serve_with_settings(
        serve,
        folder,
        models={"gone": {"ttl": 600}},
        defaultModel="gone",
        selectors={
            "any": {"strategy": "warm", "targets": ["gone", "kept"]},
            "only": {"strategy": "pin", "targets": ["gone"]},
        },
        profiles={"frugal": {"pins": {"kept": "gone"}}},
        **together,
    )
    swapper.chat("gone")
    (folder / "gone.gguf").rename(tmp_path / "gone.gguf")
    put_models(folder, new="tiny-a")
    assert swapper.chat("new").text
    swapper.wait_for_log('WARN .*models.gone: these settings are not used: .*no model "gone"')
    assert swapper.http.post("/api/reload").status_code == 200
    swapper.restart()
    assert swapper.chat("any").headers["x-swapper-model"] == "kept"
    assert [swapper.post(name).status_code for name in ("gone", "only", None)] == [404] * 3
    assert "gone" not in listed(swapper)

    (tmp_path / "gone.gguf").rename(folder / "gone.gguf")
    assert swapper.chat(None).headers["x-swapper-model"] == "gone"
