"""The rules that hold for every download: ranges, waits and certificates."""

import hashlib
import os
import ssl
import time

import pytest

from swapper.errors import CommandError
from swapper.system import download
from swapper.system.download import Download
from tests.support.file_server import FileServer
from tests.support.servers import self_signed

DATA = bytes(range(250))
PATH = os.environ["PATH"]  # which has openssl


class Stopped(Exception):
    pass


def stop(done):
    raise Stopped


def download_from(server, folder):
    server.files["/file"] = DATA
    digest = hashlib.sha256(DATA).hexdigest()
    return Download(f"{server.url}/file", folder / "part", len(DATA), digest)


@pytest.fixture
def server():
    with FileServer() as server:
        yield server


@pytest.fixture
def slept(monkeypatch):
    monkeypatch.setattr(time, "sleep", (seconds := []).append)
    return seconds


@pytest.mark.parametrize("had", [0, 5])
def test_a_file_too_large_for_one_reply_arrives(server, tmp_path, had):
    size = server.files["/huge"] = 500 * 10**9
    (tmp_path / "part").write_bytes(bytes(had))
    with pytest.raises(Stopped):
        Download(f"{server.url}/huge", tmp_path / "part", size).run(stop)
    assert (tmp_path / "part").stat().st_size > had


@pytest.mark.parametrize(
    ("takes_ranges", "asked"),
    [(True, ["bytes=30-129", "bytes=130-229", "bytes=230-249"]), (False, ["bytes=30-129"])],
)
def test_ranges_join_without_a_pause(server, tmp_path, monkeypatch, slept, takes_ranges, asked):
    monkeypatch.setattr(download, "LONGEST_RANGE", 100)
    server.takes_ranges = takes_ranges
    (tmp_path / "part").write_bytes(DATA[:30])
    download_from(server, tmp_path).run(int)
    assert (tmp_path / "part").read_bytes() == DATA
    assert ([header for _, header in server.requests], slept) == (asked, [])


def test_another_range_than_was_asked_for_is_not_written(server, tmp_path, slept):
    (tmp_path / "part").write_bytes(DATA[:30])
    server.refusals = [(206, {"content-range": "bytes 0-249/250"}, DATA)]
    download_from(server, tmp_path).run(int)
    assert (tmp_path / "part").read_bytes() == DATA


NOW = {"date": "Sun, 06 Nov 1994 08:49:37 GMT"}  # 784111777
WAITS = {
    "seconds": (429, {"retry-after": 40}, 40),
    "a date": (503, {"retry-after": "Sun, 06 Nov 1994 08:50:07 GMT", **NOW}, 30),
    "GitHub's second limit": (403, {"retry-after": 60}, 60),
    "GitHub's first": (
        403,
        {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 784111797, **NOW},
        20,
    ),
    "Hugging Face's": (429, {"ratelimit": '"resolvers";r=0;t=55'}, 55),
    "nonsense": (429, {"retry-after": "-1e999"}, 0.5),
}


@pytest.mark.parametrize(("status", "headers", "seconds"), WAITS.values(), ids=WAITS)
def test_it_waits_as_long_as_the_server_asks(server, tmp_path, slept, status, headers, seconds):
    server.refusals = [(status, headers)]
    download_from(server, tmp_path).run(int)
    assert ((tmp_path / "part").read_bytes(), sum(slept)) == (DATA, seconds)


def test_a_wait_is_explained_and_can_be_stopped(server, tmp_path, slept):
    server.refusals = [(429, {"retry-after": 300})]
    heard = []
    with pytest.raises(Stopped):
        download_from(server, tmp_path).run(stop, heard.append)
    assert "answered 429, and asks for no more requests for 5 min" in heard[0]
    assert slept == []


@pytest.mark.parametrize(
    ("refusal", "requests", "words"),
    [
        ((429, {"retry-after": 3000}), 1, "no more requests for 50 min"),
        ((429, {"retry-after": 1}), 4, "answered 429"),
        ((404, {}), 1, "answered 404"),
        ((302, {"location": "/file"}), 4 * 21, "redirects"),
    ],
)
def test_it_gives_up_with_the_cause(server, tmp_path, slept, refusal, requests, words):
    server.refusals = [refusal] * 100
    with pytest.raises(CommandError, match=words):
        download_from(server, tmp_path).run(int)
    assert len(server.requests) == requests


@pytest.mark.unix("it runs openssl, and stands in for the folder of OpenSSL's certificates")
def test_the_systems_certificates_are_trusted_and_no_others(tmp_path, monkeypatch, slept):
    monkeypatch.setenv("PATH", PATH)
    certificate, key = self_signed(tmp_path)

    def load_systems(context):  # OpenSSL's own folder belongs to root
        context.load_verify_locations(certificate)

    monkeypatch.delenv("SSL_CERT_DIR")
    with FileServer((certificate, key)) as server:
        with monkeypatch.context() as patch:
            patch.setattr(ssl.SSLContext, "set_default_verify_paths", load_systems)
            download_from(server, tmp_path).run(int)
        (tmp_path / "part").unlink()
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
        with pytest.raises(CommandError, match="add the authority that signed it"):
            download_from(server, tmp_path).run(int)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing"))
        with pytest.raises(CommandError, match="SSL_CERT_FILE names no readable file"):
            download_from(server, tmp_path).run(int)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        download_from(server, tmp_path).run(int)
    assert (tmp_path / "part").read_bytes() == DATA
