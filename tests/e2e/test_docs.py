"""The manual's links, configs and commands, held to the product."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from swapper.cli.main import parse
from swapper.config.decoding import keys_of
from swapper.config.reader import load
from swapper.config.sections import ApiKey, Limits, Snapshots
from swapper.config.types import Config, Model
from swapper.errors import STATUS
from tests.support.hub import REPOSITORY
from tests.support.newcomer import archive, engine_script, gguf
from tests.support.servers import MODELS, PATIENCE, ROOT, llama

PAGES = {path.name: path for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
ASKS_THE_SERVER = re.compile(r"curl |swapper (status|logs|models|sessions|pause|resume|config re)")


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)
    return [(language, text) for language, text in found if language in languages]


def commands(page):
    text = "".join(text for _, text in blocks(page, "sh")).replace("\\\n", "")
    return [line.partition("  #")[0].strip() for line in text.splitlines()]


def links(page):
    """The file and the anchor of each link within the repository."""
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text())


def configs(page):
    """Without those of clients.md, which are other programs'."""
    return [] if page == "clients.md" else [text for _, text in blocks(page, "yaml")]


def arguments(page):
    """Of each `swapper` command."""
    found = (re.search(r"(?:^|\| |bin/)swapper ([^>|]*)", command) for command in commands(page))
    return [shlex.split(match[1]) for match in found if match]


def pages_with(find):
    """Raises if there are few, as `find` has then stopped working."""
    pages = sorted(filter(find, PAGES))
    assert len(pages) > 5, f"only {pages} have {find.__name__}"
    return pages


def shell(command, folder, env):
    env = {**os.environ, **env, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = command.replace("curl ", "curl --fail-with-body --noproxy '*' ")
    command = command.replace("http://127.0.0.1:8080", env["SWAPPER_URL"])
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": PATIENCE}
    done = subprocess.run(["sh", "-c", command], cwd=folder, env=env, text=True, **options)
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout


@pytest.mark.parametrize("page", pages_with(links))
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", pages_with(configs))
def test_configs_are_valid_beside_some_models(page, tmp_path):
    models = {name: llama() for name in ("architect", "editor", "embedder", "reranker")}
    for text in configs(page):
        config = yaml.safe_load(text)
        own = config.get("models", {})
        config["models"] = models | {name: llama() | keys for name, keys in own.items()}
        (path := tmp_path / "swapper.yaml").write_text(yaml.safe_dump(config))
        variables = {name: f"the-long-value-of-{name}" for name in re.findall(r"env\.(\w+)", text)}
        assert "doesn't know" not in str(load(path, variables).report.warnings)


@pytest.mark.parametrize("page", pages_with(arguments))
def test_commands_have_such_arguments(page):
    for words in arguments(page):
        assert parse(words).runs


def test_commands_that_ask_the_server_work(serve, tmp_path):
    keys = [{"key": "my-key", "role": "admin"}, {"key": "anns-key", "name": "ann"}]
    config = {"budget": "2GiB", "profiles": {"frugal": {"pins": {"architect": "editor"}}}}
    models = {name: llama(flags="-n 8") for name in ("architect", "editor")}
    swapper = serve(models, key="my-key", apiKeys=keys, **config)
    env = swapper.env | {"SWAPPER_URL": swapper.url, "SWAPPER_API_KEY": "my-key"}
    pages = sorted(PAGES.keys() - {"getting-started.md"})
    asked = [
        command for page in pages for command in commands(page) if ASKS_THE_SERVER.match(command)
    ]
    assert len(asked) > 10
    for command in asked:
        shell(command.replace("curl ", "curl -H 'x-api-key: my-key' "), swapper.folder, env)


def test_the_other_commands_work_in_a_new_interpreter(serve, newcomer):
    """Elsewhere they run as forks, which have all of swapper imported."""
    swapper = newcomer.serve(serve, {"a": llama()})
    for command, expected in {
        f"pull {REPOSITORY}:Q8_0": "is ready",
        f"models remove {REPOSITORY} --yes": REPOSITORY,
        "models unload --all": "Every model is unloaded",
        "connect codex": swapper.url,
        f"config init {MODELS}": "tiny-a.gguf",
        "config schema": (ROOT / "configs/swapper.schema.json").read_text(),
    }.items():
        assert expected in shell(f"swapper {command}", newcomer.home, newcomer.env)


def test_getting_started_leads_to_a_cached_turn_and_then_leaves_nothing(newcomer, serve):
    newcomer.hub.files["tiny-Q4_0.gguf"] = gguf("tiny-b")
    build = archive("llama-b100", {"llama-server": engine_script()})
    newcomer.hub.assets = {f"llama-b100-bin-ubuntu-{cpu}.tar.gz": build for cpu in ("x64", "arm64")}
    said, config = {}, None
    for language, text in blocks("getting-started.md", "sh", "yaml"):
        text = text.replace("ggml-org/gemma-3-1b-it-GGUF:Q8_0", f"{REPOSITORY}:Q8_0")
        text = text.replace("ggml-org/Qwen3-0.6B-GGUF:Q8_0", f"{REPOSITORY}:Q4_0")
        if language == "yaml":
            config = yaml.safe_load(text)
        elif text == "swapper serve\n":
            swapper = newcomer.serve(serve, **config)
        else:
            if "models remove" in text:
                swapper.stop()
            lines = [line for line in text.splitlines() if not line.startswith("pipx")]
            said |= {line: shell(line, newcomer.home, newcomer.env) for line in lines}
    assert said["swapper logs"].count("needs its place") == 2
    assert re.search(r" 1 evaluated, \d+ generated; cache restored\n$", said["swapper logs"])
    left = [path for path in newcomer.home.rglob("*") if path.is_symlink() or path.is_file()]
    assert [path for path in left if path.suffix != ".lock" or path.stat().st_size] == []


def test_every_key_and_error_is_in_the_manual():
    manual = "".join(path.read_text() for path in PAGES.values())
    keys = [key for kind in (Config, Model, Limits, Snapshots, ApiKey) for key in keys_of(kind)]
    assert [name for name in (*keys, *STATUS) if not re.search(rf"[`{{ ]{name}[`:.]", manual)] == []
