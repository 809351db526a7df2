"""Folders as llama.cpp's router has them. tests/peers holds these to the real one."""

from pathlib import Path

import pytest

from swapper.service.sources import Source
from tests.support import ggufs


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The config and the notes for a folder with these files."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def read(files):
        for name, data in files.items():
            (tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "m" / name).write_bytes(data)
        return Source(places=[tmp_path / "m"]).read()

    return read


def file_names(model):
    return [Path(word).name for word in model.cmd if word.endswith(".gguf")]


@pytest.mark.parametrize("draft", [ggufs.head, lambda: ggufs.model(2)], ids=["head", "whole"])
def test_a_draft_is_no_model_and_leaves_its_model_the_folders_name(read, draft):
    config, _ = read({"pair/big-Q4_K_M.gguf": ggufs.model(), "pair/mtp-big.gguf": draft()})
    assert list(config.models) == ["big-Q4_K_M"]
    assert file_names(config.find("pair"))[0] == "big-Q4_K_M.gguf"


@pytest.mark.parametrize(
    "projector", [ggufs.projector, lambda: ggufs.projector(768, "mlp")], ids=["new", "LLaVA"]
)
def test_a_lone_model_gets_a_projector_of_any_name(read, projector):
    config, _ = read({"pair/eyes.gguf": ggufs.model(), "pair/mmproj-other.gguf": projector()})
    assert file_names(config.find("pair:vision")) == ["eyes.gguf", "mmproj-other.gguf"]


def test_a_head_that_belongs_to_no_model_is_named(read):
    config, notes = read({"a.gguf": ggufs.model(), "a-MTP.gguf": ggufs.head()})
    assert list(config.models) == ["a"]
    assert any("a-MTP.gguf: it is a draft head" in note for note in notes)
