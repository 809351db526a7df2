"""The rules of docs/architecture.md that the import check can't see."""

import ast
import re
import tomllib
from dataclasses import fields
from functools import cache

import pytest

from swapper.engines.failures import OUT_OF_MEMORY
from swapper.engines.llama import flags
from swapper.engines.llama.command import output
from swapper.runtime.calls import Progress, Result
from swapper.runtime.models.history import History
from swapper.runtime.services import Services
from tests.support.garbage import lasting_objects
from tests.support.servers import ROOT

SOURCE = ROOT / "swapper"
CLOCKS = r"time\.(time|monotonic|perf_counter)(_ns)?|(date(time)?\.)+(now|utcnow|today)"
PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")
IMPURE = r"\b(time|datetime|os|random|secrets|anyio|asyncio|httpx|psutil|clock|machine|storage)\b"


@cache
def trees():
    """All nodes of each file."""
    with lasting_objects():
        return {
            file.relative_to(SOURCE).as_posix(): list(ast.walk(ast.parse(file.read_bytes())))
            for file in SOURCE.rglob("*.py")
        }


def nodes():
    return ((path, node) for path, tree in trees().items() for node in tree)


def writers(holder, kind):
    """The files that assign to a field of something with that name."""
    names = {field.name for field in fields(kind)}
    return {
        path
        for path, node in nodes()
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in names and ast.unparse(node.value).endswith(holder)
    }


def test_each_part_of_a_requests_record_has_one_writer():
    assert writers("progress", Progress) == {"runtime/requests/leases.py"}
    assert writers("result", Result) == {"api/relay/downstream.py", "api/relay/sockets.py"}


def test_only_its_owner_writes_a_models_history():
    assert writers("history", History) == {"runtime/models/managed.py"}


def test_only_a_reload_and_the_peers_replace_the_config():
    assert writers("services", Services) == {"runtime/__init__.py", "runtime/peers/__init__.py"}


@cache
def calls():
    return {(path, ast.unparse(node.func)) for path, node in nodes() if isinstance(node, ast.Call)}


def callers(pattern):
    """The files, apart from the command line's, that call a function whose name matches."""
    matching = (path for path, name in calls() if re.fullmatch(pattern, name))
    return {path for path in matching if not path.startswith("cli/")}


def outside_system(paths):
    return {path for path in paths if not path.startswith("system/")}


def reads_the_clock_unseen(node):
    """By a function that is imported alone, or by one that takes the present if given no time."""
    match node:
        case ast.ImportFrom(module="time"):
            return True
        case ast.Call(func=ast.Attribute(value=ast.Name(id="time"), attr="strftime"), args=[_]):
            return True
        case ast.Call(func=ast.Attribute(attr="localtime" | "gmtime" | "ctime"), args=[]):
            return True
    return False


def test_the_clock_is_read_through_the_machine():
    files_times = {"engines/llama/command/launching.py", "memory/learned.py"}
    ollamas_dates = {"api/dialects/ollama.py", "api/dialects/ollama_prompts.py"}
    assert outside_system(callers(CLOCKS)) == files_times | ollamas_dates
    unseen = {path for path, node in nodes() if reads_the_clock_unseen(node)}
    naming_a_file = {"service/usage/database.py"}
    assert {path for path in unseen if not path.startswith(("cli/", "system/"))} == naming_a_file


def test_servers_are_started_through_the_machine():
    assert outside_system(callers(r"ProcessGroup\.spawn")) == set()
    assert callers(r".*machine\.spawn") == {"runtime/models/child.py", "runtime/chat_page.py"}
    assert (
        outside_system(callers(r"subprocess\.Popen|anyio\.open_process|os\.(spawn|exec).*"))
        == set()
    )
    short_questions = outside_system(callers(r"subprocess\.\w+|anyio\.run_process"))
    assert {path.partition("/")[0] for path in short_questions} == {"engines"}


def test_requests_are_sent_through_the_machine():
    assert callers(r"transport\.send") == {"system/machine.py"}
    assert callers(r"httpx\.(Client|AsyncClient|get|post|stream|request)") == {"system/download.py"}


ASKS_FOR_THE_SYSTEM = re.compile(
    r"sys\.(platform|getwindowsversion)|os\.(name|uname)|platform\.(system|platform|uname)"
    r"|psutil\.(WINDOWS|POSIX|LINUX|MACOS)"
)
ONE_SYSTEMS_MODULE = re.compile(
    r"(fcntl|grp|pwd|resource|termios|uvloop|msvcrt|winreg|pywintypes|win32\w+"
    r"|swapper\.system\.(posix|windows))\b"
)


def depends_on_the_system(node):
    match node:
        case ast.Attribute(value=ast.Name(id=module), attr=name):
            return ASKS_FOR_THE_SYSTEM.fullmatch(f"{module}.{name}")
        case ast.Call(func=ast.Name(id="hasattr" | "getattr"), args=[ast.Name(id=module), *_]):
            return module in ("os", "signal", "socket", "subprocess")
        case ast.Import():
            return any(ONE_SYSTEMS_MODULE.match(alias.name) for alias in node.names)
        case ast.ImportFrom():
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            return any(ONE_SYSTEMS_MODULE.match(n) or ASKS_FOR_THE_SYSTEM.match(n) for n in names)
    return False


def test_no_path_is_asked_whether_it_exists():
    """Its answer for a closed folder depends on Python's version. `system/presence.py` doesn't."""
    asked = {
        (path, ast.unparse(node.value))
        for path, node in nodes()
        if isinstance(node, ast.Attribute) and node.attr in ("exists", "is_file", "is_dir")
    }
    own = re.compile(r"presence|walking|os\.path|self|.*database", re.IGNORECASE)
    assert {(path, what) for path, what in asked if not own.fullmatch(what)} == set()


def test_only_the_system_folder_asks_which_system_it_is_on():
    asking = {path for path, node in nodes() if depends_on_the_system(node)}
    assert "system/groups.py" in asking
    assert outside_system(asking) == set()


def test_the_schedulers_do_no_io_and_read_no_clock():
    pure = [path for path in trees() if path.startswith(("scheduling/", "cache/slots/"))]
    assert "cache/slots/scheduler.py" in pure
    for path in [*pure, "cluster/routing.py"]:
        inside = trees()[path]
        imported = [ast.unparse(n) for n in inside if isinstance(n, ast.Import | ast.ImportFrom)]
        assert [line for line in imported if re.search(IMPURE, line)] == [], path
        assert not any(isinstance(node, ast.AsyncFunctionDef) for node in inside), path


COMMON = {"--port", "-n"}  # which other programs have too
FLAGS = {n for f in vars(flags).values() if isinstance(f, flags.Flag) for n in f.names} - COMMON
LLAMA_SERVERS_OWN = {
    "flags": rf"(?<![\w-])({'|'.join(FLAGS)})(?![\w-])|LLAMA_ARG_",
    "slot routes": r"^/slots|action=|/apply-template|/tokenize|/lora-adapters",
    "log lines": "|".join([output.LOADED, *output.FAILURES.keys() - {OUT_OF_MEMORY.pattern}]),
}
# swapper's own command line, and what it passes to Python.
EXCEPTIONS = {"cli/service.py": {"-m"}}
EXCEPTIONS["cli/commands.py"] = {"--gpu-layers", "--model", "-m"}
EXCEPTIONS["cli/connect.py"] = {'". Choose another with --model NAME.'}
EXCEPTIONS["cli/own_server.py"] = {"-m"}
EXCEPTIONS["cli/recipes.py"] = {"--model"}
EXCEPTIONS["runtime/models/sizing.py"] = {"--gpu-layers"}
# The flags of any program whose values are kept out of logs.
EXCEPTIONS["config/secrets.py"] = {"--api[-_]key|--hf[-_]token|-hft|--token|--password"}
# Routes that clients call on swapper too.
EXCEPTIONS["api/routes/inference.py"] = {"/tokenize", "/apply-template"}
EXCEPTIONS["api/routes/passthrough.py"] = {"/slots", "/slots/{id:int}", "/lora-adapters"}
EXCEPTIONS["api/guards/browsers.py"] = {"/lora-adapters"}


@pytest.mark.parametrize("pattern", LLAMA_SERVERS_OWN.values(), ids=LLAMA_SERVERS_OWN)
def test_only_the_engine_names_what_is_llama_servers(pattern):
    def texts(tree):
        described = {node.value for node in tree if isinstance(node, ast.Expr)}
        constants = (node for node in tree if isinstance(node, ast.Constant))
        return {node.value for node in constants if node not in described}

    naming = {
        path
        for path, tree in trees().items()
        for text in texts(tree) - EXCEPTIONS.get(path, set())
        if isinstance(text, str) and re.search(pattern, text)
    }
    assert naming
    assert [path for path in naming if not path.startswith("engines/")] == []


def is_callback(node):
    """Whether this is the type of a function that answers no question."""
    if not (isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Callable"):
        return False
    return ast.unparse(node.slice.elts[-1]) in ("None", "Awaitable[None]")


def test_a_lower_folder_calls_back_only_with_events_and_progress():
    events = {"telemetry/events.py", "runtime/models/use.py"}
    progress = {
        "engines/llama/install/installing.py",
        "engines/readiness.py",
        "models/pulling.py",
        "models/repository.py",
        "runtime/models/downloads.py",
        "system/download.py",
        "system/retries.py",
    }
    calling_back = {path for path, node in nodes() if is_callback(node)}
    below = {path for path in calling_back if not path.startswith(("cli/", "api/", "config/"))}
    assert below == events | progress


def compared(node):
    """What this node holds a value against."""
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.MatchValue():
            return [node.value]
        case ast.Call(func=ast.Attribute(attr="startswith" | "endswith" | "search" | "match")):
            return node.args[:1]
    return []


def texts_in(parts):
    inside = (node for part in parts for node in getattr(part, "elts", [part]))
    constants = (node.value for node in inside if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def test_no_code_decides_by_the_wording_of_a_message():
    """Only the engines read sentences, which are their servers'."""
    subscripts = (node for _, node in nodes() if isinstance(node, ast.Subscript))
    codes = texts_in(node.slice for node in subscripts if ast.unparse(node.value) == "Literal")
    wordings = {
        text
        for path, node in nodes()
        if not path.startswith("engines/")
        for text in texts_in(compared(node))
        if re.search(r"[A-Za-z]+ [a-z]+", text)
    }
    of_uvicorn_and_ollama = {"ASGI callable returned without", "pulling manifest"}
    assert wordings - codes == of_uvicorn_and_ollama


def test_only_llama_servers_engine_asks_after_old_builds():
    imports = ((path, node) for path, node in nodes() if isinstance(node, ast.ImportFrom))
    asking = {path for path, node in imports if "old_builds" in ast.unparse(node)}
    assert asking
    assert [path for path in asking if not path.startswith("engines/llama/")] == []


def defined_in(tree):
    kinds = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    names = (node for node in tree if isinstance(node, ast.Name))
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return assigned | {node.name for node in tree if isinstance(node, kinds)}


def test_each_name_on_the_architecture_page_exists_where_it_says():
    places = re.findall(r"`(\w+)` (?:in|from|of) `([\w/]+(?:/|\.py))`", PAGE)
    assert len(places) > 12
    for name, path in places:
        file = f"{path}__init__.py" if path.endswith("/") else path
        assert name in defined_in(trees()[file]), path
    defined = set().union(*map(defined_in, trees().values()))
    assert set(re.findall(r"`(\w+)`", PAGE)) - defined == {"None"}


def test_the_architecture_page_has_the_folders_in_the_import_checks_order():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    assert re.findall(r"^\| `(\w+)(?:/|\.py)` \|", PAGE, re.MULTILINE) == layers


def test_the_architecture_page_names_every_folder_and_only_what_exists():
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", PAGE))
    assert [n for n in named if not ((SOURCE / n).exists() or (ROOT / n).exists())] == []
    assert {path.removesuffix("__init__.py") for path in trees() if "/__init__" in path} <= named
