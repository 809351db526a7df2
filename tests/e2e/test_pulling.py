"""swapper pull, swapper models remove and swapper run, against a hub on loopback."""

import os
import pty
import subprocess
import sys
import threading

import huggingface_hub
import psutil
import pytest

from swapper.config.units import MIB
from swapper.system.ports import is_listening
from tests.support.hub import REPOSITORY
from tests.support.newcomer import gguf
from tests.support.servers import PATIENCE, fake, user, wait_until
from tests.support.texts import image
from tools import tiny_gguf

NAME = f"{REPOSITORY}:Q8_0"


def files_in(folder):
    return sorted(p.name for p in folder.rglob("*") if not p.is_dir() and p.suffix != ".lock")


def test_a_running_server_offers_what_is_pulled_until_it_is_removed(serve, newcomer):
    newcomer.hub.files["mmproj-F16.gguf"] = gguf("tiny-mmproj")
    swapper = newcomer.serve(serve, {"own": fake()})
    pulled = newcomer.cli("pull", f"https://huggingface.co/{REPOSITORY.upper()}:q8_0")
    assert (pulled.returncode, pulled.stdout.split()[0]) == (0, NAME), pulled.stderr
    assert swapper.chat(REPOSITORY).headers["x-swapper-model"] == NAME
    assert swapper.chat(f"{NAME}:vision", [user([image(0)])]).text
    (repository,) = huggingface_hub.scan_cache_dir(newcomer.cache).repos
    assert (repository.repo_id, repository.nb_files, [*repository.refs]) == (
        REPOSITORY,
        2,
        ["main"],
    )

    assert "add --yes" in newcomer.cli("models", "remove", REPOSITORY).stderr
    assert newcomer.cli("models", "remove", REPOSITORY, "--yes").returncode == 0
    assert (files_in(newcomer.cache), swapper.post(NAME).status_code) == ([], 404)
    wait_until(lambda: not swapper.model_processes())


def test_every_part_of_a_split_model_is_pulled(newcomer, tmp_path):
    with tiny_gguf.written(tmp_path / "big-Q4_K_M.gguf", "llama", 1, split_max_tensors=12) as out:
        tiny_gguf.add_vocabulary(out)
        tiny_gguf.add_layers(out, [1, 1])
        out.norms("", tiny_gguf.WIDTH, "output_norm")
    newcomer.hub.files |= {f"Q4_K_M/{p.name}": p.read_bytes() for p in tmp_path.glob("big-*")}
    newcomer.hub.files["../../outside-Q2_K.gguf"] = b"x"
    run = newcomer.cli("run", f"{REPOSITORY}:Q4_K_M", "Hello")
    assert (run.returncode, len(run.stdout)) == (0, 9), run.stderr
    assert len(newcomer.hub.downloads) == 2
    assert 'has no "Q2_K"' in newcomer.cli("pull", f"{REPOSITORY}:Q2_K").stderr


def test_with_no_quant_it_takes_the_best_that_fits_and_says_why(newcomer):
    sizes = {"Q2_K": 40, "UD-Q4_K_XL": 70, "Q8_0": 130, "BF16": 250}
    newcomer.hub.files = {f"t-{quant}.gguf": gguf("tiny-a") for quant in sizes}
    newcomer.hub.sizes = {f"t-{quant}.gguf": size * MIB for quant, size in sizes.items()}
    refused = newcomer.cli("pull", REPOSITORY, "--budget", "90MiB").stderr
    assert "No file of acme/tiny-GGUF fits the budget of 90 MiB" in refused
    assert "Q2_K (40 MiB), UD-Q4_K_XL (70 MiB)" in refused
    del newcomer.hub.sizes["t-UD-Q4_K_XL.gguf"]
    newcomer.hub.sizes["t-Q2_K.gguf"] = 1000
    newcomer.put("swapper.yaml", b"budget: 200MiB")
    said = newcomer.cli("pull", REPOSITORY).stderr
    assert "Chose UD-Q4_K_XL" in said
    assert "fits the budget of 200 MiB" in said


def test_an_interrupted_pull_goes_on_where_it_was(newcomer):
    hub, halfway, killed = newcomer.hub, threading.Event(), threading.Event()
    hub.before_piece = lambda number: number == 50 and (halfway.set(), killed.wait(PATIENCE))
    with newcomer.begin("pull", NAME) as first:
        halfway.wait(PATIENCE)
        wait_until(lambda: any(p.stat().st_size for p in newcomer.cache.rglob("*InProgress")))
        assert "is being fetched already" in newcomer.cli("pull", NAME).stderr
        assert "is being fetched" in newcomer.cli("models", "remove", NAME, "--yes").stderr
        first.kill()
    killed.set()
    assert newcomer.cli("pull", NAME).returncode == 0
    assert [bool(asked) for _, asked, _ in hub.downloads] == [False, True]
    assert next(newcomer.cache.rglob("tiny-Q8_0.gguf")).read_bytes() == gguf("tiny-a")


def test_a_gated_model_needs_a_token_which_goes_only_to_the_hub(newcomer):
    newcomer.hub.token = "hf_secret"
    assert "is gated. Accept its terms" in newcomer.cli("pull", NAME).stderr
    assert newcomer.cli("pull", NAME, HF_TOKEN="hf_secret").returncode == 0
    assert newcomer.hub.downloads == [("tiny-Q8_0.gguf", None, None)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (f"{REPOSITORY}:Q80", 'Did you mean "Q8_0"? It has: Q8_0, Q6_K, Q4_0.'),
        ("acme/tinny-GGUF", "Did you mean one of: acme/tiny-GGUF?"),
        ("qwen3:8b", "is no Hugging Face repository"),
        ("../../etc/x", "is no Hugging Face repository"),
        (f"{REPOSITORY}:Q6_K", "Free some space, or set HF_HOME"),
        (f"{REPOSITORY}:Q4_0", "does not match its digest"),
    ],
)
def test_a_pull_that_can_not_work_says_why_and_leaves_nothing(newcomer, name, words):
    hub = newcomer.hub
    hub.files |= {"tiny-z-Q6_K.gguf": b"huge", "tiny-zz-Q4_0.gguf": b"good"}
    hub.sizes["tiny-z-Q6_K.gguf"], hub.wrong["tiny-zz-Q4_0.gguf"] = 1 << 60, b"evil"
    run = newcomer.cli("pull", name)
    assert (run.returncode, words in run.stderr, files_in(newcomer.cache)) == (1, True, []), (
        run.stderr
    )


def test_only_what_swapper_has_fetched_is_ever_deleted(newcomer):
    theirs = {"tiny-Q4_0.gguf": gguf("tiny-b")}
    newcomer.hub.files |= theirs | {"mmproj-F16.gguf": gguf("tiny-mmproj")}
    newcomer.put_in_hub_cache(REPOSITORY, theirs)
    assert (
        "deletes only what it has pulled"
        in newcomer.cli("models", "remove", REPOSITORY, "-y").stderr
    )
    for quant in ("Q4_0", "Q8_0"):
        newcomer.cli("pull", f"{REPOSITORY}:{quant}").check_returncode()
    assert "could be any of" in newcomer.cli("models", "remove", REPOSITORY, "-y").stderr
    assert "could be any of" in newcomer.cli("run", REPOSITORY, "Hi").stderr
    for quant in ("Q4_0", "Q8_0", "Q4_0"):
        removed = newcomer.cli("models", "remove", f"{REPOSITORY}:{quant}", "-y")
    assert "deletes only what it has pulled" in removed.stderr
    left = [path.name for path in newcomer.cache.rglob("*.gguf") if path.exists()]
    assert sorted(left) == ["mmproj-F16.gguf", "tiny-Q4_0.gguf"]


def test_a_newer_file_replaces_the_one_that_was_pulled(newcomer):
    newcomer.cli("pull", NAME).check_returncode()
    newcomer.hub.commit, newcomer.hub.files["tiny-Q8_0.gguf"] = "d" * 40, gguf("tiny-b")
    newcomer.cli("pull", REPOSITORY).check_returncode()
    assert [path.read_bytes() == gguf("tiny-b") for path in newcomer.cache.glob("*/blobs/*")] == [
        True
    ]


def test_run_works_in_a_pipe_and_leaves_no_server_behind(newcomer):
    def answer(*words, **options):
        run = newcomer.cli("run", REPOSITORY, *words, LLAMA_ARG_TOP_K="1", **options)
        assert run.returncode == 0, run.stderr
        return run.stdout

    assert (
        answer("Sum", "up.", input="A text.\n") == answer("A text.\n\nSum up.") != answer("Sum up.")
    )
    assert len(newcomer.hub.downloads) == 1
    home = str(newcomer.home)
    assert not [
        p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("HOME") == home
    ]
    assert "Use one of: acme/tiny-GGUF:Q8_0" in newcomer.cli("run", "tinny", "Hi").stderr


def test_runs_share_a_server_until_the_last_has_ended(newcomer, threads):
    newcomer.cli("pull", NAME).check_returncode()
    command, env = [sys.executable, "-m", "swapper", "run", NAME], os.environ | newcomer.env
    port = int(env["SWAPPER_URL"].rpartition(":")[2])
    options = {"env": env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(command, **options) as first,
        subprocess.Popen(command, **options) as last,
    ):
        for run in first, last:  # each reads its input once it has a server
            run.stdin.write(b" " * (1 << 20))
            run.stdin.flush()
        assert first.communicate(b"Hi")[0].strip()
        assert last.communicate(b"Hi")[0].strip()
    assert (first.returncode, last.returncode, is_listening(port)) == (0, 0, False)


def test_run_holds_a_conversation_on_a_terminal(serve, newcomer):
    newcomer.cli("pull", NAME).check_returncode()
    swapper, (keyboard, terminal) = newcomer.serve(serve), pty.openpty()
    os.write(keyboard, b'One\n"""Two\nlines"""\n/clear\nOne\n/bye\n')
    command, env = [sys.executable, "-m", "swapper", "run", REPOSITORY], os.environ | newcomer.env
    subprocess.run(
        command, env=env, stdin=terminal, capture_output=True, check=True, timeout=PATIENCE
    )
    requests = swapper.http.get("/api/requests").json()["requests"]
    first, second, third = (r["tokens_reused"] + r["tokens_evaluated"] for r in requests)
    assert (second > first + len("Two\nlines") + 8, third) == (True, first)


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("pul x", "swapper pull"),
        ("ls", "swapper models list"),
        ("models rm x", "swapper models remove"),
    ],
)
def test_a_mistyped_command_suggests_the_right_one(newcomer, words, meant):
    run = newcomer.cli(*words.split())
    assert (run.returncode, f"Did you mean `{meant}`?" in run.stderr) == (2, True)
