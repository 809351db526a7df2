"""llama.cpp's real router and swapper, with the same folder, cache and presets.

Each comparison gives a set of differences, which must be exactly those that are allowed.
"""

import contextlib
import itertools
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from swapper.config.problems import ConfigError
from swapper.engines.llama.command.program import options_of
from swapper.models import presets
from swapper.service.sources import Source
from tests.peers import router_cases as cases
from tests.support.builds import NEW
from tests.support.servers import MODELS, ROOT, Bare, Swapper, free_port, wait_until

ALLOWED = {case for allowed in cases.ALLOWED for case in allowed.cases}
MODEL_LINE = f"model = {MODELS / 'tiny-a.gguf'}"
COMPANIONS = {"projector": "--mmproj", "draft": "--model-draft"}
# Each of the two gives these to its servers by itself.
PLUMBING = ["--host", "--port", "--alias", "--log-colors"]
# Their heads have no weights, so only their commands are compared.
NOT_RUN = ["headed", "flashed", "wrong-head", "wrong-projector"]


@pytest.fixture(scope="module")
def options():
    return options_of([str(NEW)], os.environ)


def settings_of(args, options):
    """What a command comes to, however it is spelled: each option's values, or a switch's sense."""
    settings = {}
    words = list(args[1:])
    while words:
        flag = words.pop(0)
        option = options[flag]
        values = [words.pop(0) for _ in range(option.values)]
        earlier = settings.get(option.name, []) if "bias" in flag else []  # these add up
        settings[option.name] = earlier + values or not flag.startswith("--no-")
    for flag in PLUMBING:
        settings.pop(options[flag].name, None)
    return settings


def by_name(entries):
    return {name: entry for entry in entries for name in (entry["id"], *entry["aliases"])}


def listing(server):
    return server.http.get("/models").raise_for_status().json()["data"]


@contextlib.contextmanager
def router(*args, cache):
    """None if it refuses to start."""
    nowhere = f"http://127.0.0.1:{free_port()}/"
    env = {"LLAMA_CACHE": str(cache), "LLAMA_ARG_OFFLINE": "1", "MODEL_ENDPOINT": nowhere}
    env["LLAMA_ARG_THREADS"] = "1"
    server = Bare(f"{NEW} --port ${{PORT}} {shlex.join(map(str, args))}", env)

    def has_started_or_ended():
        with contextlib.suppress(AssertionError):
            return server.health() == 200
        return True

    try:
        wait_until(has_started_or_ended)
        yield server if server.process.poll() is None else None
    finally:
        server.stop()


def lay_out(home):
    for name, content in cases.folder().items():
        path = home / "models" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, cases.Link):
            path.symlink_to(home / "models" / content.target)
        else:
            path.write_bytes(content)
    # The router takes the last that the file system lists, which must not be swapper's choice.
    several = home / "models/projectors"
    for number in itertools.count():
        if "F16" not in list(several.glob("mmproj*"))[-1].name:
            break
        shutil.copy(several / "mmproj-F16.gguf", several / f"mmproj-Q8_{number + 1}.gguf")
    for repository, files in cases.cache().items():
        folder = home / "cache" / f"models--{repository.replace('/', '--')}"
        written = {f"snapshots/{cases.COMMIT}/{name}": data for name, data in files.items()}
        for name, data in (written | {"refs/main": cases.COMMIT.encode()}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    (home / "models.ini").write_text(cases.PRESETS.format(models=home / "models"))


def behaviour(server, name):
    """What a client finds behind a name. None if the model does not load."""
    if server.http.post("/tokenize", json={"model": name, "content": "a"}).status_code != 200:
        return None
    props = server.http.get("/props", params={"model": name}).raise_for_status().json()
    embedding = server.http.post("/v1/embeddings", json={"model": name, "input": "Hi"})
    settings = props["default_generation_settings"]
    found = {
        "model": Path(props["model_path"]).resolve(),
        "vision": props["modalities"]["vision"],
        "routes": embedding.is_success,
        "sampling": settings["params"],
    }
    if not embedding.is_success:
        found["answer"] = server.chat(name, seed=1).text
    server.http.post("/models/unload", json={"model": name}).raise_for_status()
    return found


def command_differences(name, theirs, ours, options):
    theirs, ours = (settings_of(entry["status"]["args"], options) for entry in (theirs, ours))
    found = set()
    is_cached = theirs.pop("--hf-repo", None)  # then only its server knows its files
    for facet, flag in ({"model": "--model"} | COMPANIONS).items():
        paths = (settings.pop(options[flag].name, []) for settings in (theirs, ours))
        one, other = ([Path(path).resolve() for path in side] for side in paths)
        if one != other and not is_cached:
            found.add((name, facet))
    if "--ctx-size" not in theirs and ours.pop("--ctx-size", None):
        found.add(("found models", "context"))
    if theirs != ours:
        found.add((name, "settings"))
    return found


def origin_of(entry, home):
    """The repository, or the file or folder in --models-dir, that a model of swapper's is from."""
    args = entry["status"]["args"]
    path = Path(next(word for word in args if word.endswith(".gguf"))).relative_to(home)
    return path.parts[1].removeprefix("models--").replace("--", "/")


@pytest.mark.timeout(300)  # it loads each of thirty models twice
def test_folders_the_cache_and_their_sections(tmp_path, options):
    lay_out(tmp_path)
    folder, ini = tmp_path / "models", tmp_path / "models.ini"
    args = ["serve", folder, "--config", ini, "--listen", "127.0.0.1:0"]
    env = {"LLAMA_CACHE": str(tmp_path / "cache"), "LLAMA_ARG_THREADS": "1"}
    with (
        contextlib.closing(Swapper(tmp_path / "swapper", {}, args=args, env=env)) as swapper,
        router("--models-dir", folder, "--models-preset", ini, cache=tmp_path / "cache") as real,
    ):
        theirs, ours = by_name(listing(real)), by_name(listing(swapper))
        found = {(name, "name") for name in theirs if name not in ours}
        reached = {ours[name]["id"] for name in theirs if name in ours}
        extra = (entry for entry in ours.values() if entry["id"] not in reached)
        found |= {(origin_of(entry, tmp_path), "extra") for entry in extra}
        for name in (name for name in theirs if name in ours):
            found |= command_differences(name, theirs[name], ours[name], options)
            if theirs[name]["id"] != ours[name]["id"]:
                found.add((name, "id"))
            if name not in NOT_RUN:
                there, here = behaviour(real, name), behaviour(swapper, name)
                assert there, f"{name} does not load in the router"
                assert here, f"{name} does not load in swapper:\n{swapper.log[-2000:]}"
                shared = there.keys() & here.keys()
                found |= {(name, facet) for facet in shared if there[facet] != here[facet]}
        for name in ("style", "half", "parts-00002-of-00002", "wrong-projector"):
            assert behaviour(real, name) is None, f"the manual says that {name} fails there"
        for name in ("wrong-projector", "wrong-head"):
            assert swapper.chat(name).text
    assert swapper.faults() == []
    assert found == {case for case in ALLOWED if case[0] not in cases.GRAMMAR}


@pytest.mark.parametrize("case", cases.GRAMMAR)
def test_the_grammar(tmp_path, options, case):
    text = re.sub(r"\bM\b", MODEL_LINE, cases.GRAMMAR[case])
    (ini := tmp_path / "models.ini").write_bytes(text.encode())
    with router("--models-preset", ini, cache=tmp_path) as real:
        theirs = real and by_name(listing(real))
    try:
        config = Source(file=ini).read()[0]
    except ConfigError:
        config = None
    found = set()
    if (theirs is None) != (config is None):
        found.add("accepted")
    elif config:
        for name, entry in theirs.items():
            if (model := config.find(name)) is None:
                found.add("name")
            elif settings_of(entry["status"]["args"], options) != settings_of(model.cmd, options):
                found.add("settings")
            elif entry["id"] != model.id:
                found.add("id")
    assert found == {facet for name, facet in ALLOWED if name == case}


def test_every_key_gives_the_same_flag(tmp_path, options):
    """Under each of its names and its variable, and a switch both on and off."""
    settings = []
    for flag, option in options.items():
        if option.values < 2 and option.name != "--alias":  # the router refuses two values
            variables = re.findall(r"\(env: (\w+)\)", option.description)
            values = ["7/7"] if option.values else ["true", "false", "on", "0"]
            settings += [f"{key} = {v}" for key in (flag.lstrip("-"), *variables) for v in values]
    sections = dict(enumerate(dict.fromkeys(settings)))
    text = "".join(f"[{number}]\n{MODEL_LINE}\n{line}\n" for number, line in sections.items())
    (ini := tmp_path / "models.ini").write_text(text.replace(f"{MODEL_LINE}\nm =", "model ="))
    with router("--models-preset", ini, cache=tmp_path) as real:
        theirs = by_name(listing(real))
    ours = presets.read(ini).config.models
    assert len(sections) > 500
    different = [
        line
        for number, line in sections.items()
        if settings_of(theirs[str(number)]["status"]["args"], options)
        != settings_of(ours[str(number)].cmd, options)
    ]
    assert different == []


def test_the_same_models_load_at_the_start(tmp_path, serve):
    (tmp_path / "models").mkdir()
    for name in ("bare", "with-section", "declined"):
        (tmp_path / f"models/{name}.gguf").write_bytes((MODELS / "tiny-a.gguf").read_bytes())
    (ini := tmp_path / "models.ini").write_text(
        "[*]\nload-on-startup = true\n[with-section]\n[declined]\nload-on-startup = no\n"
    )
    swapper = serve(args=["serve", tmp_path / "models", "--config", ini, "--listen", "127.0.0.1:0"])

    def states(server):
        return {entry["id"]: entry["status"]["value"] for entry in listing(server)}

    expected = {"bare": "loaded", "with-section": "loaded", "declined": "unloaded"}
    with router(
        "--models-dir", tmp_path / "models", "--models-preset", ini, cache=tmp_path
    ) as real:
        wait_until(lambda: states(real) == expected == states(swapper))


def test_the_manual_states_exactly_the_allowed_differences():
    page = (ROOT / "docs/router-mode.md").read_text()
    section = page.partition("## Where they differ\n")[2].partition("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")][2:]
    assert rows == [f"| {one.router} | {one.swapper} | {one.gain} |" for one in cases.ALLOWED]
    assert all(one.cases for one in cases.ALLOWED)
