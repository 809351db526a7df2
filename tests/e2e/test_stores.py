"""swapper serve with no config: the models that other programs have fetched."""

import json

from tests.support.newcomer import gguf
from tests.support.servers import fake, system, user
from tools import tiny_gguf

LIBRARY = "registry.ollama.ai/library"


def listed(swapper):
    return [model["id"] for model in swapper.http.get("/v1/models").json()["data"]]


def test_each_stores_models_are_served_in_place_under_their_owners_names(serve, newcomer):
    a, b = gguf("tiny-a"), gguf("tiny-b")
    newcomer.put_in_hub_cache("acme/One-GGUF", {"One-UD-Q4_K_XL.gguf": a, "One-imatrix.gguf": b"x"})
    newcomer.put_in_hub_cache("acme/Two-GGUF", {"two.Q4_0.gguf": a, "two.f16.gguf": b}, "llama")
    newcomer.put_in_hub_cache("acme/Other", {"model.safetensors": b"x"})
    newcomer.put("llama/acme_Old-GGUF_old-q5_k_m.gguf", a)
    newcomer.put(".lmstudio/models/acme/Studio-GGUF/Studio-Q8_0.gguf", a)
    newcomer.put_in_ollama(f"{LIBRARY}/qwen3/8b", model=a)
    newcomer.put_in_ollama("registry.ollama.ai/me/mine/latest", model=b)
    newcomer.put_in_ollama("hf.co/acme/Via-GGUF/Q4_0", model=b)
    newcomer.env["LLAMA_CACHE"] = str(newcomer.home / "llama")
    before = {path for path in newcomer.home.rglob("*") if ".local" not in path.parts}
    swapper = newcomer.serve(serve)
    assert listed(swapper) == [
        *("acme/Old-GGUF:Q5_K_M", "acme/One-GGUF:UD-Q4_K_XL", "acme/Studio-GGUF:Q8_0"),
        *("acme/Two-GGUF:F16", "acme/Two-GGUF:Q4_0", "hf.co/acme/Via-GGUF:Q4_0"),
        *("me/mine:latest", "qwen3:8b"),
    ]
    for name in ("acme/One-GGUF", "acme/One-GGUF:Q4_K_XL", "acme/old-gguf", "me/mine", "qwen3:8b"):
        assert swapper.chat(name).text
    assert swapper.post("acme/Two-GGUF").status_code == 404
    new = (p for p in newcomer.home.rglob("*") if p not in before and "swapper" not in p.parts)
    assert [path for path in new if path.is_file()] == []
    swapper.stop()
    assert "qwen3:8b" in newcomer.cli("models", "list").stdout


def test_an_ollama_model_keeps_its_system_prompt_and_parameters(serve, bare, newcomer):
    reference = bare()
    text = reference.chat("a", [system("Be a pirate."), user("Hi")], max_tokens=12).text
    parameters = {"temperature": 0, "num_ctx": 1024, "num_predict": 12, "stop": [text[8:10]]}
    layers = {
        "system": b"Be a pirate.",
        "params": json.dumps(parameters | {"top_k": "--x"}).encode(),
    }
    newcomer.put_in_ollama(f"{LIBRARY}/pirate/latest", model=gguf("tiny-a"), **layers)
    swapper, unset = newcomer.serve(serve), {"temperature": None, "max_tokens": None}
    assert swapper.chat("pirate", "Hi", **unset).text == text[:8]
    own = [system("Be calm."), user("Hi")]
    assert swapper.chat("pirate", own, stop=["none"]).text == reference.chat("a", own).text
    asked = {"model": "pirate", "prompt": "Hi", "stream": False}
    assert swapper.http.post("/api/generate", json=asked).json()["response"] == text[:8]
    raw = asked | {
        "prompt": reference.http.post(
            "/apply-template", json={"messages": [system("Be a pirate."), user("Hi")]}
        ).json()["prompt"],
        "raw": True,
    }
    assert swapper.http.post("/api/generate", json=raw).json()["response"] == text[:8]
    shown = swapper.http.post("/api/show", json={"name": "pirate"}).json()
    assert (shown["system"], shown["model_info"]["llama.context_length"]) == ("Be a pirate.", 1024)


def test_what_llama_cpp_can_not_load_is_listed_with_the_reason(serve, newcomer, tmp_path):
    for name, architecture, tensor in (("own", "gptoss", "x"), ("packed", "gemma3", "v.patch")):
        with tiny_gguf.written(tmp_path / name, architecture, 1) as out:
            out.add_block_count(1)
            out.norms("", 32, tensor)
        newcomer.put_in_ollama(f"{LIBRARY}/{name}/1b", model=(tmp_path / name).read_bytes())
    newcomer.put_in_ollama(f"{LIBRARY}/far/cloud")
    newcomer.put(f"ollama/manifests/{LIBRARY}/bad/1b", b"{")
    swapper = newcomer.serve(serve)
    shown = newcomer.cli("models", "list").stdout
    reasons = {
        "own:1b": "gptoss",
        "packed:1b": "vision",
        "far:cloud": "no GGUF",
        "bad:1b": "damaged",
    }
    for name, words in reasons.items():
        assert words in shown.partition(f"Skipped {name}:")[2].splitlines()[0]
        assert words in swapper.post(name).json()["error"]["message"]
    assert listed(swapper) == []


def test_a_config_with_models_of_its_own_serves_the_stores_only_if_it_asks(serve, newcomer):
    newcomer.put_in_ollama(f"{LIBRARY}/m/1b", model=gguf("tiny-a"))
    assert listed(newcomer.serve(serve, {"m:1b": {"ttl": 9}})) == ["m:1b"]
    swapper = newcomer.serve(serve, {"own": fake()})
    for change, expected in (({"models": {}}, []), ({"discovered": {"stores": True}}, ["m:1b"])):
        swapper.write_config(swapper.config | change)
        swapper.http.post("/api/reload").raise_for_status()
        assert listed(swapper) == expected
