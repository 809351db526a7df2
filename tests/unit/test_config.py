import re
import textwrap

import pytest

from swapper.config.command import split_script
from swapper.config.problems import ConfigError
from swapper.config.reader import load
from swapper.config.units import GIB, MIB, parse_duration, parse_size
from tests.support.servers import ROOT


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, **environ):
        data = text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
        (tmp_path / "c.yaml").write_bytes(data)
        return load((tmp_path / "c.yaml").relative_to(tmp_path), environ)

    return read


CLEAN = """budget: 24 GB
models:
  a:
    cmd: |
      run --port ${PORT} \\
      -m é.gguf
    ttl: 60
"""
SAVED_AS = {
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "document markers": f"---\n{CLEAN}...\n".encode(),
    "other spellings": CLEAN.replace("24 GB", "24gb").replace("60", '"1m"').encode(),
    "trailing spaces": CLEAN.replace("\n", "  \n").encode(),
}


@pytest.mark.parametrize("data", SAVED_AS.values(), ids=SAVED_AS)
def test_however_it_was_saved_it_means_the_same(read, data):
    config = read(data).config
    assert config == read(CLEAN).config
    assert (config.budget, config.models["a"].ttl) == (24_000_000_000, 60)
    assert config.models["a"].cmd == ("run", "--port", "${PORT}", "-m", "é.gguf")


def test_text_stays_as_written(read):
    config = read("""
        macros: {fa: on, time: 1:30}
        models:
          3.10: {cmd: "run ${PORT} -fa ${fa} ${time}", aliases: [4.10, no], resident: yes}
    """).config
    model = config.models["3.10"]
    assert (model.cmd[2:], model.aliases, model.resident) == (
        ("-fa", "on", "1:30"),
        ("4.10", "no"),
        True,
    )


def test_ports_go_by_the_order_of_ids_and_ttl_is_inherited(read):
    models = read("""
        startPort: 7000
        globalTTL: 30
        models:
          b: {cmd: "run ${PORT}", ttl: 0}
          fixed: {cmd: run, proxy: "http://localhost:9", ttl: -1}
          B: {cmd: "run ${PORT}"}
    """).config.models
    assert {name: (m.port, m.ttl) for name, m in models.items()} == {
        "B": (7000, 30),
        "b": (7001, 0),
        "fixed": (0, 30),
    }


def test_anchors_merges_and_empty_keys(read):
    loaded = read("""
        parked: &base {cmd: "one ${PORT}", ttl: 5}
        again: &base {cmd: "two ${PORT} ${MODEL_ID}", ttl: 5}
        macros:
        models:
          a: {<<: *base, ttl: 6, aliases: }
    """)
    assert (loaded.config.models["a"].cmd, loaded.config.models["a"].ttl) == (
        ("two", "${PORT}", "a"),
        6,
    )


def test_macros_use_earlier_ones_and_models_override_in_place(read):
    config = read(
        """
        apiKeys: [${env.KEY}]
        macros: {ctx: 1024, t: 60, flags: "-c ${ctx} ${MODEL_ID}",
          f: 1.0, g: 010, h: 1000000.0, i: True}
        models:
          a:
            macros: {ctx: 4096}
            ttl: ${t}
            cmd: |
              run ${PORT} ${flags}
              # ${undefined}
              ${f} ${g} ${h} ${i} $HOME ${X:-y}
    """,
        KEY='k"e\\y',
    ).config
    assert tuple(config.api_keys) == ('k"e\\y',)
    assert config.models["a"].ttl == 60
    assert " ".join(config.models["a"].cmd[2:]) == "-c 4096 a 1 8 1e+06 true $HOME ${X:-y}"


def model(*lines):
    return "models:\n  a:\n    cmd: run ${PORT}\n" + "".join(f"    {line}\n" for line in lines)


ERRORS = {
    "ambiguous size": (model("vram: 24"), "c.yaml:4: models.a.vram:", "Write 24GiB"),
    "decimal comma": (model("vram: 1,5GB"), "c.yaml:4: models.a.vram:", "decimals or thousands"),
    "bad duration": (model("ttl: soon"), "c.yaml:4: models.a.ttl:", "like 30s"),
    "env as a map": (model("env: {A: b}"), "c.yaml:4: models.a.env:", "Write a list"),
    "repeated key": (model("cmd: again"), "c.yaml:4: models.a.cmd:", "already on line 3"),
    "unknown macro": (model("name: ${HOME}"), "c.yaml:4: models.a.name:", "${env.HOME}"),
    "unset variable": (model("name: ${env.NOPE}"), "c.yaml:4: models.a.name:", "Set it in"),
    "bad proxy": (model("proxy: localhost:80"), "c.yaml:4: models.a.proxy:", "like http://"),
    "tab": ("models:\n\ta: 1\n", "c.yaml:2:", "not tabs"),
    "no port": ("models:\n  a:\n    cmd: run\n", "c.yaml:3: models.a.cmd:", "--port ${PORT}"),
    "unknown default": (model() + "defaultModel: A\n", "c.yaml:4: defaultModel:", 'mean "a"'),
    "alias twice": (
        model("aliases: [x]") + "  b:\n    cmd: run ${PORT}\n    aliases: [x]\n",
        "c.yaml:7: models.b.aliases:",
        'alias of "a"',
    ),
    "later macro": ("macros: {x: '${y}', y: 1}\n" + model("name: a${x}"), "c.yaml:5:", "Move y up"),
    "Latin-1": (model("name: café").encode("latin-1"), "c.yaml:4:", "Save the file as UTF-8"),
    "no-break space": ("budget: 1G\nttl:\u00a05\n" + model(), "c.yaml:2:", "no-break space"),
    "no such home": ("snapshots: {dir: ~no-one/x}\n", "c.yaml:1: snapshots.dir:", "whole path"),
    "not a map": ("- a\n", "c.yaml:1:", "Start with `models:`"),
}


@pytest.mark.parametrize(("text", "where", "fix"), ERRORS.values(), ids=ERRORS)
def test_an_error_names_the_file_the_line_the_key_and_the_fix(read, text, where, fix):
    with pytest.raises(ConfigError) as raised:
        read(text)
    (error,) = raised.value.errors
    assert error.startswith(where)
    assert fix in error


def test_what_llama_swap_passes_over_is_no_error(read):
    top = "healthCheckTimeout: -1\nupstream: {ignorePaths: ['(?<n>x)\\z']}\n"
    loaded = read(top + model("concurrencyLimit: -1", "env:", "- A=b", "- C"))
    assert (loaded.config.health_check_timeout, loaded.config.models["a"].env) == (
        15,
        (("A", "b"),),
    )
    (warning,) = loaded.report.warnings
    assert warning.startswith("c.yaml:9: models.a.env.1:")


def test_a_typo_is_a_warning_with_the_nearest_key(read):
    (warning,) = read(model("alias: [x]")).report.warnings
    assert warning.startswith("c.yaml:4: models.a.alias:")
    assert 'Did you mean "aliases"' in warning


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_the_examples_are_valid(path):
    class AnyVariable(dict):
        def __contains__(self, name):
            return True

        def __missing__(self, name):
            return "some-value"

    assert load(path, AnyVariable()).report.warnings == []


def test_sizes_and_durations():
    sizes = {
        "22GiB": 22 * GIB,
        "1.5 g": GIB * 3 // 2,
        "600mib": 600 * MIB,
        "2MB": 2_000_000,
        "0": 0,
        "9B": 9,
    }
    assert {text: parse_size(text) for text in sizes} == sizes
    durations = {"90": 90, "1m30s": 90, "7d": 604800, "250ms": 0.25, "2 Hours": 7200}
    assert {text: parse_duration(text) for text in durations} == durations


COMMANDS = {
    "quotes": ("""a 'b c' "d e" f'g'"h" "" """, ["a", "b c", "d e", "fgh", ""]),
    "escapes in double quotes": (r'"\$x \n \" \\"', [r'$x \n " ' + "\\"]),
    "escapes outside": (r"C:\m\a.gguf a\ b", ["C:ma.gguf", "a b"]),
    "comment lines": ("a\n  # b\nc # d", ["a", "c", "#", "d"]),
    "continuations": ("a \\\n  b\\  \nc", ["a", "b", "c"]),
    "unclosed quote": ("a 'b c", ["a", "b c"]),
    "no shell": ("A=b ~ $x | *", ["A=b", "~", "$x", "|", "*"]),
}


@pytest.mark.parametrize(("text", "argv"), COMMANDS.values(), ids=COMMANDS)
def test_command_splitting(text, argv):
    assert list(split_script(text)) == argv


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("{key: k1, model: [a]}", 'Did you mean "models"?'),
        ("{key: k1, models: }", "this is empty"),
        ("{key: k1, role: admin, models: [a]}", "an admin may use every model"),
        ("{key: k1, role: root}", "one of user, admin"),
        ("{key: k1, name: k1}", "names are logged"),
        ("{key: k0}", "listed again"),
        ("{name: ann}", "`key` is missing"),
    ],
)
def test_a_slip_in_a_key_never_grants_more(tmp_path, entry, words):
    (path := tmp_path / "c.yaml").write_text(f"apiKeys: [k0, {entry}]")
    with pytest.raises(ConfigError, match=re.escape(words)):
        load(path)


ORDINARY = {
    "SSH_ASKPASS_REQUIRE": "never",
    "SSH_ASKPASS": "ksshaskpass",
    "SSH_AUTH_SOCK": "/run/user/1000/keyring/ssh",
    "XAUTHORITY": "/run/user/1000/.mutter-Xwaylandauth.ABC123",
    "GOOGLE_APPLICATION_CREDENTIALS": "/etc/google/account.json",
    "SSH_KEY": "~/.ssh/id_ed25519",
    "HF_TOKEN_PATH": "/no-such-disk/token",
    "PASSWORD_STORE_DIR": "/tmp",
    "PROXY_BYPASS": "localhost",
    "AUTH_TYPE": "basic",
    "OS_AUTH_URL": "https://login.example.org:5000/v3",
    "BASIC_AUTH_USER": "admin",
    "API_KEY_HEADER": "X-Api-Key",
    "USE_AUTH": "disabled",
    "MAX_TOKEN": "4096",
}
SECRET = {
    "HF_TOKEN": "hf_aBcD1234",
    "OPENAI_APIKEY": "swordfish",
    "PGPASSWORD": "letmein",
    "SSHPASS": "/tmp/tricky",
    "DB_PASSWORD": "123456",
    "DB_PASSWORD_PROD": "sesame",
    "GPG_PASSPHRASE": "correct horse",
    "LLAMA_API_KEY": "54321",
    "SECRET_KEY_BASE": "abcdef",
    "AWS_SECRET_ACCESS_KEY": "/wJalrXUtnFEMI/K7MDENG+bPxRfiCY",
    "VAULT_SECRET_ID": "lantern",
    "AUTH_HEADER": "Bearer opensesame",
    "TOKEN_URL": "https://ann:hunter2@login.example.org",
}


def test_secrets_are_hidden_and_what_only_has_such_a_name_is_not(read):
    variables = ORDINARY | SECRET
    entries = [f"{name}={value}" for name, value in variables.items()]
    config = read(model(), **variables).config
    assert config.secrets == set(SECRET.values())
    assert config.redact("It never fits: hf_aBcD1234") == "It never fits: [secret]"
    assert read(model(f"env: {entries}")).config.secrets == set(SECRET.values())
    command = "env SSH_ASKPASS_REQUIRE=never MY_TOKEN=sesame run --api-key never2 ${PORT}"
    assert read(f"models: {{a: {{cmd: '{command}'}}}}").config.secrets == {"sesame", "never2"}
    command = "env -u MY_KEY docker run -e HF_TOKEN image -e A_KEY=sesame ${PORT}"
    assert read(f"models: {{a: {{cmd: '{command}'}}}}").config.secrets == {"sesame"}
