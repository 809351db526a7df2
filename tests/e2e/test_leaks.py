"""A user learns nothing of other keys' text, nor of the machine's files."""

import shutil

import pytest

from tests.support import hearing
from tests.support.builds import IS_OLD
from tests.support.servers import MODELS, fake, llama, wait_until
from tests.support.texts import prose

KEYS = {"apiKeys": ["admins-key", {"key": "anns-key"}, {"key": "bobs-key"}], "key": "admins-key"}
ANN = {"authorization": "Bearer anns-key"}
BOB = {"authorization": "Bearer bobs-key"}
READS = """/api/status /api/updates /api/requests /api/sessions /v1/models /models /props /api/tags
    /api/ps /props?model=a /upstream/a/props /upstream/a/v1/models /upstream/a/models"""


def test_a_users_error_holds_nothing_of_a_servers_output(serve, tmp_path):
    models = {
        "crashing": fake("--say 'error: a secret of bob'"),
        "lost": llama(tmp_path / "x.gguf"),
    }
    swapper = serve(models, **KEYS)
    told = [
        swapper.post("crashing", headers=ANN, fault="die"),
        swapper.post("crashing", headers=ANN, fault="die in mid-event", stream=True),
        *(swapper.post("lost", headers=ANN) for _ in range(4)),  # the last is refused at once
        swapper.http.post("/api/chat", json={"model": "lost"}, headers=ANN),
        swapper.http.get("/upstream/lost/", headers=ANN),
    ]
    for reply in told:
        assert "An admin can read the cause" in reply.text
    told += [swapper.http.get(path, headers=ANN) for path in ("/api/status", "/api/updates")]
    for reply in told:
        assert "secret" not in reply.text
        assert str(tmp_path) not in reply.text
    assert f"{tmp_path}/x.gguf" in swapper.post("lost").text
    assert "a secret of bob" in swapper.log


def test_no_reply_to_a_user_holds_a_path(serve, bare, tmp_path):
    model = shutil.copy(MODELS / "tiny-a.gguf", tmp_path / "tiny.gguf")
    (tmp_path / "file").write_text("")
    peers = {"far": {"proxy": bare(model).url, "models": ["x"]}}
    snapshots = {"dir": f"{tmp_path}/file/disk", "memoryDir": f"{tmp_path}/file/ram"}
    swapper = serve({"a": llama(model)}, peers=peers, snapshots=snapshots, defaultModel="a", **KEYS)
    replies = []
    for _ in ("loaded", "unloaded"):
        for route in ("/v1", "/upstream/a/v1", "/upstream/far/x/v1"):
            for stream in (False, True):
                body = swapper.body("a", prose(1, 300), stream=stream)
                replies += [swapper.http.post(f"{route}/chat/completions", json=body, headers=ANN)]
        replies += [swapper.http.get(path, headers=ANN) for path in READS.split()]
        replies += [swapper.http.get("/upstream/far/x/props", headers=ANN)]
        replies += [swapper.http.post("/api/show", json={"model": "a"}, headers=ANN)]
        swapper.unload()
        replies += [swapper.http.get("/props?model=a", headers=ANN)]
    assert {reply.status_code for reply in replies} == {200}
    assert [reply.url.path for reply in replies if str(tmp_path) in reply.text] == []
    assert replies[-1].json()["total_slots"] == 4
    assert swapper.http.get("/props?model=a").json()["model_path"] == str(model)


@pytest.mark.parametrize("snapshots", [True, False])
def test_a_transcription_shares_no_slot_with_another_key(serve, tmp_path, threads, snapshots):
    encoder = hearing.write_encoder(tmp_path / "ears.gguf")
    swapper = serve({"a": llama(flags=f"--mmproj {encoder} -np 2")}, snapshots=snapshots, **KEYS)
    secret = prose("secret", 600)

    def transcribe(prompt, headers):
        """Returns how many tokens it has reused."""
        fields = {"model": "a", "prompt": prompt, "max_tokens": "2"}
        files = {"file": ("a.wav", hearing.recording())}
        reply = swapper.http.post(
            "/v1/audio/transcriptions", data=fields, files=files, headers=headers
        )
        return reply.raise_for_status().json()["usage"]["input_tokens_details"]["cached_tokens"]

    chats = [prose(number, 600) for number in range(2)]
    for chat in chats:
        swapper.chat("a", chat, ANN)
    assert transcribe(chats[0], BOB) < 20
    assert swapper.chat("a", chats[0], ANN).evaluated == 1 or IS_OLD or not snapshots

    for ask in (lambda: swapper.chat("a", secret, ANN).reused, lambda: transcribe(secret, ANN)):
        list(threads.map(transcribe, [secret] * 3, [BOB] * 3))
        assert ask() < 20
        swapper.http.delete("/api/sessions", headers=ANN).raise_for_status()

    transcribe(secret, BOB)
    swapper.http.delete("/api/sessions", headers=BOB).raise_for_status()
    assert transcribe(secret, BOB) < 20


def test_each_key_has_its_own_part_of_vllms_cache(serve):
    hidden = fake(env=["OWNED_BY=sglang"])  # as in its own list of models
    swapper = serve({"a": fake("--as vllm"), "other": fake(), "hidden": hidden}, **KEYS)

    def salt(model, headers, **fields):
        return swapper.chat(model, headers=headers, **fields).json["seen"]["body"].get("cache_salt")

    assert salt("a", ANN) == salt("a", ANN) != salt("a", BOB, cache_salt=salt("a", ANN))
    assert salt("other", ANN) is None
    assert None not in (salt("hidden", ANN), salt("hidden", BOB))
    assert salt("hidden", ANN) != salt("hidden", BOB)


def test_a_server_with_more_models_gives_a_key_only_the_one_that_it_may_use(serve):
    swapper = serve({"a": fake()}, apiKeys=[{"key": "anns-key", "models": ["a"]}], key="anns-key")
    for route in ("chat/completions", "embeddings"):
        reply = swapper.http.post(f"/upstream/a/v1/{route}?model=big", json={"model": "big"})
        seen = reply.json()["seen"]
        assert seen["body"]["model"] == "a"
    form = swapper.http.post("/upstream/a/v1/images/edits", files={"model": (None, "big")})
    assert "big" not in form.text
    assert "big" not in swapper.http.get("/upstream/a/v1/models?model=big").text
    assert "big" not in swapper.http.post("/v1/embeddings?model=big", json={"model": "a"}).text


def test_a_rejected_message_is_not_kept_in_the_log(serve):
    swapper = serve({"a": llama()}, **KEYS)
    assert "a secret of bob" in swapper.post("a", [{"content": "a secret of bob"}], BOB).text
    wait_until(lambda: "Failed to parse messages" in swapper.http.get("/api/logs/a").text)
    for path in ("/logs", "/api/logs/a", "/api/requests"):
        assert "secret of bob" not in swapper.http.get(path).text
