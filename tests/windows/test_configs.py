"""llama-swap's Windows configs, with the real llama-server.exe and cmd.exe."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from swapper.config import reader
from swapper.config.command import split_command
from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.engines.launch import Setup
from swapper.engines.llama import flags
from swapper.engines.llama.command import identity, program, resolve
from swapper.system import programs
from tests.support.servers import assistant, is_running, model_file, run_cli, user

STORY = "Once upon a time there was a small machine with room for one model. " * 8
IMAGE = "ghcr.io/ggml-org/llama.cpp:server"


def model(command, **keys):
    return Model(cmd=split_command(command), **keys)


def batch(path, *lines):
    path.write_text("\n".join(["@echo off", *lines, ""]))
    return path


@pytest.fixture
def folder(tmp_path):
    """It holds a.gguf, and its name would break a command that didn't quote it."""
    (made := tmp_path / "R&D (my) models").mkdir()
    shutil.copy(model_file("tiny-a"), made / "a.gguf")
    return made


def test_each_kind_of_command_is_swapped_with_its_cache_and_stopped(serve, folder):
    server = programs.find("llama-server")
    (home := folder / "José").mkdir()
    rest = f'--port ${{PORT}} -m "{shutil.copy(folder / "a.gguf", home)}" -t 1 -c 2048'
    batch(folder / "start.bat", "llama-server %*")
    batch(folder / "llama-server-gpu.cmd", f'"{server}" %*')
    batch(folder / "stop.bat", "taskkill /f /pid %1", 'echo %ERRORLEVEL% > "%~dp0stopped"')
    models = {
        "exe": {"cmd": f'"{server.upper()}" {rest}', "cmdStop": rf'"{folder}\stop" ${{PID}}'},
        "bat": {
            "cmd": rf'"{folder}\start.bat" {rest} --alias "a & b"',
            "cmdStop": "taskkill /f /t /pid ${PID}",
        },
        "on-path": {
            "cmd": f"llama-server-gpu {rest}",
            "env": [f"Path={folder};{os.environ['PATH']}"],
        },
        "cmd": {"cmd": f"cmd /c llama-server.exe {rest}", "cmdStop": "taskkill /f /pid ${PID}"},
    }
    swapper = serve(models, unloadTimeout=1, snapshots={"dir": str(home)})
    turns = {}
    earlier = []
    for name in models:
        turns[name] = [user(STORY), assistant(swapper.chat(name, STORY).text), user("Go on.")]
        assert not any(map(is_running, earlier)), name
        earlier = [p for p in swapper.descendants() if flags.server_at(tuple(p.cmdline()))[0] == 0]
        assert len(earlier) == 1, name
        assert (earlier[0].cmdline()[-1] == "a & b") == (name == "bat")
    assert (folder / "stopped").read_text().strip() == "0"
    for name, turn in turns.items():
        reply = swapper.chat(name, turn)
        assert (reply.cache, reply.reused > len(STORY)) == ("restored", True), name


def test_a_batch_files_arguments_stay_text(folder):
    """Wine's cmd.exe expands a line more than once, so it can't show that a % stays too."""
    (folder / "show.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    script = batch(folder / "show.bat", f'"{sys.executable}" "%~dp0show.py" %*')
    words = ["a&echo b", 'a"&echo b', "a|b<c>d", "^!OS!", '{"a": "b c"}', "", "C:\\a b\\", "a=b;c"]
    argv, env = programs.startable([str(script), *words], os.environ)
    run = subprocess.run(argv, env=env, input=b"", capture_output=True, check=True)
    assert json.loads(run.stdout) == words


def test_where_a_program_is_found(folder, monkeypatch):
    monkeypatch.chdir(folder)
    script = batch(folder / "start.bat")
    (folder / "start.ps1").touch()
    for name in (r".\start", "./START.BAT", rf"..\{folder.name}\start", str(folder / "start")):
        assert script.samefile(programs.find(name))
    assert programs.startable([r".\start.ps1", "a b"], {})[0][1:] == [
        *("-NoProfile", "-File", str(folder / "start.ps1"), "a b")
    ]
    assert programs.find_as_shell("start", {}, str(folder)) == str(script)
    assert r"Write .\start.bat" in engine_for(model("start.bat")).obstacle()
    assert ".exe, .bat" in engine_for(model(r".\a.gguf")).obstacle()
    assert "winget" in engine_for(model(r"Q:\llama-server.exe")).obstacle()


def test_a_script_is_never_asked_for_its_help(folder):
    script = batch(folder / "llama-server.bat", 'echo 1 > "%~dp0started"')
    assert program.inspect(Model(cmd=(str(script),))).options is None
    assert not (folder / "started").exists()


def test_llama_cpps_own_settings_are_read_where_it_reads_them(tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("[*]\nctx-size = 777\n")
    command = program.inspect(model("llama-server", env=(("APPDATA", str(tmp_path)),)))
    assert command.number(flags.CONTEXT) == 777


@pytest.mark.parametrize(
    "command",
    [
        r'C:\l\Llama-Server.EXE -m "{}"',
        r'cmd.exe /c "cd /d C:\l && llama-server.exe -m \"{}\""',
        "powershell -NoProfile -Command \"& 'C:\\l l\\llama-server.exe' -m '{}'\"",
    ],
)
def test_a_model_is_sized_before_its_first_load(folder, command):
    seen = flags.Flags.of(model(command.format(folder / "a.gguf")))
    assert (seen.runs_llama_here, seen.value(flags.MODEL)) == (True, str(folder / "a.gguf"))


def test_a_path_in_a_list_keeps_its_drive(folder):
    file = folder / "a.gguf"
    assert identity.files_in([f"b.gguf:1,{file}:0.5"]) == [file]
    engine = engine_for(model(f'llama-server --lora-scaled "{file}:0.5"'))
    assert any("at every colon" in warning for warning in engine.warnings(snapshots=True))


def test_a_containers_volumes_have_drives(folder):
    run = model(f'docker.exe run -v "{folder}:/models:ro" {IMAGE} -m /models/a.gguf')
    assert resolve.server_of(run).value(flags.MODEL) == str(folder / "a.gguf")
    setup = Setup(5800, Path(r"C:\my cache"), snapshots=True)
    assert r"C:\my cache:/swapper-slots:z" in engine_for(run).plan(setup).launch.command.argv


def test_what_a_wrapper_starts_is_told(folder):
    (folder / "up.ps1").write_text("# start it\ndocker.exe compose up\n", "utf-16")
    batch(folder / "up.bat", "REM no docker here", r"C:\docker\llama-server.exe")
    assert engine_for(model(rf'powershell -File "{folder}\up.ps1"')).may_be_in_container()
    assert not engine_for(model(rf'cmd /c "{folder}\up.bat" 1')).may_be_in_container()
    assert "WSL" in engine_for(model("wsl.exe -e llama-server")).why_no_snapshots()
    for other in (r"C:\p\Python.exe C:\ComfyUI\main.py", r"cmd /c C:\o\ollama.exe serve"):
        assert engine_for(model(other)).why_no_snapshots() == "its server can't save slots"


def test_what_config_init_writes_is_read_back(folder):
    written = folder / "my config.yaml"
    run = run_cli("config", "init", folder, "--output", written)
    assert f"swapper serve --config '{written}'" in run.stdout
    (found,) = reader.load(written).config.models.values()
    assert found.cmd[:5] == ("llama-server", "--port", "${PORT}", "-m", str(folder / "a.gguf"))
    run = run_cli("connect", "claude-code", "--config", written, "--url", "http://127.0.0.1:1")
    assert f"$env:ANTHROPIC_MODEL = '{found.id}'\n" in run.stdout
