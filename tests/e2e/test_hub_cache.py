"""Sharing Hugging Face's cache with its own library: revisions, and whose files are whose."""

import json
import threading
from pathlib import Path

import huggingface_hub
import pytest

from swapper.system.hashing import digest
from tests.support.hub import COMMIT, REPOSITORY, sha256
from tests.support.newcomer import NO_CONFIG, gguf
from tests.support.servers import PATIENCE, fake, wait_until

Q8, Q4, PROJECTOR = "tiny-Q8_0.gguf", "tiny-Q4_0.gguf", "mmproj-F16.gguf"
NAME, OTHER_NAME = f"{REPOSITORY}:Q8_0", f"{REPOSITORY}:Q4_0"
NEXT, LAST = "b" * 40, "a" * 40  # so that no order of their names is that of their history
FOLDER = "models--acme--tiny-GGUF"


def version(number):
    """Of every file in the repository."""
    sources = {Q8: "tiny-a", Q4: "tiny-b", PROJECTOR: "tiny-mmproj"}
    return {name: gguf(source, padding=number) for name, source in sources.items()}


def pull(swapper, name):
    """By the server, which spares a command's imports. Returns the error, if there is one."""
    asked = {"model": name, "stream": False}
    return swapper.http.post("/api/pull", json=asked).json().get("error")


def remove(swapper, name):
    """Returns the error, if there is one."""
    reply = swapper.http.delete("/models", params={"model": name})
    return reply.json()["error"]["message"] if reply.is_error else None


def digests_served(swapper, name):
    """Of the weights and the projector. On the older build, vision is a model of its own."""
    entries = swapper.http.get("/models").json()["data"]
    words = [w for e in entries if e["id"] in (name, f"{name}:vision") for w in e["status"]["args"]]
    return {sha256(Path(word).read_bytes()) for word in words if word.endswith(".gguf")}


def digests(files, *names):
    return {sha256(files[name]) for name in names}


def blobs(newcomer):
    """It also checks that the library finds nothing wrong with the cache."""
    assert huggingface_hub.scan_cache_dir(newcomer.cache).warnings == []
    return {path.name for path in newcomer.cache.glob("*/blobs/*")}


def test_each_pulled_model_has_the_weights_and_the_projector_of_its_revision(serve, newcomer):
    old = newcomer.hub.files = version(0)
    new = version(1)
    swapper = newcomer.serve(serve)
    assert [pull(swapper, NAME), pull(swapper, OTHER_NAME)] == [None, None]
    newcomer.hub.publish(NEXT, new)
    assert pull(swapper, NAME) is None
    assert digests_served(swapper, NAME) == digests(new, Q8, PROJECTOR)
    assert digests_served(swapper, OTHER_NAME) == digests(old, Q4, PROJECTOR)
    assert blobs(newcomer) == digests(new, Q8, PROJECTOR) | digests(old, Q4, PROJECTOR)

    assert remove(swapper, NAME) is None  # which empties main's revision
    assert blobs(newcomer) == digests(old, Q4, PROJECTOR)
    assert pull(swapper, OTHER_NAME) is None
    assert blobs(newcomer) == digests_served(swapper, OTHER_NAME) == digests(new, Q4, PROJECTOR)
    assert remove(swapper, OTHER_NAME) is None
    assert not (newcomer.cache / FOLDER).exists()


@pytest.mark.parametrize("as_a_folder", [False, True])
def test_another_programs_models_go_by_revisions_too(newcomer, as_a_folder):
    newcomer.hub.files = version(0)
    for name in (Q8, Q4, PROJECTOR):
        newcomer.hf_download(name)
    newcomer.hub.publish(NEXT, version(1))
    for name in (Q8, PROJECTOR):
        newcomer.hf_download(name)
    newcomer.hf_download(Q8, revision=COMMIT).parent.touch()

    def commits():
        """Of the files in each quantisation's commands."""
        run = newcomer.cli("config", "check", "--json", *[newcomer.cache] * as_a_folder)
        found = {"Q8_0": set(), "Q4_0": set()}
        for name, model in json.loads(run.stdout)["models"].items():
            paths = (Path(word) for word in model["argv"] if word.endswith(".gguf"))
            found["Q8_0" if "Q8_0" in name else "Q4_0"] |= {(p.parent.name, p.name) for p in paths}
        return found

    assert commits() == {
        "Q8_0": {(NEXT, Q8), (NEXT, PROJECTOR)},
        "Q4_0": {(COMMIT, Q4), (COMMIT, PROJECTOR)},
    }
    newcomer.hub.publish(LAST, {Q4: version(2)[Q4]})
    for name in (Q8, Q4):  # Q8_0 is as before, so its revision with the projector is as good
        newcomer.hf_download(name)
    assert commits() == {"Q8_0": {(NEXT, Q8), (NEXT, PROJECTOR)}, "Q4_0": {(LAST, Q4)}}


def test_what_another_program_has_pinned_outlasts_updates_and_removal(serve, newcomer):
    hub = newcomer.hub
    swapper = newcomer.serve(serve)
    pull(swapper, NAME)
    hub.tags["v1"] = COMMIT
    by_tag = newcomer.hf_download(Q8, revision="v1")
    assert 'has pinned its revision as "v1"' in remove(swapper, NAME)

    hub.publish(NEXT, {Q8: version(1)[Q8]})
    assert pull(swapper, NAME) is None
    by_commit = newcomer.hf_download(revision=NEXT) / Q8
    hub.publish(LAST, {Q8: version(2)[Q8]})
    assert pull(swapper, NAME) is None
    assert digests_served(swapper, NAME) == digests(version(2), Q8)
    swapper.wait_for_log(f"Kept {by_commit}, as another program has fetched its revision too")

    hub.publish("e" * 40, {"README.md": b"Changed"})
    newer = newcomer.hf_download(Q8)  # a link to the blob that swapper has fetched
    assert "another program has fetched it too" in remove(swapper, NAME)
    assert newer.exists()
    huggingface_hub.scan_cache_dir(newcomer.cache).delete_revisions("e" * 40).execute()
    assert remove(swapper, NAME) is None
    assert (by_tag.read_bytes(), by_commit.read_bytes()) == (version(0)[Q8], version(1)[Q8])
    assert sha256(version(2)[Q8]) not in blobs(newcomer)


def test_a_file_that_a_config_names_is_kept_even_while_its_swapper_is_stopped(serve, newcomer):
    hub = newcomer.hub
    snapshots = newcomer.cache / FOLDER / "snapshots"
    swapper = newcomer.serve(serve, {"own": fake()})
    pull(swapper, NAME)
    shortcut = newcomer.home / "my model.gguf"
    shortcut.symlink_to(snapshots / COMMIT / Q8)
    own = {"cmd": f"llama-server --port ${{PORT}} -m '{shortcut}' --api-key hush"}
    swapper.write_config({"models": {"own": own}})
    swapper.http.post("/api/reload").raise_for_status()
    assert f'the model "own" in {swapper.config_path} names it' in remove(swapper, NAME)
    hub.publish(NEXT, {Q8: version(1)[Q8]})
    assert pull(swapper, NAME) is None
    swapper.stop()

    # This one has never been served, and its container sees the file under another path.
    command = f"docker run -v {snapshots / NEXT}:/m image -m /m/{Q8} --port ${{PORT}}"
    newcomer.put("swapper.yaml", json.dumps({"models": {"boxed": {"cmd": command}}}).encode())
    hub.publish(LAST, {Q8: version(2)[Q8]})
    assert 'as the model "boxed" in' in newcomer.cli("pull", NAME).stderr
    assert shortcut.read_bytes() == version(0)[Q8]
    assert (snapshots / NEXT / Q8).read_bytes() == version(1)[Q8]
    state = "".join(path.read_text() for path in (newcomer.home / ".local/state").rglob("*.json"))
    assert shortcut.name in state
    assert "hush" not in state

    (newcomer.home / "swapper.yaml").unlink()
    assert newcomer.cli("models", "remove", NAME, "--yes").returncode == 0
    assert blobs(newcomer) == digests(version(0), Q8)
    assert shortcut.exists()


def test_a_served_link_and_a_commands_own_download_are_kept(serve, newcomer):
    newcomer.cli("pull", NAME).check_returncode()
    link = newcomer.home / "models/mine.gguf"
    link.parent.mkdir()
    link.symlink_to(newcomer.cache / FOLDER / "snapshots" / COMMIT / Q8)
    swapper = serve(args=[*NO_CONFIG, link.parent], env=newcomer.env)
    assert f"the served path {link} names it" in remove(swapper, NAME)
    link.unlink()
    newcomer.put("swapper.yaml", b"models: {own: {cmd: 'llama-server -hf %s'}}" % NAME.encode())
    assert 'as the model "own" in' in newcomer.cli("models", "remove", NAME, "--yes").stderr
    assert blobs(newcomer) == digests(version(0), Q8)


def test_a_copy_that_the_library_has_made_is_not_deleted(newcomer):
    halfway = threading.Event()
    killed = threading.Event()
    newcomer.hub.before_piece = lambda n: n == 50 and (halfway.set(), killed.wait(PATIENCE))
    with newcomer.begin("pull", NAME) as first:
        halfway.wait(PATIENCE)
        wait_until(lambda: any(p.stat().st_size for p in newcomer.cache.rglob("*InProgress")))
        first.kill()
    killed.set()
    theirs = newcomer.hf_download(Q8)
    said = newcomer.cli("models", "remove", NAME, "--yes").stdout
    assert theirs.read_bytes() == gguf("tiny-a")
    assert "as another program has fetched it" in said
    assert blobs(newcomer) == digests(version(0), Q8)  # and swapper's unfinished one is gone

    newcomer.hub.files[Q4] = gguf("tiny-b")
    newcomer.cli("pull", OTHER_NAME).check_returncode()
    huggingface_hub.scan_cache_dir(newcomer.cache).delete_revisions(COMMIT).execute()
    theirs = newcomer.hf_download(Q4)  # in the very place of the one that was pulled
    newcomer.cli("models", "remove", OTHER_NAME, "--yes").check_returncode()
    assert theirs.read_bytes() == gguf("tiny-b")


def test_an_update_that_is_no_whole_model_changes_nothing(serve, newcomer):
    good = newcomer.hub.files = version(0)
    swapper = newcomer.serve(serve)
    pull(swapper, NAME)
    newcomer.hub.publish(NEXT, {Q8: good[Q8][:-5000]})
    run = newcomer.cli("pull", NAME)
    assert (run.returncode, run.stdout) == (1, "")
    assert "it is cut short" in run.stderr
    assert blobs(newcomer) == digests(good, Q8, PROJECTOR)

    newcomer.hub.publish(LAST, version(1) | {PROJECTOR: b"<html>"})
    assert f"{PROJECTOR} of {REPOSITORY} can't be served" in pull(swapper, NAME)
    assert newcomer.cli("pull", NAME, HF_HOME=str(newcomer.home / "moved")).returncode == 1
    assert digests_served(swapper, NAME) == digests(good, Q8, PROJECTOR)
    assert (newcomer.cache / FOLDER / "refs/main").read_text() == COMMIT
    assert remove(swapper, NAME) is None
    assert blobs(newcomer) == set()


def write_record(newcomer, name, blobs):
    """As a release did that noted no revisions."""
    folder = str(newcomer.cache / FOLDER)
    record = {"repository": REPOSITORY, "quant": name.partition(":")[2], "folder": folder}
    text = json.dumps(record | {"blobs": sorted(blobs), "version": 1})
    return newcomer.put(f".local/state/swapper/pulled/{digest(name.lower())}.json", text.encode())


def test_records_without_revisions_are_served_updated_and_removed(serve, newcomer):
    old = newcomer.hub.files = version(0)
    new = version(1)
    for name in (Q4, PROJECTOR):
        newcomer.hf_download(name)
    newcomer.hub.publish(NEXT, new)
    for name in (Q8, PROJECTOR):
        newcomer.hf_download(name)
    write_record(newcomer, OTHER_NAME, digests(old, Q4, PROJECTOR))
    write_record(newcomer, NAME, digests(new, Q8, PROJECTOR))
    swapper = newcomer.serve(serve, {"own": fake()})
    assert digests_served(swapper, OTHER_NAME) == digests(old, Q4, PROJECTOR)
    assert digests_served(swapper, NAME) == digests(new, Q8, PROJECTOR)
    assert pull(swapper, OTHER_NAME) is None
    assert blobs(newcomer) == digests(new, Q8, Q4, PROJECTOR)
    assert [remove(swapper, NAME), remove(swapper, OTHER_NAME)] == [None, None]
    assert blobs(newcomer) == set()

    write_record(newcomer, NAME, digests(new, Q8, PROJECTOR))  # of a pull that was then killed
    for name in (Q8, PROJECTOR):
        newcomer.hf_download(name)
    assert remove(swapper, NAME) is None
    assert blobs(newcomer) == digests(new, Q8, PROJECTOR)
