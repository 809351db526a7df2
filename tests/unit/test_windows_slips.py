"""What works at a Windows prompt, but not in `cmd`, is pointed out."""

import pytest

from swapper.system.windows import shell


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("llama-server --port 1 ^\n-m a.gguf ^\n-c 512", "^ continues a line"),
        ("llama-server --port 1 `\n-m a.gguf", "` continues a line"),
        (r"llama-server -m 'D:\My Models\a.gguf'", "Use double quotes"),
        (r"llama-server -m '.\a.gguf'", "Use double quotes"),
        (r"C:\Program Files (x86)\l\s.exe -m a", r'"C:\Program Files (x86)\l\s.exe"'),
        (r"C:\Users\Ann Lee\s.exe --tool bin\t.exe", r'"C:\Users\Ann Lee\s.exe"'),
    ],
)
def test_a_slip_is_named_once(command, told):
    [slip] = shell.slips(shell.split(command))
    assert told in slip


@pytest.mark.parametrize(
    "command",
    [
        "",
        r'"C:\Program Files\l\s.exe" -m "D:\Ann' + "'" + r's\a.gguf" --grammar a^b',
        r"C:\tools\run.exe bin\s.exe",
        r"C:\tools\run .\bin\s.exe",
        r"C:\tools\run D:\bin\s.exe",
        r"C:\tools\run --with bin\s.exe",
        "powershell -Command llama-server `\n-m 'D:\\a.gguf'",
        "wsl llama-server -m './a.gguf'",
    ],
)
def test_a_sound_command_has_none(command):
    assert shell.slips(shell.split(command)) == []
