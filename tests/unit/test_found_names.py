"""The names of found models, as files come and go. Each `served` is a new start of swapper."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swapper.models import claims, name_book
from swapper.models.claims import Claim, Claimant
from swapper.models.naming import ids_for
from swapper.service.sources import Source
from swapper.system.storage import homes
from tools import tiny_gguf

STORED = "acme/X-GGUF:Q8_0"
HUB = ".cache/huggingface/hub/models--acme--X-GGUF"


@pytest.fixture
def put(tmp_path, monkeypatch):
    """Writes a model in an empty home."""
    monkeypatch.setenv(homes.HOME_VARIABLE, str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    with tiny_gguf.written(tmp_path / "sample", "llama", 1) as out:
        tiny_gguf.add_vocabulary(out)
        tiny_gguf.add_layers(out, [1])

    def put(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(tmp_path / "sample", tmp_path / name)

    return put


def served(*places, is_served=True):
    """The file that each name leads to."""
    source = Source(places=places)
    source.is_served = is_served
    models = source.read()[0].models.values()
    return {name: model.found_at for model in models for name in (model.id, *model.aliases)}


def claimant(path):
    return Claimant(str(path), ids_for(path))


def test_names_are_short_and_do_not_change_when_a_namesake_appears(tmp_path):
    ours = claimant(tmp_path / "acme/X-GGUF/X-Q8_0.gguf")
    theirs = claimant(tmp_path / "zeta/X-GGUF/X-Q8_0.gguf")
    names = claims.grant([ours, theirs], [Claim("X-Q8_0", theirs.owner)], ()).names
    assert (names[theirs.owner][0], names[ours.owner][0]) == ("X-Q8_0", "acme/X-Q8_0")
    three = [claimant(tmp_path / f"{name}.gguf") for name in ("X-Q8_0", "X-UD-Q4_K_XL", "Y.BF16")]
    assert list(claims.grant(three, [], ()).names.values()) == [
        ("X-Q8_0", "x", "x-q8_0"),
        ("X-UD-Q4_K_XL", "x-ud-q4_k_xl"),
        ("Y.BF16", "y", "y.bf16"),
    ]


STEMS = ("x", "X", "X-Q8_0", "model", "a")
FILES = [str(Path("/m", folder, f"{stem}.gguf")) for folder in ("a", "b", "b/a") for stem in STEMS]


@given(st.lists(st.lists(st.sampled_from(FILES), unique=True), max_size=6))
def test_whatever_comes_and_goes_no_name_moves_and_each_file_keeps_its_own(scans):
    known = []
    owners = {}
    for files in scans:
        grants = claims.grant([claimant(Path(file)) for file in files], known, FILES)
        known = grants.claims
        for file in files:
            assert all(owners.setdefault(name, file) == file for name in grants.names[file])
            assert set(grants.names[file]) == {name for name in owners if owners[name] == file}


def test_a_new_file_takes_no_alias_and_a_deleted_one_leaves_none(put, tmp_path):
    folder = tmp_path / "m"
    first = put("m/lone/Chat-Q4_0.gguf")
    before = served(folder)
    assert before["chat"] == before["lone"] == first
    put("m/chat.gguf")
    put("m/lone.gguf")
    put("m/Chat-Q8_0.gguf")
    assert served(folder).items() >= before.items()
    first.unlink()
    assert served(folder).keys().isdisjoint(before)
    assert name_book.free_if_lost("chat")
    assert served(folder)["chat"] == folder / "chat.gguf"
    assert served(folder)["m/chat"] == folder / "chat.gguf"
    assert not name_book.free_if_lost("chat")


def test_a_file_that_is_moved_or_written_anew_keeps_its_name(put, tmp_path):
    folder = tmp_path / "m"
    put("m/chat.gguf")
    served(folder)
    put("m/tuned/chat.gguf")
    assert served(folder)["chat"] == put("m/chat.gguf")
    assert served(folder)["chat"] == folder / "chat.gguf"
    (folder / "base").mkdir()
    (folder / "chat.gguf").rename(folder / "base/chat.gguf")
    assert served(folder)["chat"] == folder / "base/chat.gguf"


@pytest.mark.parametrize("move", [Path.rename, shutil.copytree], ids=["renamed", "to another disk"])
@pytest.mark.parametrize("pattern", ["", "*", "*/*.gguf"])
def test_names_follow_a_folder_that_is_moved(put, tmp_path, move, pattern):
    def places(name):
        return sorted((tmp_path / name).glob(pattern)) if pattern else [tmp_path / name]

    def names_in(name):
        files = served(*places(name)).items()
        return {name: file.parent.name for name, file in files}

    def move_folder(old, new):
        move(tmp_path / old, tmp_path / new)
        shutil.rmtree(tmp_path / old, ignore_errors=True)

    put("m/old/chat.gguf")
    names_in("m")
    put("m/new/chat.gguf")
    before = names_in("m")
    assert before["chat"] == "old"
    (tmp_path / "m/old/chat.gguf").touch()
    move_folder("m", "n")
    assert names_in("n") == before
    move_folder("n", "m")
    assert names_in("m") == before
    assert Source(places=places("m")).read()[0].unusable == {}
    shutil.rmtree(tmp_path / "m/old")
    move_folder("m", "o")
    assert "chat" not in names_in("o")


def test_a_name_that_a_file_got_elsewhere_comes_back_with_it(put, tmp_path):
    first = put("m/chat.gguf")
    tuned = put("m/tuned/chat.gguf")
    served(first)
    served(tmp_path / "m")
    moved = (tmp_path / "m").rename(tmp_path / "n")
    served(moved)
    (moved / "chat.gguf").unlink()
    assert name_book.free_if_lost("chat")
    assert served(moved)["chat"] == moved / "tuned/chat.gguf"
    assert served(moved.rename(tmp_path / "m"))["chat"] == tuned


def test_names_go_with_the_paths_that_are_served(put, tmp_path):
    base = put("m/base/chat.gguf")
    tuned = put("m/tuned/chat.gguf")
    assert served(tuned, is_served=False)["chat"] == tuned
    assert not (tmp_path / "state/swapper/model-names.json").exists()
    assert served(base)["chat"] == base
    assert served(tuned, base)["chat"] == base
    base.unlink()
    assert "chat" not in served(tuned)  # as a shell makes of m/*/*.gguf
    other = put("other/chat.gguf")
    assert served(other.parent)["chat"] == other
    assert "chat" not in served(tmp_path / "m")


def test_a_name_stays_with_its_store(put, tmp_path):
    studio = put(".lmstudio/models/acme/X-GGUF/X-Q8_0.gguf")
    assert served()[STORED] == studio
    hub = put(f"{HUB}/snapshots/a/X-Q8_0.gguf")
    assert set(served().values()) == {studio}
    studio.write_bytes(studio.read_bytes()[:-100])
    assert STORED not in served()
    studio.unlink()
    assert served() == {f"{STORED}-2": hub}


def test_a_repositorys_name_stays_with_its_quantisation(put):
    first = put(".lmstudio/models/acme/X-GGUF/X-Q8_0.gguf")
    assert served()["acme/X-GGUF"] == first
    put(".lmstudio/models/acme/X-GGUF/X-Q2_K.gguf")
    first.unlink()
    assert "acme/X-GGUF" not in served()


def test_a_name_stays_with_its_ollama_store(put, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setattr("swapper.models.stores._OLLAMA_SERVICE", [tmp_path / "service"])

    def put_in(root):
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'0' * 64}"}
        manifest = put(f"{root}/manifests/registry.ollama.ai/library/m/latest")
        manifest.write_text(json.dumps({"layers": [layer]}))
        return put(f"{root}/blobs/sha256-{'0' * 64}")

    theirs = put_in("service")
    assert served()["m"] == theirs
    put_in(".ollama/models")
    assert served()["m"] == served()["m:latest"] == theirs
    theirs.unlink()
    assert served().keys().isdisjoint(["m", "m:latest"])


@pytest.mark.parametrize("as_a_folder", [False, True])
def test_a_name_leaves_its_revision_only_for_main(put, tmp_path, as_a_folder):
    places = [tmp_path / HUB] if as_a_folder else []
    name = "X-Q8_0" if as_a_folder else STORED
    first = put(f"{HUB}/snapshots/m/X-Q8_0.gguf")
    assert served(*places)[name] == first
    pinned = put(f"{HUB}/snapshots/a/X-Q8_0.gguf")
    put(f"{HUB}/refs/v1").write_text("a")
    assert served(*places)[name] == first
    first.unlink()
    assert served(*places) == {}
    update = put(f"{HUB}/snapshots/z/X-Q8_0.gguf")
    put(f"{HUB}/refs/main").write_text("z")
    pinned.parent.touch()
    assert served(*places)[name] == update


def test_names_in_the_book_stay_whatever_their_files_would_be_called_now(put, tmp_path):
    studio = ".lmstudio/models/acme"
    put(f"{studio}/Both/b-Q4_0.gguf")
    put(f"{studio}/Both/b-Q4_0-00002-of-00002.gguf")
    put(f"{studio}/Hidden/h-mtp-kl-Q4_0.gguf")
    put("m/chat/other.gguf")
    in_stores = {
        "acme/Both:Q4_0": put(f"{studio}/Both/b-Q4_0-00001-of-00002.gguf"),
        "acme/X:x-UD-IQ2_XXS": put(f"{studio}/X/x-UD-IQ2_XXS.gguf"),
        "acme/Hidden": put(f"{studio}/Hidden/h-Q8_0.gguf"),
    }
    in_the_folder = {"chat": put("m/deep/chat.gguf"), "mtp-other": put("m/chat/mtp-other.gguf")}
    book = [{"name": n, "owner": str(file)} for n, file in (in_stores | in_the_folder).items()]
    put("state/swapper/model-names.json").write_text(json.dumps({"version": 1, "claims": book}))
    for _ in range(2):
        assert served().items() > in_stores.items()
        assert served(tmp_path / "m").items() > in_the_folder.items()
    assert [name for name in Source().read()[0].models if "Hidden" not in name] == [*in_stores][:2]
