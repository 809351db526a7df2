"""Paths as PowerShell and cmd.exe hand them over, with nothing expanded."""

import json
import os
import shutil

import pytest

from tests.support.servers import model_file, run_cli


@pytest.fixture
def folder(tmp_path):
    (made := tmp_path / "My [new] Models").mkdir()
    for name in ("a1", "a2", "b"):
        shutil.copy(model_file("tiny-a"), made / f"{name}.gguf")
    return made


def served(path, **options):
    done = run_cli("config", "check", "--json", path, **options)
    return sorted(json.loads(done.stdout)["models"])


def test_a_folder_that_tab_has_completed_is_served_unless_it_swallows_flags(folder):
    assert served(f'{folder}"') == ["a1", "a2", "b"]
    done = run_cli("config", "check", f'{folder}" --budget 1GiB')
    assert done.returncode == 2
    assert f"Remove the backslash after {folder}." in done.stderr


def test_wildcards_are_expanded(folder):
    assert served(folder / "a*.gguf") == ["a1", "a2"]
    assert served("?.gguf", cwd=folder) == ["b"]
    done = run_cli("config", "check", folder / "c*.gguf")
    assert done.returncode == 2
    assert "nothing matches" in done.stderr


def test_a_tilde_is_the_users_folder_in_a_flag_too(folder):
    env = {**os.environ, "USERPROFILE": str(folder)}
    run_cli("config", "init", folder, "-o", r"~\made.yaml", env=env)
    assert "a1.gguf" in (folder / "made.yaml").read_text(encoding="utf-8")


def test_a_folder_given_as_the_config_is_not_blamed_on_permissions(folder):
    assert "It is a folder" in run_cli("config", "check", "--config", folder).stdout


def test_a_line_continued_as_in_a_batch_file_is_pointed_out(folder):
    config = folder / "swapper.yaml"
    config.write_text("models:\n  a:\n    cmd: |\n      server ^\n      --port ${PORT}\n")
    assert "^ continues a line only in a shell" in run_cli("config", "check", config).stdout
