"""Commands as text on Windows, and files as it saves them. None of this needs Windows to run."""

import codecs
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swapper.config import reader
from swapper.config.command import split_command
from swapper.config.problems import ConfigError
from swapper.system import shell as own_shell
from swapper.system.windows import shell

SPLITS = {
    "a drive": (
        r"C:\llama\llama-server.exe -m D:/a.gguf",
        [r"C:\llama\llama-server.exe", "-m", "D:/a.gguf"],
    ),
    "a share": (r'\\nas\a.gguf "\\nas\my files\b"', [r"\\nas\a.gguf", r"\\nas\my files\b"]),
    "quotes in a word": (r'a C:\"My Models"\a.gguf', ["a", 'C:"My', r"Models\a.gguf"]),
    "single quotes are text": ("'a b'", ["'a", "b'"]),
    "JSON": (r'"{\"a\": 1}" "{""a"": 1}"', ['{"a": 1}', '{"a": 1}']),
    "a last backslash": (r'"C:\a b\\" c', ["C:\\a b\\", "c"]),
    "a last backslash that escapes": (r'"C:\a b\" c', [r'C:\a b" c']),
    "nothing": ('a "" b\r\n\tc', ["a", "", "b", "c"]),
    "an unclosed quote": ('a "b c', ["a", "b c"]),
    "no shell": ("%A% ^ & $b", ["%A%", "^", "&", "$b"]),
}
words = st.lists(st.text(" \t'\"\\#a:", max_size=6), min_size=1, max_size=4)


@pytest.mark.parametrize(("text", "argv"), SPLITS.values(), ids=SPLITS)
def test_splitting(text, argv):
    assert list(shell.split(text)) == argv


@given(words)
def test_joined_words_come_back_whole(argv):
    assert list(shell.split(shell.join(argv))) == argv
    assert list(shell.split(subprocess.list2cmdline(argv))) == argv
    assert not re.search(r"^#|\\$", shell.join(argv))  # which a config would drop
    assert list(split_command(own_shell.join(["run", *argv]))) == ["run", *argv]


@given(st.lists(st.text(' "\\&|<>^()a', max_size=6), max_size=4))
def test_a_batch_files_arguments_arrive_whole_and_bare_no_operator(argv):
    line = shell.batch_line(r"C:\R&D\a.bat", argv)
    assert list(shell.split(line)) == [r"C:\R&D\a.bat", *argv]
    outside_quotes = "".join(line.split('"')[::2])  # as cmd.exe counts them
    assert not set(outside_quotes) & set("&|<>^()")


def test_a_batch_file_gets_quotes_only_where_they_are_needed_and_no_line_break():
    argv = ["5800", r"C:\m\a.gguf", "a=b", '{"a":1}']
    assert shell.batch_line("a.bat", argv) == r'"a.bat" 5800 C:\m\a.gguf "a=b" "{\"a\":1}"'
    with pytest.raises(OSError, match="line break"):
        shell.batch_line("a.bat", ["a\nb"])


WRAPPED = {
    r'CMD.EXE /d /C "C:\a b\x.exe" -m a': [(r"C:\a b\x.exe", "-m", "a")],
    r'cmd /c "cd /d C:\l && x.exe -m \"a & b\""': [("cd", "/d", r"C:\l"), ("x.exe", "-m", "a & b")],
    """pwsh -NoProfile -Command "cd l; & 'a b.exe' -c 8\"""": [("cd", "l"), ("a b.exe", "-c", "8")],
    "powershell -File a.ps1 5800": [],
    "powershell -File a.ps1 -c 4096": [],
    "x.exe /c y": [],
}


@pytest.mark.parametrize(("text", "commands"), WRAPPED.items())
def test_what_a_shell_is_told_to_run(text, commands):
    assert shell.wrapped_commands(shell.split(text)) == commands


@pytest.mark.parametrize(
    ("text", "paths"),
    [
        (r"C:\a.gguf:0.5,d:/b.gguf:1", [r"C:\a.gguf", "0.5", "d:/b.gguf", "1"]),
        (r"\\?\C:\m:/models:ro", [r"\\?\C:\m", "/models", "ro"]),
        ("https://host/a.gguf", ["https://host/a.gguf"]),
        ("q:8b", ["q", "8b"]),
    ],
)
def test_a_drive_stays_with_its_path(text, paths):
    assert re.findall(f"{shell.PATH_START}[^,:]+", text) == paths


def test_what_is_typed_into_powershell():
    argv = [r"C:\a b\x.exe", "--port", "${PORT}", "-m", r"C:\m\a.gguf", "it's", "0,1", "-x.y", ""]
    typed = r"& 'C:\a b\x.exe' --port '${PORT}' -m C:\m\a.gguf 'it''s' '0,1' '-x.y' ''"
    assert shell.typed(argv) == typed
    assert shell.set_variable("A", "$(b)\u2019") == "$env:A = '$(b)\u2019\u2019'"


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_a_config_as_notepad_and_powershell_save_it(tmp_path, mark, encoding):
    text = (
        "apiKeys: [${env.KEY}]\nmodels:\n  é:\n    cmd: |\n      a \\\n      # b\n      ${PORT}\n"
    )
    (tmp_path / "c.yaml").write_bytes(mark + text.replace("\n", "\r\n").encode(encoding))
    config = reader.load(tmp_path / "c.yaml", {"KEY": "secret"}).config
    assert list(config.api_keys) == ["secret"]
    assert config.models["é"].cmd == ("a", "${PORT}")


@pytest.mark.parametrize("path", [r"C:\Users\a.exe", r"C:\llama\a.exe"])
def test_a_backslash_in_yamls_double_quotes_is_explained(tmp_path, path):
    (tmp_path / "c.yaml").write_text(f'models:\n  a:\n    cmd: "{path}"\n')
    with pytest.raises(ConfigError, match=r"c\.yaml:3: .*single quotes"):
        reader.load(tmp_path / "c.yaml", {})
