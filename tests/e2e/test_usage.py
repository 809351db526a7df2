"""Usage that lasts: what is kept, who sees it, and a file that can't be used."""

import contextlib
import itertools
import json
import signal
import sqlite3
import stat
import time

import pytest

from tests.support.servers import assistant, fake, llama, run_cli, user, wait_until
from tests.support.texts import prose

KEYS = ["admins-key", {"key": "anns-key", "name": "ann"}, {"key": "bos-key", "name": "bo"}]
ANN = {"authorization": "Bearer anns-key"}
BO = {"authorization": "Bearer bos-key"}
TOKENS = ("tokens_reused", "tokens_evaluated", "tokens_generated")


def report(swapper, by="model", headers=None):
    return swapper.http.get(f"/api/usage?by={by}", headers=headers).raise_for_status().json()


def requests_by(swapper, by="model", headers=None):
    return {row[by]: row["requests"] for row in report(swapper, by, headers)["rows"]}


def file_of(swapper):
    (file,) = wait_until(lambda: list((swapper.folder / "state/swapper/usage").glob("*.sqlite")))
    return file


def rows_in(file):
    with contextlib.closing(sqlite3.connect(file)) as other, contextlib.suppress(sqlite3.Error):
        return other.execute("SELECT route, model FROM requests").fetchall()
    return []


def test_a_stopped_stream_counts_the_tokens_that_it_wrote(serve):
    swapper = serve({"a": llama()}, apiKeys=KEYS, key="admins-key")
    body = swapper.body("a", "Hello", stream=True, max_tokens=-1, ignore_eos=True)
    with swapper.http.stream("POST", "/v1/chat/completions", json=body, headers=ANN) as reply:
        lines = (line for line in reply.iter_lines() if '"content":"' in line)
        seen = len(list(itertools.islice(lines, 20)))
    request = swapper.last_request()
    written = request["tokens_generated"]
    assert request["error"] == "client_left"
    assert written >= seen == 20
    (row,) = wait_until(lambda: report(swapper, "key")["rows"])
    assert row["tokens_generated"] == written
    metrics = swapper.http.get("/metrics").text
    assert f'tokens_generated_total{{model="a"}} {written}.0' in metrics
    assert f'key_tokens_total{{key="ann",kind="generated"}} {written}.0' in metrics


def test_usage_outlasts_a_kill_and_holds_nothing_that_a_client_wrote(serve):
    swapper = serve({"a": llama(aliases=["any-*"]), "b": fake()}, apiKeys=KEYS, key="admins-key")
    chat = [user(prose(1, 300))]
    for _ in range(2):
        chat += [assistant(swapper.chat("any-made-up", chat, ANN).text), user("Go on, made-up.")]
    swapper.chat("b", headers=BO | {"x-swapper-session": "made-up"})
    assert swapper.post("b", headers=BO, fault="die").status_code == 502
    swapper.http.get("/upstream/b/made-up?made-up")
    assert swapper.post("made-up").status_code == 404
    file = file_of(swapper)
    wait_until(lambda: len(rows_in(file)) == 5)
    totals = swapper.status()["totals"]
    speed = swapper.model("a")["speed"]
    swapper.restart(signal.SIGKILL)

    rows = report(swapper, "key")["rows"]
    assert (rows[0]["key"], rows[0]["requests"], rows[0]["errors"]) == ("ann", 2, 0)
    for name in ("requests", "errors", *TOKENS):
        assert sum(row[name] for row in rows) == totals[name] > 0
    assert rows[0]["seconds_saved"] == pytest.approx(totals["seconds_saved"], abs=0.002)
    assert requests_by(swapper) == {"a": 2, "b": 3}
    assert sum(requests_by(swapper, "day").values()) == 5
    assert max(requests_by(swapper, "day")) <= time.strftime("%Y-%m-%d")
    assert requests_by(swapper, "key", BO) == {"bo": 2}
    assert requests_by(swapper, "model", ANN) == {"a": 2}
    assert swapper.model("a")["speed"] == speed
    assert min(speed.values()) > 0

    assert rows_in(file)[-1] == ("/upstream", "b")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    for word in ("made-up", "s-key", prose(1, 300)[:20]):
        assert word.encode() not in file.read_bytes()

    table = swapper.cli("usage", "--by", "key").stdout.splitlines()
    assert table[1].split()[:4] == ["ann", f"({rows[0]['key_id']})", "2", "0"]
    assert table[-1].split()[:3] == ["total", "5", "1"]
    rate = f"{speed['generation']:,.0f}"
    assert rate in swapper.cli("models", "list").stdout
    swapper.stop()
    assert json.loads(swapper.cli("usage", "--by", "key", "--json").stdout)["rows"] == rows
    assert rate in swapper.cli("models", "list").stdout


def test_rows_follow_a_key_through_its_names_until_an_admin_erases_them(serve):
    swapper = serve({"a": fake()}, apiKeys=KEYS, key="admins-key")
    for headers in (ANN, ANN, BO, None):
        swapper.chat("a", headers=headers)
    swapper.last_request()
    swapper.write_config(swapper.config | {"apiKeys": [KEYS[0], KEYS[1] | {"name": "anne"}]})
    swapper.restart()
    assert requests_by(swapper, "key") == {"anne": 2, "bo": 1, None: 1}
    assert swapper.http.delete("/api/usage?key=anne", headers=ANN).status_code == 403
    for query, status in (("", 400), ("key=", 400), ("all=true&since=1d", 400), ("key=ann", 404)):
        assert swapper.http.delete(f"/api/usage?{query}").status_code == status
    assert swapper.cli("usage", "--erase", "bo", "--since", "1d").returncode != 0
    assert swapper.cli("usage", "--erase", "bo").stdout == "Erased the figures of 1 request.\n"
    (unnamed,) = (row["key_id"] for row in report(swapper, "key")["rows"] if not row["key"])
    assert swapper.http.delete(f"/api/usage?key={unnamed}").json() == {"erased": 1, "left": []}
    assert requests_by(swapper, "key") == {"anne": 2}
    swapper.cli("usage", "--erase-all")
    assert swapper.cli("usage").stdout == "No request has ended in that time.\n"
    for query, word in (("since=soon", "7d"), ("by=colour", "model, key or day")):
        assert word in swapper.http.get(f"/api/usage?{query}").json()["error"]["message"]


def test_a_locked_or_damaged_file_fails_no_request_and_loses_nothing(serve):
    swapper = serve({"a": fake()}, store={"path": "activity.db"})
    swapper.chat("a")
    swapper.last_request()
    assert requests_by(swapper) == {"a": 1}
    file = file_of(swapper)
    with contextlib.closing(sqlite3.connect(file)) as other:
        other.execute("BEGIN IMMEDIATE")
        swapper.chat("a")
        swapper.wait_for_log("Usage is not saved for now, as .* is locked")
        swapper.chat("a")
        swapper.last_request()
    wait_until(lambda: len(rows_in(file)) == 3)

    damaged = file.read_bytes()[:100] + b"\xff" * 30_000
    file.write_bytes(damaged)
    swapper.chat("a")
    swapper.last_request()
    assert requests_by(swapper) == {"a": 1}
    (aside,) = file.parent.glob("*.damaged-*")
    assert aside.read_bytes() == damaged
    swapper.wait_for_log(aside.name)
    assert swapper.http.delete("/api/usage?all=true").json()["left"] == [str(aside)]
    assert not (swapper.folder / "activity.db").exists()


def test_a_messages_stream_is_timed_so_that_its_cache_counts_as_time_saved(serve):
    swapper = serve({"a": llama()})
    body = swapper.body("a", prose(1, 600), stream=True, max_tokens=300)
    for _ in range(2):
        swapper.http.post("/v1/messages", json=body).raise_for_status()
    assert swapper.last_request()["seconds_saved"] > 0
    assert min(swapper.model("a")["speed"].values()) > 0


def test_a_keep_without_a_unit_is_refused_as_it_would_erase_nearly_all(tmp_path):
    (tmp_path / "swapper.yaml").write_text("history: {keep: 90}\n")
    checked = run_cli("config", "check", cwd=tmp_path)
    assert checked.returncode == 1
    assert "90d" in checked.stdout
