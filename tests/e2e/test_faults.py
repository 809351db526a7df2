"""Children and clients that misbehave."""

import shlex
import signal
import subprocess
import sys

import pytest

from swapper.cli.serve import exposure_warnings
from swapper.config.types import Config
from tests.support.builds import NEW
from tests.support.servers import (
    FAKE,
    fake,
    free_port,
    is_running,
    llama,
    llama_command,
    wait_until,
)
from tests.support.soak import soak


@pytest.mark.timeout(400)
def test_a_short_soak(tmp_path):
    report = soak(tmp_path, seed=1, requests=500, clients=40, faults_every=0.5)
    assert report["problems"] == []
    assert report["whole"] > 350
    assert report["loads"] > 10
    assert report["lulls"] > 0


def test_a_model_that_is_never_ready(serve, gate):
    swapper = serve({"a": fake(f"--load-gate {gate}"), "b": fake()}, healthCheckTimeout=15)
    assert "still not ready after 15 s" in swapper.post("a").json()["error"]["message"]
    assert swapper.model_processes() == []
    swapper.chat("b")


def test_a_frozen_model_is_replaced_and_its_request_is_answered(serve):
    swapper = serve({"a": llama()}, stallTimeout="2s")
    answer = swapper.chat("a").text
    (frozen,) = swapper.model_processes()
    frozen.suspend()
    assert swapper.chat("a").text == answer
    assert (is_running(frozen), "stopped answering" in swapper.log) == (False, True)


def test_a_crash_loop_backs_off_and_recovers(serve, tmp_path):
    broken, record = tmp_path / "broken", tmp_path / "record"
    broken.touch()
    swapper = serve({"a": fake(f"--fail-while {broken} --record {record} --say 'fatal: no luck'")})
    refusals = [swapper.post("a") for _ in range(30)]
    assert all(r.status_code == 502 and "no luck" in r.text for r in refusals)
    assert "retry-after" in refusals[-1].headers
    assert record.read_text().count("start") < 10
    assert swapper.states() == {"a": "failed"}
    broken.unlink()
    wait_until(lambda: swapper.post("a").status_code == 200)


def test_a_request_that_a_dying_model_never_answered_is_tried_once_more(serve, tmp_path):
    record = tmp_path / "record"
    swapper = serve({"a": fake(f"--record {record}")})
    assert swapper.chat("a", fault="die first", mark=str(tmp_path / "mark")).text
    assert swapper.post("a", fault="die", label="poison").status_code == 502
    assert record.read_text().count("poison") == 2
    swapper.chat("a")


def test_a_flood_of_output_blocks_nothing_and_is_not_kept(serve):
    swapper = serve({"a": fake("--flood")})
    with swapper.http.stream("GET", "/logs/stream/a") as never_read:
        assert never_read.status_code == 200
        swapper.chat("a")
        (child,) = swapper.model_processes()
        wait_until(
            lambda: child.io_counters().write_chars > 100 << 20 if sys.platform == "linux" else True
        )
        swapper.chat("a")
    assert 0 < len(swapper.http.get("/api/logs/a").text) < 1 << 20


def test_a_stranger_on_the_port_is_never_relayed_to(serve, bare):
    port = bare(command=fake()["cmd"]).url.rpartition(":")[2]
    fixed = {"cmd": f"{FAKE} --port {port}", "proxy": f"http://127.0.0.1:{port}"}
    swapper = serve({"fixed": fixed, "moving": llama()}, startPort=int(port))
    assert f"another program is listening on its port {port}" in swapper.post("fixed").text
    assert swapper.chat("moving").evaluated


def test_a_stranger_that_takes_the_port_during_the_start(serve, threads, gate):
    port = free_port()
    command = f"sh -c 'until [ -e {gate} ]; do sleep 0.01; done; exec {llama_command('tiny-a')}'"
    swapper = serve({"a": {"cmd": command}}, startPort=port)
    refusal = threads.submit(swapper.post, "a")
    wait_until(lambda: len(swapper.descendants()) > 1)
    with subprocess.Popen(
        [*shlex.split(FAKE), "--port", str(port)], stdout=subprocess.DEVNULL
    ) as stranger:
        message = refusal.result().text
        stranger.kill()
    assert "another program took its port" in message


def test_a_stop_command_that_hangs_holds_up_nothing(serve):
    swapper = serve({"a": fake(cmdStop="sleep 600", unloadTimeout="300ms"), "b": fake()})
    swapper.chat("a")
    swapper.chat("b")
    assert len([process for process in swapper.descendants() if is_running(process)]) == 2


def test_the_stop_command_runs_at_a_swap_and_after_a_sigkill(serve, tmp_path):
    stopped = tmp_path / "stopped"
    swapper = serve(
        {
            "a": fake(cmdStop=f"sh -c 'echo $WHO >> {stopped}; kill ${{PID}}'", env=["WHO=a"]),
            "b": fake(),
        }
    )
    for name in "aba":
        swapper.chat(name)
    children = swapper.descendants()
    swapper.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, children)))
    assert stopped.read_text() == "a\na\n"


def test_a_stream_that_freezes_frees_the_queue(serve, gate):
    swapper = serve({"a": fake(), "b": fake()}, stallTimeout="1s")
    with swapper.stream("a", gate=str(gate)) as stream:
        swapper.chat("b")
        assert stream.rest()[-1]["error"]["code"] == "stream_stalled"


def test_a_client_that_stops_reading_frees_the_queue(serve):
    swapper = serve({"a": fake(), "b": fake()}, stallTimeout="1s")
    with swapper.send_only("a", stream=True, max_tokens=10_000, width=100_000):
        swapper.wait_for("a", in_flight=1)
        swapper.chat("b")
    swapper.wait_for_log("stream_stalled")


def test_a_silent_job_has_no_deadline(serve, threads, gate):
    swapper = serve({"a": fake(), "b": fake()}, stallTimeout="1s")
    job = threads.submit(swapper.chat, "a", gate=str(gate))
    swapper.wait_for("a", in_flight=1)
    waiting = threads.submit(swapper.chat, "b")
    wait_until(lambda: any(entry["seconds"] > 2.5 for entry in swapper.status()["queue"]))
    gate.touch()
    assert job.result().text == waiting.result().text


def test_a_slot_that_works_on_for_nobody_is_not_handed_out_and_holds_up_no_swap(serve, gate):
    swapper = serve({"a": fake("--slots 2"), "b": fake()})
    session = {"x-swapper-session": "s"}
    with swapper.send_only("a", headers=session, gate=str(gate)):
        slots = f"http://127.0.0.1:{swapper.start_port}/slots"
        swapper.wait_for("a", in_flight=1)
        wait_until(lambda: swapper.http.get(slots).json()[0]["is_processing"])
    swapper.wait_for("a", in_flight=0)
    assert swapper.chat("a", headers=session).slot == "1"
    assert [slot["busy"] for slot in swapper.model("a")["slots"]] == [True, False]
    swapper.chat("b")


def test_upstream_cannot_reach_slot_files(serve):
    swapper = serve({"a": llama()})
    for path in (
        "slots/0?action=save",
        "slots/0",
        "/slots/0?action=restore",
        "%73lots/0?action=erase",
    ):
        refusal = swapper.http.post(f"/upstream/a/{path}", json={"filename": "x"})
        assert refusal.json()["error"]["code"] == "slots_are_managed"
    assert swapper.http.post("/upstream/a/x/%2e%2e/completion", json={}).status_code == 400
    assert swapper.loads() == 0


def test_a_page_cannot_change_anything_with_a_plain_get(serve):
    swapper = serve({"a": fake()})
    image = {"user-agent": "Mozilla/5.0", "accept-language": "en"}  # over HTTP, with no Referer
    for path in ("/unload", "/upstream/a/", "/v1/audio/voices?model=a"):
        assert swapper.http.get(path, headers=image).status_code == 403
    assert swapper.http.get("/api/status", headers=image).status_code == 200


def test_listening_wider_without_a_key_is_warned_of():
    assert "no apiKeys" in exposure_warnings("0.0.0.0", Config())[0]
    assert exposure_warnings("127.0.0.1", Config()) == []
    assert exposure_warnings("::", Config(key_entries=("a-key",))) == []


def test_secrets_stay_out_of_errors_and_status(serve, tmp_path):
    command = f"--fail-while {tmp_path} --say 'error: bad key ${{env.MY_API_KEY}}'"
    swapper = serve({"a": fake(command)}, env={"MY_API_KEY": "s3cr3t-value"})
    shown = [swapper.post("a").text, *(swapper.http.get(p).text for p in ("/api/status", "/logs"))]
    assert all("bad key [secret]" in text and "s3cr3t" not in text for text in shown)


def test_a_script_that_leaves_its_server_in_the_background_is_told_so(serve):
    swapper = serve({"a": {"cmd": f"sh -c '{fake()['cmd']} --load-gate /never &'"}})
    message = swapper.post("a").json()["error"]["message"]
    assert "exited with code 0 while loading. A command must keep running" in message
    assert "end the script with `wait`" in message


def test_a_script_that_ends_after_its_server_has_answered_is_told_so_too(serve, gate):
    wait = f"until [ -e {gate} ]; do sleep 0.05; done"
    swapper = serve({"a": {"cmd": f"sh -c '{fake()['cmd']} & {wait}'"}})
    swapper.chat("a")
    gate.touch()
    swapper.wait_for_log("exited with code 0 while serving. A command must keep running")


def test_a_port_that_is_taken_just_before_the_start_costs_no_request(serve, tmp_path):
    """The first server finds its port held by the script's own listener."""
    listen = "import os, socket, sys; s = socket.create_server(('127.0.0.1', int(sys.argv[1])))"
    run = "os.set_inheritable(s.fileno(), True); os.execvp(sys.argv[2], sys.argv[2:])"
    # Build 9222 at times exits here with no output, and then the cause can't be told.
    server = llama()["cmd"].replace("${PORT}", "$1").replace("llama-server", str(NEW))
    first = f'touch {tmp_path}/tried; exec {sys.executable} -c "{listen}; {run}" $1 {server}'
    script = tmp_path / "start.sh"
    script.write_text(f"if [ ! -e {tmp_path}/tried ]; then {first}; fi\nexec {server}\n")
    swapper = serve({"a": {"cmd": f"sh {script} ${{PORT}}"}})
    assert swapper.chat("a").text
    assert "couldn't bind" in swapper.http.get("/logs").text + swapper.log
