"""Ollama's store, laid out as its `manifest` package writes it."""

import hashlib
import json
import os

import pytest

from swapper.models import stores
from swapper.system.storage import homes
from tests.support.newcomer import gguf
from tests.support.servers import ON_WINDOWS
from tools import tiny_gguf

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
OLD = "manifests/registry.ollama.ai/library"
NEW = "manifests-v2/ollama.com/library"
ABSENT = {"mediaType": MANIFEST, "digest": f"sha256:{'0' * 64}"}


class Store:
    def __init__(self, root):
        self.root = root
        (root / "blobs").mkdir()

    def blob(self, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (self.root / f"blobs/sha256-{digest}").write_bytes(data)
        return f"sha256:{digest}"

    def manifest(self, config=None, **layers):
        listed = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": self.blob(content)}
            for kind, content in layers.items()
        ]
        return {
            "mediaType": MANIFEST,
            "config": {"digest": self.blob(config or {})},
            "layers": listed,
        }

    def child(self, runner, **layers):
        return {
            "mediaType": MANIFEST,
            "digest": self.blob(self.manifest(**layers)),
            "runner": runner,
        }

    def copy(self, name, manifest):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(json.dumps(manifest))

    def link(self, name, digest):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        blob = f"blobs/{digest.replace(':', '-')}"
        if not ON_WINDOWS:
            (self.root / name).symlink_to(f"../../../../{blob}")
        elif (self.root / blob).exists():  # a copy stands in for the link
            (self.root / name).write_bytes((self.root / blob).read_bytes())

    def link_list(self, name, *children):
        kind = "application/vnd.ollama.manifest.list.v2+json"
        self.link(name, self.blob({"schemaVersion": 2, "mediaType": kind, "manifests": children}))

    def read(self):
        stock = stores.read(everything=True)
        return {one.names[0]: one for one in stock.models}, stock.unusable


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {homes.HOME_VARIABLE: str(tmp_path / "home"), "OLLAMA_MODELS": str(tmp_path)}
    )
    return Store(tmp_path)


def header(path, architecture, metadata, tensors):
    """A file with no more than a header needs. Each tensor is given by its rows."""
    with tiny_gguf.written(path, architecture, 1) as out:
        out.add_block_count(1)
        for key, value in metadata.items():
            add = {str: out.add_string, int: out.add_uint32, float: out.add_float32}
            add.get(type(value), out.add_array)(key.replace("*", architecture), value)
        for name, rows in ({"token_embd.weight": 4} | tensors).items():
            out.add_tensor(name, out.noise(rows, 8))
    return path.read_bytes()


def test_both_trees_are_read_and_the_new_one_wins(store):
    def saying(words):
        return store.manifest(model=gguf("tiny-a"), system=words.encode())

    store.link(f"{NEW}/linked/latest", store.blob(saying("linked")))
    store.copy("manifests-v2/ollama.com/acme/copied/1b", saying("copied"))
    store.copy("manifests-v2/localhost%3A5000/acme/far/1b", saying("far"))
    store.copy(f"{NEW}/linked/.tmp-1", saying("unfinished"))
    store.copy(f"{OLD}/both/1b", saying("old"))
    store.link(f"{NEW}/both/1b", store.blob(saying("new")))
    stand_by = saying("stand-by")
    stand_by["layers"].append(ABSENT)
    store.copy(f"{OLD}/dangling/1b", stand_by)
    store.link(f"{NEW}/dangling/1b", ABSENT["digest"])
    store.link(f"{NEW}/deleted/1b", ABSENT["digest"])
    found, unusable = store.read()
    assert {name: one.prompt_defaults.system for name, one in found.items()} == {
        "linked:latest": "linked",
        "acme/copied:1b": "copied",
        "localhost:5000/acme/far:1b": "far",
        "both:1b": "new",
        "dangling:1b": "stand-by",
    }
    assert (found["linked:latest"].names, unusable) == (("linked:latest", "linked"), {})


def test_of_a_list_the_manifest_that_llama_cpp_can_run_is_taken(store, tmp_path):
    own = header(tmp_path / "own", "gptoss", {}, {})
    converted = gguf("tiny-b")
    plain = store.child("ggml", model=gguf("tiny-a"))
    for_mlx = store.child("mlx", tensor=b"weights")
    store.link_list(f"{NEW}/all/1b", for_mlx, plain, store.child("llamacpp", model=converted))
    store.link_list(f"{NEW}/whole/1b", store.manifest(model=converted) | {"runner": "llamacpp"})
    store.link_list(f"{NEW}/partial/1b", ABSENT | {"runner": "llamacpp"}, plain)
    store.link_list(f"{NEW}/unconverted/1b", for_mlx, store.child("ggml", model=own))
    store.link_list(f"{NEW}/apple/1b", for_mlx, ABSENT | {"runner": "llamacpp"})
    store.link_list(f"{NEW}/hollow/1b", ABSENT)
    found, unusable = store.read()
    assert {name: one.model.path.read_bytes() == converted for name, one in found.items()} == {
        "all:1b": True,
        "whole:1b": True,
        "partial:1b": False,
    }
    assert "only Ollama knows its architecture" in unusable.pop("unconverted:1b")
    assert "no GGUF file" in unusable.pop("apple:1b")
    assert "none of its files is on this machine" in unusable.pop("hollow:1b")


def test_a_converted_model_keeps_its_name_and_is_listed_once(store):
    store.copy(f"{OLD}/gemma/1b", store.manifest(model=gguf("tiny-a")))
    before = store.read()[0]["gemma:1b"]
    child = store.child("llamacpp", model=gguf("tiny-b"))
    store.link_list(f"{NEW}/gemma/1b", store.child("ggml", model=gguf("tiny-a")), child)
    store.copy(f"{OLD}/llamacpp/{child['digest'][7:]}", store.manifest(model=gguf("tiny-b")))
    (after,) = store.read()[0].values()
    assert (after.names, after.owner) == (before.names, before.owner)
    assert after.model.path.read_bytes() == gguf("tiny-b")


GEMMA = {"*.attention.layer_norm_rms_epsilon": 1e-6, "tokenizer.ggml.tokens": list("abcd")}
CHARSMAP = "tokenizer.ggml.precompiled_charsmap"
LAYOUTS = {  # the architecture; metadata and tensors as Ollama has them; and as llama.cpp has them
    "no epsilon": ("gemma3", ({"tokenizer.ggml.tokens": list("abcd")}, {}), (GEMMA, {})),
    "spare tokens": ("gemma3", (GEMMA, {"token_embd.weight": 3}), (GEMMA, {})),
    "nested rope": ("gemma3", (GEMMA | {"*.rope.global.freq_base": 1e6}, {}), (GEMMA, {})),
    "embeddinggemma": ("gemma3", (GEMMA, {"dense.0.weight": 1}), (GEMMA, {})),
    "gemma3n": (
        "gemma3n",
        ({}, {"per_layer_token_embd.weight": 3}),
        ({}, {"per_layer_token_embd.weight": 4}),
    ),
    "gemma4": (
        "gemma4",
        ({"tokenizer.ggml.model": "llama"}, {}),
        ({"tokenizer.ggml.model": "gemma4"}, {}),
    ),
    "lfm2": ("lfm2", ({}, {"output_norm.weight": 1}), ({}, {"token_embd_norm.weight": 1})),
    "qwen3next": ("qwen3next", ({}, {"blk.0.ssm_dt": 1}), ({}, {"blk.0.ssm_dt.bias": 1})),
    "qwen3vl": ("qwen3vl", ({}, {}), ({"*.rope.dimension_sections": [24, 20, 20, 0]}, {})),
    "laguna": ("laguna", ({}, {"blk.0.attn_g.weight": 1}), ({}, {"blk.0.attn_gate.weight": 1})),
    "nemotron": ("nemotron_h_moe", ({}, {"blk.1.ffn_latent_in.weight": 1}), ({}, {})),
    "snowflake": ("bert", ({CHARSMAP: ["A"] * 2000}, {}), ({CHARSMAP: b"A" * 2000}, {})),
}


@pytest.mark.parametrize(("architecture", "theirs", "stock"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_of_ollamas_own_is_named(store, tmp_path, architecture, theirs, stock):
    for name, parts in {"theirs": theirs, "stock": stock}.items():
        model = header(tmp_path / name, architecture, *parts)
        store.copy(f"{OLD}/{name}/1b", store.manifest(model=model))
    found, unusable = store.read()
    assert list(found) == ["stock:1b"]
    assert f"own layout of {architecture}" in unusable["theirs:1b"]
    assert "swapper pull" in unusable["theirs:1b"]


def test_an_old_projector_and_a_split_file_are_named(store, tmp_path):
    old = header(tmp_path / "old", "clip", {}, {"v.patch_embd.weight": 1})
    for name, projector in {"old": old, "new": gguf("tiny-mmproj")}.items():
        store.copy(f"{OLD}/{name}/1b", store.manifest(model=gguf("tiny-a"), projector=projector))
    part = header(tmp_path / "part", "llama", {"split.count": 2}, {})
    store.copy(f"{OLD}/split/1b", store.manifest(model=part))
    found, unusable = store.read()
    assert list(found) == ["new:1b"]
    assert "projector is of an old kind" in unusable["old:1b"]
    assert "split" in unusable["split:1b"]


def test_an_early_llama_3_gets_its_tokenizers_settings(store, tmp_path):
    early = {
        "tokenizer.ggml.tokens": b"t" * 128256,
        "tokenizer.chat_template": "<|eot_id|>",
        "tokenizer.ggml.eos_token_id": 128001,
    }
    model = header(tmp_path / "early", "llama", early, {})
    store.copy(f"{OLD}/early/8b", store.manifest(model=model))
    found, _ = store.read()
    assert found["early:8b"].settings.args[1::2] == (
        "tokenizer.ggml.pre=str:llama-bpe",
        "tokenizer.ggml.eos_token_id=int:128009",
    )


PARAMETERS = {
    "no limit": ({"num_predict": -1}, ""),
    "as much as fits": ({"num_predict": -2}, ""),
    "zero is no limit either": ({"num_predict": 0}, ""),
    "the whole context": ({"repeat_last_n": -1}, "--repeat-last-n 262144"),
    "automatic": ({"num_gpu": -1, "num_thread": 0}, ""),
    "no layers": ({"num_gpu": 0}, "-ngl 0"),
    "a count with a fraction": ({"top_k": 40.0}, "--top-k 40"),
    "a penalty far below zero": ({"presence_penalty": -1.5}, "--presence-penalty -1.5"),
    "text": ({"top_k": "--api-key"}, ""),
}


@pytest.mark.parametrize(("parameters", "flags"), PARAMETERS.values(), ids=PARAMETERS)
def test_special_values_of_parameters(store, parameters, flags):
    store.copy(f"{OLD}/a/1b", store.manifest(model=gguf("tiny-a"), params=parameters))
    assert store.read()[0]["a:1b"].settings.args == tuple(flags.split())


def test_which_chat_template_a_model_gets(store, tmp_path):
    go = b"{{ .Prompt }}"
    tiny = gguf("tiny-a")
    agent = header(tmp_path / "m", "llama", {"tokenizer.chat_template": "{{ tools }}"}, {})
    store.copy(f"{OLD}/custom/1b", store.manifest(model=tiny, template=go))
    store.copy(f"{OLD}/agent/1b", store.manifest(model=agent, template=go))
    store.copy(f"{OLD}/coded/1b", store.manifest({"renderer": "qwen3"}, model=tiny, template=go))
    store.copy(f"{OLD}/odd/1b", store.manifest(model=tiny, template=b"{{ toTypeScriptType . }}"))
    found, _ = store.read()
    assert len(found) == 4
    assert [name for name, one in found.items() if one.settings.args] == ["custom:1b"]
    (note,) = stores.read(everything=True).notes
    assert note.startswith("odd:1b has its file's chat template")
    assert "toTypeScriptType" in note


@pytest.mark.parametrize(
    ("mode", "is_member", "steps"),
    [
        (0o750, False, ["usermod", "log in again"]),
        (0o700, False, ["chmod g+rx", "usermod", "log in again"]),
        (0o700, True, ["chmod g+rx"]),
    ],
)
@pytest.mark.unix("the way in is by modes and groups")
def test_a_closed_store_is_named_with_the_way_in(store, monkeypatch, mode, is_member, steps):
    """The kernel's answers are those for another user."""
    store.root.chmod(mode)
    group = store.root.stat().st_gid
    monkeypatch.setattr(os, "access", lambda path, rights: path != store.root)
    monkeypatch.setattr(os, "getegid", lambda: group + 1)
    monkeypatch.setattr(os, "getgroups", lambda: [group] * is_member)
    (note,) = stores.read(everything=True).notes
    assert [step for step in ("chmod g+rx", "usermod", "log in again") if step in note] == steps
