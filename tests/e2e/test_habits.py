"""The commands that people know from other programs, against a running swapper."""

import json
import os
import pty
import re

import pytest
import yaml
from gguf import PoolingType

from swapper import __version__
from tests.support.forking import Forked
from tests.support.hub import REPOSITORY
from tests.support.newcomer import gguf
from tests.support.servers import MODELS, fake, free_port, llama, run_cli, run_command
from tools import tiny_gguf

ANN = {"SWAPPER_API_KEY": "anns-key"}


def said(run):
    assert run.returncode == 0, run.stderr
    return run.stdout


def refusal(run):
    assert (run.returncode, run.stdout) == (1, "")
    return run.stderr


def test_help_and_version():
    assert said(run_cli("version")) == said(run_cli("-v")) == f"swapper {__version__}\n"
    assert said(run_cli("help")) == said(run_cli("--help"))
    for words in ("help models load", "models help load", "models load -help"):
        assert said(run_cli(*words.split())).startswith("usage: swapper models load ")


def test_validate_answers_as_llama_swap_does(tmp_path):
    peers = {"far": {"proxy": "http://127.0.0.1:9", "models": ["x"]}}
    config = {"models": {"a": llama(), "b": llama()}, "peers": peers, "unheardOf": 1}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    valid = run_cli("-validate", cwd=tmp_path)
    assert said(valid) == "config is valid: 2 model(s), 1 peer(s)\n"
    assert "unheardOf" in valid.stderr

    (tmp_path / "bad.yaml").write_text("models: {a: {cmd: x, ttl: soon}}")
    for name, reason in ("bad.yaml", "models.a.ttl"), ("gone.yaml", "can't read this file"):
        invalid = run_cli("-validate", "-config", name, cwd=tmp_path)
        assert invalid.returncode == 1
        assert re.match(f"config validation failed: {name}.*{reason}", invalid.stdout)


def test_ollamas_spellings_and_the_end_of_the_log(serve):
    port = free_port()
    swapper = serve({"a": llama()}, args=["serve", "--config", "swapper.yaml", "--port", port])
    assert swapper.url == f"http://127.0.0.1:{port}"
    loaded = json.loads(said(swapper.cli("models", "load", "a", "--context", "1k", "--json")))
    assert loaded["context"] in (1024, 1024 // len(loaded["slots"]))
    assert re.search(r"^a +ready ", said(swapper.cli("ps", "--url", port)), re.M)
    assert said(swapper.cli("stop", "a")) == "a is unloaded.\n"
    assert re.search(r"^a +stopped ", said(swapper.cli("list")), re.M)

    for source in ("proxy", "a"):
        whole = said(swapper.cli("logs", source)).splitlines(keepends=True)
        assert len(whole) > 2
        assert said(swapper.cli("logs", source, "-n", 2)) == "".join(whole[-2:])
    last = said(swapper.cli("logs", "-n", 1))
    words = ["logs", "-f", "-n", "1", "--url", swapper.url]
    with Forked(words, swapper.env, swapper.folder) as following:
        assert following.stdout.readline() == last
        swapper.http.post("/api/pause").raise_for_status()
        assert "pause" in following.stdout.readline().lower()


def test_rm_goes_on_past_a_model_that_must_stay(newcomer):
    newcomer.hub.files |= {"tiny-Q4_0.gguf": gguf("tiny-b"), "tiny-Q5_0.gguf": gguf("tiny-a", 32)}
    newcomer.put_in_hub_cache(REPOSITORY, {"tiny-Q5_0.gguf": gguf("tiny-a", 32)})
    for quant in ("Q4_0", "Q8_0"):
        said(newcomer.cli("pull", f"{REPOSITORY}:{quant}"))
    assert "add --yes" in refusal(newcomer.cli("rm", "--all"))
    some = newcomer.cli("rm", f"{REPOSITORY}:Q5_0", f"{REPOSITORY}:Q4_0", "--yes")
    assert (some.returncode, some.stdout) == (1, f"{REPOSITORY}:Q4_0 was deleted.\n")
    assert said(newcomer.cli("rm", "--all", "--yes")) == f"{REPOSITORY}:Q8_0 was deleted.\n"
    assert [path.name for path in newcomer.cache.rglob("*.gguf")] == ["tiny-Q5_0.gguf"]


def test_run_sends_the_system_prompt_also_after_clear(serve):
    swapper = serve({"a": llama(flags="-n 2")})

    def prompt_lengths():
        swapper.last_request()
        requests = swapper.http.get("/api/requests").json()["requests"]
        return [request["tokens_reused"] + request["tokens_evaluated"] for request in requests]

    said(swapper.cli("run", "a", "Hi"))
    said(swapper.cli("run", "a", "--system", "x" * 100, "Hi"))
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"Hi\n/clear\nHi\n/bye\n")
    words = ["run", "a", "--system", "x" * 100, "--url", swapper.url]
    said(run_command(*words, stdin=terminal, env=swapper.env))
    os.close(keyboard)
    os.close(terminal)
    without, *others = prompt_lengths()
    assert (others, others[0] >= without + 100) == ([others[0]] * 3, True)


def test_run_says_that_a_model_runs_degraded(serve, gpus):
    env = gpus(24000) | {"GGML_BACKEND_PATH": "libcuda.so.absent"}
    swapper = serve({"a": llama(flags="-n 1")}, env=env)
    swapper.chat("a")
    swapper.wait_for_log("runs degraded")
    run = swapper.cli("run", "a", "Hi")
    assert "degraded" not in said(run)
    assert "a runs degraded: it runs on the CPU" in run.stderr


def write_encoder(path):
    """Like BERT, it has no KV cache and gives no logits."""
    with tiny_gguf.written(path, "eurobert", 1) as out:
        tiny_gguf.add_vocabulary(out)
        del out.tensors[0]["output.weight"]
        tiny_gguf.add_layers(out, [1, 1])
        out.norms("", tiny_gguf.WIDTH, "output_norm")
        out.add_causal_attention(False)
        out.add_pooling_type(PoolingType.MEAN)
    return path


def test_run_on_models_that_are_not_for_chat(serve, tmp_path):
    encoder = write_encoder(tmp_path / "encoder.gguf")
    models = {
        "embedder": {"cmd": f"llama-server -m {encoder} --port ${{PORT}} -c 512 --embeddings"},
        "both": llama(flags="--embeddings -n 2"),
        "hidden": llama(flags="--reranking", unlisted=True, aliases=["ranker"]),
        "painter": fake(capabilities={"in": ["text"], "out": ["image"]}),
    }
    swapper = serve(models)
    vector = json.loads(said(swapper.cli("run", "embedder", "Hi")))
    reply = swapper.http.post("/v1/embeddings", json={"model": "embedder", "input": "Hi"})
    assert vector == pytest.approx(reply.json()["data"][0]["embedding"], abs=1e-4)
    assert "is an embedding model" in refusal(swapper.cli("run", "embedder"))
    assert "Leave out --system" in refusal(swapper.cli("run", "embedder", "Hi", "--system", "S"))
    assert "is a reranker, and can't chat" in refusal(swapper.cli("run", "ranker", "Hi"))
    assert "is not a model for text" in refusal(swapper.cli("run", "painter", "Hi"))
    assert swapper.loads() == 1

    said(swapper.cli("run", "both", "Hi"))
    assert swapper.last_request()["tokens_generated"] == 2


def test_show_tells_each_key_what_it_may_know(serve):
    settings = {"ttl": "5m", "env": ["URL=http://me:hunter2@x"], "description": "Uses admins-key"}
    models = {"a/b:c": llama(flags="-c 512 -np 1 -n 8 --api-key own-secret", aliases=["chat"])}
    models["a/b:c"] |= settings
    keys = ["admins-key", {"key": "anns-key", "models": ["chat"]}]
    selectors = {"any": {"strategy": "warm", "targets": ["other"]}}
    swapper = serve(models | {"other": fake()}, apiKeys=keys, key="admins-key", selectors=selectors)

    def show(name="chat", **env):
        return json.loads(said(swapper.cli("models", "show", name, "--json", **env)))

    unused = show()["status"]
    assert (unused["load_seconds"], unused["speed"]) == (None, {"prompt": None, "generation": None})
    assert swapper.loads() == 0
    swapper.chat("chat", "Count these. " * 10)
    request = swapper.last_request()
    shown = show()
    path = MODELS / "tiny-a.gguf"
    assert shown["files"] == [{"path": str(path), "bytes": path.stat().st_size}]
    assert (shown["status"]["context"], shown["trained_context"]) == (512, 8192)
    assert shown["settings"] == {"ttl": 300, "env": ["URL"], "description": "Uses [secret]"}
    assert shown["status"]["speed"] == {
        "prompt": pytest.approx(request["tokens_evaluated"] / request["seconds"]["prompt"]),
        "generation": pytest.approx(request["tokens_per_second"]),
    }
    text = said(swapper.cli("models", "show", "a/b:c"))
    assert re.search(r"^Command +llama-server .*--api-key '\[secret\]'", text, re.M)
    assert re.search(r"^Speed +prompt [\d.]+ tokens/s, generation .*\nLoad time +\d", text, re.M)
    assert not re.search("hunter2|own-secret|admins-key", text)
    assert (show("other")["files"], show("other")["parameters"]) == ([], None)
    assert "stands for other models" in refusal(swapper.cli("models", "show", "any"))

    anns = show(**ANN)
    assert [anns["command"], anns["files"], anns["settings"]] == [None] * 3
    assert anns["parameters"] == shown["parameters"]
    assert str(MODELS) not in json.dumps(anns) + said(swapper.cli("models", "show", "chat", **ANN))
    for name in ("other", "any", "missing"):
        assert "may not use" in refusal(swapper.cli("models", "show", name, **ANN))

    swapper.stop()
    stopped = show()
    assert (stopped["command"], stopped["status"]["state"]) == (shown["command"], "stopped")
    assert stopped["status"]["load_seconds"] > 0
    assert stopped["status"]["speed"] == shown["status"]["speed"]
