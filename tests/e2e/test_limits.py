"""Each limit, at its default size where that is quick, with swapper's memory and time capped."""

import json
import resource
import socket

import httpx
import pytest

from tests.support.forking import Limits
from tests.support.servers import fake, llama, run_cli, user, wait_until

MIB = 1 << 20
CAPPED = Limits(data_kib=1_500_000, cpu_seconds=30)


def refusal_of(reply):
    return reply.status_code, reply.json()["error"]["message"].rpartition(" ")[2]


def test_body_size_and_nesting(serve):
    swapper = serve({"a": fake()}, prefix=CAPPED)

    def post(content):
        return swapper.http.post("/v1/embeddings", content=content)

    def nested(depth):
        return '{"model": "a", "x": ' + "[" * (depth - 1) + '"[[\\"{"' + "]" * (depth - 1) + "}"

    assert swapper.chat("a", "x" * (63 * MIB)).text
    assert refusal_of(post(b" " * (64 * MIB + 1))) == (413, "limits.bodySize.")
    assert refusal_of(post(b" " * MIB for _ in range(65))) == (413, "limits.bodySize.")
    assert post(nested(128)).status_code == 200
    assert refusal_of(post(nested(129))) == (400, "limits.jsonDepth.")
    assert refusal_of(post(nested(10_000_000))) == (400, "limits.jsonDepth.")


def test_the_count_of_a_bodys_parts(serve):
    swapper = serve({"a": fake()}, prefix=CAPPED)

    def post(field, items):
        body = b'{"model": "a", "max_tokens": 1, "%s": [%s 0]}' % (field, items)
        return swapper.http.post("/v1/chat/completions", content=body)

    assert refusal_of(post(b"messages", b"{}," * (19 * MIB))) == (413, "limits.jsonObjects.")
    assert refusal_of(post(b"prompt", b"1," * (30 * MIB))) == (413, "limits.jsonValues.")
    assert refusal_of(post(b"stop", b'"[",' * (15 * MIB))) == (413, "limits.jsonValues.")
    assert post(b"prompt", b"1," * 1_990_000).status_code == 200
    assert swapper.chat("a", [user('"{[,:\\')] * 240_000).text


def test_the_size_of_headers(serve):
    swapper = serve({"a": llama()}, prefix=CAPPED)
    assert swapper.chat("a", headers={"cookie": "x" * 100_000}).text
    for size in (140_000, 50 * MIB):
        reply = swapper.http.get("/health", headers={"cookie": "x" * size})
        assert refusal_of(reply) == (431, "limits.headerSize.")
    with swapper.connection() as client:
        client.sendall(b"GET /health HTTP/1.1\r\n" + b"x-small: 1\r\n" * 20_000 + b"\r\n")
        assert client.recv(12) == b"HTTP/1.1 431"
    with swapper.connection() as client, pytest.raises(ConnectionError):
        client.sendall(
            b"POST /v1/embeddings HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\ntrailer: "
            + b"x" * (50 * MIB)
        )


def test_upload_size_and_the_time_to_send_a_body(serve):
    swapper = serve(
        {"a": fake()}, limits={"uploadSize": "2MiB", "bodyTimeout": "1s"}, prefix=CAPPED
    )
    upload = {"data": {"model": "a"}, "files": {"file": bytes(3 * MIB)}}
    assert refusal_of(swapper.http.post("/v1/audio/transcriptions", **upload)) == (
        413,
        "limits.uploadSize.",
    )
    with socket.create_connection(("127.0.0.1", httpx.URL(swapper.url).port)) as slow:
        slow.sendall(
            b"POST /v1/embeddings HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{"
        )
        assert slow.recv(4096).startswith(b"HTTP/1.1 408")
    assert swapper.loads() == 0


def test_the_queue_is_limited_in_count_and_in_bytes(serve, gate):
    swapper = serve(
        {"a": fake(f"--load-gate {gate}")},
        limits={"queuedRequests": 2, "queuedBytes": "1MiB"},
        prefix=CAPPED,
    )
    with swapper.send_only("a", "x" * 600_000):
        swapper.wait_for("a", queued=1)
        assert refusal_of(swapper.post("a", "x" * 600_000)) == (429, "limits.queuedBytes.")
        with swapper.send_only("a"):
            swapper.wait_for("a", queued=2)
            refusal = swapper.post("a")
    assert (*refusal_of(refusal), refusal.headers["retry-after"]) == (
        429,
        "limits.queuedRequests.",
        "5",
    )
    gate.touch()
    swapper.wait_for("a", queued=0)
    assert swapper.chat("a", "x" * 900_000).text


def test_2000_waiting_requests_are_all_served(serve, gate):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    swapper = serve({name: fake(f"--slots 4 --load-gate {gate}") for name in "ab"}, prefix=CAPPED)
    clients = [swapper.send_only("ab"[number % 2]) for number in range(2000)]
    wait_until(lambda: sum(model["queued"] for model in swapper.status()["models"]) == 2000)
    gate.touch()
    for client in clients:
        with client:
            assert client.recv(12) == b"HTTP/1.1 200"
    assert swapper.loads() == 2


def doubling(first, step):
    return first + "".join(step.format(n=n, last=n - 1) for n in range(1, 60))


BOMBS = {
    "size": ("#" * (17 * MIB), "SWAPPER_MAX_CONFIG_SIZE"),
    "aliases": (doubling("a0: &a0 x\n", "a{n}: &a{n} [*a{last}, *a{last}]\n"), "YAML aliases"),
    "macros": (
        doubling("macros:\n  m0: x\n", "  m{n}: ${{m{last}}}${{m{last}}}\n")
        + "defaultModel: ${m59}\n",
        "with its macros",
    ),
    "nesting": ("a: " + "[" * 500 + "]" * 500, "levels deep"),
    "matrix": (
        json.dumps(
            {
                "models": {f"m{n}": {"cmd": "x ${PORT}"} for n in range(80)},
                "matrix": {"sets": {"all": " & ".join(f"(m{n} | m{n + 40})" for n in range(40))}},
            }
        ),
        "limits.matrixCombinations",
    ),
}


@pytest.mark.parametrize(("text", "named"), BOMBS.values(), ids=BOMBS)
def test_a_config_that_would_grow_without_bound(tmp_path, text, named):
    capped = Limits(data_kib=500 * 1024, cpu_seconds=20)
    (tmp_path / "c.yaml").write_text(text)
    checked = run_cli("config", "check", "--config", tmp_path / "c.yaml", prefix=capped)
    assert (checked.returncode, named in checked.stdout, checked.stderr) == (1, True, "")
