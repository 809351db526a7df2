"""From the words of a command line to its arguments, and what a mistake is told."""

from pathlib import Path

import pytest

from swapper.cli.main import parse

READ = {
    "list --json": {"runs": "models:list_models", "json": True},
    "ps -w": {"runs": "status:show_status", "watch": True},
    "stop a": {"runs": "models:unload_model", "name": "a"},
    "rm a --yes b": {"runs": "removing:run", "names": ["a", "b"], "yes": True},
    "sessions forget a --key ann b": {"ids": ["a", "b"]},
    "models load a --context 64k": {"context": 65536},
    "models load a --context 32,768": {"context": 32768},
    "models load a --context 128": {"context": 128},
    "usage --since 1.5h": {"since": "1.5h"},
    "serve --log-format JSON": {"log_format": "json"},
    "serve --listen http://127.0.0.1:9000/": {"listen": "127.0.0.1:9000"},
    "serve --port 9000": {"listen": "127.0.0.1:9000"},
    "serve --host ::1 --port 0": {"listen": "[::1]:0"},
    "serve --host 0.0.0.0": {"listen": "0.0.0.0:8080"},
    "service install --port 9000": {"listen": "127.0.0.1:9000"},
    "logs -n 5 a": {"lines": 5, "name": "a"},
    "logs --tail=0 -f": {"lines": 0, "follow": True},
    "requests -n 3": {"last": 3},
    "run a --system S why -- -config -x": {"system": "S", "prompt": ["why", "-config", "-x"]},
    "--url U status": {"runs": "status:show_status", "url": "U"},
    "--config c.yaml models list": {"runs": "models:list_models", "config": Path("c.yaml")},
    "--config c.yaml serve": {"paths": [], "as_llama_swap": False},
    "-validate -config c.yaml": {"runs": "config_commands:validate", "config": Path("c.yaml")},
    "-validate=false -watch-config=T": {"runs": "serve:run", "watch_config": True},
}
# These were read in the same way before commands could follow flags.
STILL_SERVE = {
    "--listen :80 models": {"paths": [Path("models")]},
    "-config-dir config": {"config_dir": Path("config"), "listen": None},
}
TOLD = {
    "status --jsn": ["usage: swapper status ", "Did you mean `--json`?"],
    "models load a --ctx 1": ["usage: swapper models load ", "arguments: --ctx"],
    "models --json": ["usage: swapper models "],
    "stop a b": ["usage: swapper stop ", "arguments: b"],
    "-config c.yaml -wach-config": ["usage: swapper serve ", "Did you mean `--watch-config`?"],
    "--verison": ["COMMAND ...", "Did you mean `--version`?"],
    "uninstall": ["`swapper service uninstall`", "Removing it"],
    "engine uninstall": ["To remove it, delete ", str(Path("swapper/engine"))],
    "upgrade": ["`swapper pull NAME` updates a model"],
    "unpause": ["Did you mean `swapper resume`?"],
    "load": ["Did you mean `swapper models load`?"],
    "models reload": ["Did you mean `swapper config reload`?"],
    "models download": ["Did you mean `swapper pull`?"],
    "models upload": ["uploads no models"],
    "show a": ["Did you mean `swapper models show`?"],
    "sessions rm": ["Did you mean `swapper sessions forget`?"],
    "models shwo": ["Did you mean `swapper models show`?"],
    "engine x\x1b[2J": ['there is no "x\\x1b[2J". Use one of: install.'],
    "completion tcsh": ["Use one of: bash, zsh, fish, powershell."],
    "models load a --context 0": ["like 32768 or 32k"],
    "run": ["required: NAME\n"],
    "history": ["Did you mean `swapper usage`?"],
    "usage --since 7": ["has no unit"],
    "usage --since 2026-31-03": ["is not a date"],
    "usage --since 2999-01-01": ["is in the future"],
    "logs -n -1": ["is not a count"],
    "serve --port 65536": ["is not a port"],
    "serve --port 1 --listen :2": ["leave out --host and --port"],
    "serve --host a:1": ["use --listen"],
    "-config c.yaml -listen-tailcat key": ["no Tailcat tunnel. Remove the flag"],
    "serve --listen-tailcat=key": ["no Tailcat tunnel. Remove the flag"],
}


@pytest.fixture(autouse=True)
def beside_a_folder_called_models(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("line", "expected"), (READ | STILL_SERVE).items())
def test_what_is_read(line, expected):
    args = vars(parse(line.split()))
    assert {name: args[name] for name in expected} == expected


def test_a_prompt_after_a_flag_may_begin_with_a_dash():
    assert parse(["run", "a", "--yes", "- one item"]).prompt == ["- one item"]


@pytest.mark.parametrize(("line", "expected"), TOLD.items())
def test_what_a_mistake_is_told(line, expected, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        parse(line.split())
    said = capsys.readouterr().err
    assert [words for words in expected if words not in said] == [], said
