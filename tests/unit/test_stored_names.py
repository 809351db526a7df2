"""The hashes that name and validate what users have stored, and that nodes exchange.

Each value is what release 8042a25 gives. If one changes, users lose their caches without a word,
so these are never edited. Only the messages between nodes may change, together with their version.
"""

import base64
import hashlib
import os
from types import SimpleNamespace

import msgspec
import pytest
from starlette.datastructures import Headers

from swapper.api.dialects import CHAT
from swapper.api.dialects.body import Body
from swapper.api.dialects.cache_options import read_conversation, session_of
from swapper.api.guards.access import authenticate
from swapper.cache.prompts import read_prompt
from swapper.cluster import state
from swapper.cluster.node_auth import NodeAuth
from swapper.cluster.prefix_hashes import PrefixHasher
from swapper.cluster.state import SnapshotQuery
from swapper.config.types import Config, Model
from swapper.engines.launch import command_key
from swapper.engines.llama.command.identity import (
    launch_identity,
    local_identity,
    portable_identity,
)
from swapper.engines.llama.command.resolve import cache_parts
from swapper.engines.llama.flags import Flags
from swapper.engines.origin import Origin
from swapper.memory.needs import gather
from swapper.service.callers import Caller
from swapper.system.clock import Clock
from swapper.system.devices import Device
from swapper.system.hashing import checksum, digest
from swapper.telemetry.status import DeviceOnNode

MODEL = Model(
    id="a",
    cmd=("llama-server", "--port", "${PORT}", "-m", "a.gguf", "--lora-scaled", "b.gguf:0.5"),
    env=(("CUDA_VISIBLE_DEVICES", "1"),),
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two files with fixed times and inodes, one of llama.cpp's variables, and no program."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"PATH": "", "HOME": ".", "GGML_CUDA_NO_PINNED": "1"})
    (tmp_path / "a.gguf").write_bytes(b"weights")
    (tmp_path / "b.gguf").write_bytes(b"adapter!")
    real = type(tmp_path).stat

    def stat(path, **options):
        found, fixed = real(path, **options), {"st_mtime_ns": 2, "st_ctime_ns": 3, "st_ino": 4}
        return SimpleNamespace(st_mode=found.st_mode, st_size=found.st_size, **fixed)

    monkeypatch.setattr(type(tmp_path), "stat", stat)


def test_the_hash_and_the_checksum(tmp_path):
    (tmp_path / "file").write_bytes(b"hello")
    assert digest("a", [1, 2.5], {"z": None, "b": b"\0"}) == "aca53c18531af13fab7eb68e2c1cb613"
    assert checksum(tmp_path / "file") == "b5e9c1ad071b3e7fc779cfaa5e523818"


def test_the_name_of_a_snapshot_folder():
    assert command_key(MODEL) == "9e30d06fdebba820"


@pytest.mark.unix("it hashes Unix's paths and file times")
def test_the_identities_of_a_command_and_its_files(machine):
    assert launch_identity(MODEL) == "89b54bd2d980c0303c24f229ed34c934"
    assert local_identity(MODEL, "a.gguf") == "50e877d9fac7f9096546fbd5799a4ac8"
    assert portable_identity(MODEL, "a.gguf") == "24605c46d2ff981b33b8fc30f324cf9c"


@pytest.mark.unix("it hashes Unix's paths and file times")
def test_the_name_of_learned_figures(machine):
    devices = [Device("cuda0", 9, 1, "GPU-1"), Device("host", 9, 1)]
    assert gather(MODEL, devices, None, precise=False).key == "e292d263653ed8e771cb9a14aa0c4009"


def test_the_owner_of_a_key():
    assert (
        authenticate(Headers({"x-api-key": "sk-one"}), Config(key_entries=("sk-one",)))[0].owner
        == "dc67a486b6f5d8f291e17ecc045011fd"
    )


CALL = {"name": "ls", "arguments": '{"a": 1}'}
PROMPTS = {
    "chat": {
        "messages": [
            {"role": "system", "content": "S"},
            {"role": "user", "content": [{"text": "U"}, {"image_url": {"url": "x"}}]},
            {"role": "assistant", "reasoning_content": "R", "tool_calls": [{"function": CALL}]},
            {"role": "tool", "content": "T"},
        ],
        "tools": [{"name": "ls"}],
    },
    "responses": {
        "instructions": "S",
        "input": [
            {"type": "reasoning", "content": [{"text": "R"}]},
            {"type": "function_call", **CALL},
            {"type": "function_call_output", "output": "T"},
        ],
    },
    "completion": {"prompt": ["P", 7]},
    "infill": {"input_extra": [{"text": "E"}], "input_prefix": "P", "input_suffix": "S"},
}


def test_the_layout_of_prompts():
    assert {kind: read_prompt(kind, fields.get).text for kind, fields in PROMPTS.items()} == {
        "chat": b'\x1esystem\x1fS\x1etools\x1f[{"name":"ls"}]\x1euser\x1fU\x1cd7963d5e1b51a597'
        b'\x1eassistant\x1f\x1dR\x1d\x1als{"a":1}\x1etool\x1fT\x1eassistant\x1f',
        "responses": b'\x1esystem\x1fS\x1eassistant\x1f\x1dR\x1d\x1als{"a":1}'
        b"\x1etool\x1fT\x1eassistant\x1f",
        "completion": b"\x1fP7,",
        "infill": b"\x1fEPS",
    }


def test_a_hint_and_a_long_session_name():
    headers = Headers({"thread-id": "t", "x-session-id": "s", "x-swapper-session": "n" * 129})
    body = Body({"messages": [], "user": "u", "prompt_cache_key": "k"})
    assert read_conversation(headers, CHAT, body).hint == "0342e1a9ef1308a5"
    assert session_of(headers).removeprefix("n" * 96) == "2f383971fcdfdd965813170a79ec6eb0"


def test_a_nodes_state():
    offer = state.Offer(("x",), True, "ready", 1, 2, {"": 3}, {"": 4}, {"host": 5}, False)
    offer = msgspec.structs.replace(offer, eviction_seconds=6.0, load_seconds=7.0, identity="i")
    offer.reply_seconds, offer.seconds_per_token, offer.bytes_per_token = 8.0, 9.0, 10.0
    offer.hashes = frozenset({11})
    memory = {"host": DeviceOnNode(budget=2, used=1)}
    own = state.NodeState("n", "http://n", "b", True, memory, {"a": offer})
    assert state.decode(state.encode(own)) == own
    assert msgspec.msgpack.decode(state.encode(own)) == {
        "name": "n",
        "url": "http://n",
        "boot": "b",
        "leaving": True,
        "memory": {"host": {"budget": 2, "used": 1}},
        "models": {
            "a": {
                "aliases": ["x"],
                "unlisted": True,
                "state": "ready",
                "queued": 1,
                "in_flight": 2,
                "slots": {"": 3},
                "open": {"": 4},
                "memory": {"host": 5},
                "fits": False,
                "eviction_seconds": 6.0,
                "load_seconds": 7.0,
                "reply_seconds": 8.0,
                "seconds_per_token": 9.0,
                "bytes_per_token": 10.0,
                "identity": "i",
                "hashes": [11],
            }
        },
        "version": 2,
    }


def test_what_nodes_show_each_other():
    auth = NodeAuth("secret", "n", Clock())
    token = auth.token("n", "/p", Caller("owner", "kid", "user"), "a")
    token = msgspec.structs.replace(token, at=1.5, nonce="nonce")
    assert (
        auth.seal(b"state", b"").hex()
        == "40e70ecaf83ece2b52fd692ea7a4baf1b0a1f886d7fa2d47da53e7cbe068ef19"
    )
    content = hashlib.sha256(b"POST q=1\nbody").hexdigest().encode()
    assert auth.unseal(b"pass", base64.b64decode(auth.sign(token, "POST", b"q=1", [b"body"]))) == (
        b'{"to":"n","path":"/p","owner":"owner","key_name":"kid","role":"user",'
        b'"priority":null,"concurrency":0,"model":"a",'
        b'"content":"%s","at":1.5,"nonce":"nonce","version":2}' % content
    )
    assert auth.receipt(token) == "f5cb488b4460e3907f2e05036febff9fb211d661280157033d185e07d9d34591"
    assert (
        msgspec.json.encode(SnapshotQuery("a", [1], "i", "n"))
        == b'{"model":"a","hashes":[1],"identity":"i","holder":"n"}'
    )


def test_the_hashes_of_a_prompts_prefixes():
    text = b"\x1euser\x1f" + b"a" * 100 + b"\x1eassistant\x1f"
    assert PrefixHasher("secret").asked("owner", text) == [
        (117, 191176775850671),
        (64, 23981790383365),
    ]
    assert PrefixHasher("secret").offered("owner", text, "session") == [
        23981790383365,
        191176775850671,
        265573341193493,
    ]


@pytest.mark.unix("it hashes Unix's paths and file times")
def test_the_origin_of_a_snapshot(machine, monkeypatch):
    """Unlike the rest, it is later than that release."""
    monkeypatch.setattr(os, "getcwd", lambda: "/models")
    parts = cache_parts(MODEL, Flags.of(MODEL))
    assert Origin("a", parts, {"llama.cpp": "b"}).identity == "883169ddfc0562c816fafd8a382e10c4"
