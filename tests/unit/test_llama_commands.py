"""What swapper reads from a llama-server command and its program's help, and what it changes."""

from dataclasses import replace

import pytest

from swapper.config.command import split_script
from swapper.config.types import Model
from swapper.config.units import MIB
from swapper.engines import engine_for
from swapper.engines.launch import Setup
from swapper.engines.llama.command.program import parse_help
from swapper.engines.llama.command.ram_cache import size_within
from swapper.engines.llama.command.refused_flags import refusals
from swapper.engines.llama.command.resolve import cache_parts
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.memory.fit_params import shared_flags
from swapper.engines.origin import changed

ROWS = {
    "-m,    --model FNAME": "the weights",
    "-fa,   --flash-attn [on|off|auto]": "a choice",
    "--brand-new N": "moves weights",
    "--log-file FNAME": "written to",
    "--switch, --no-switch": "takes no value",
    "--range-with-a-very-long-name-indeed START END\n": "two values",
}
HELP = "".join(
    f"{row}{' ' * (40 - len(row.rpartition(chr(10))[2]))}{text}\n" for row, text in ROWS.items()
)


def model(command):
    return Model(cmd=split_script(command))


def test_help_gives_each_flags_values_and_description():
    options = parse_help(HELP)
    assert [option.values for option in options.values()] == [1, 1, 1, 1, 1, 1, 0, 0, 2]
    assert list(dict.fromkeys(o.description for o in options.values())) == list(ROWS.values())


def test_the_estimate_gets_new_flags_but_none_that_writes_or_is_the_servers():
    known = parse_help(HELP)
    command = Flags.of(model("llama serve -m a --alias --switch --brand_new 3 --log-file x"))
    command = replace(command, options=known | parse_help(f"{'--alias NAME':40}its name"))
    assert list(shared_flags(command, known)) == ["-m", "a", "--brand-new", "3"]


@pytest.mark.parametrize(
    ("flags", "room", "size"),
    [
        ("", None, None),
        ("", 9000, None),
        ("", 100, 100),
        ("", -5, 0),
        ("-cram 50", 100, None),
        ("-cram -1", 9000, 9000),
        ("--swa-full", None, 0),
    ],
)
def test_the_ram_caches_size(flags, room, size):
    assert size_within(Flags.of(model(f"llama-server {flags}")), room and room * MIB) == size


@pytest.mark.parametrize(
    ("command", "run"),
    [
        ("llama-server --cache_ram -1 -c 8", "llama-server --cache_ram 3 -c 8"),
        ("ssh box llama-server -cram 99", "ssh box llama-server -cram 3"),
        ("sh -c 'llama-server -cram \"9\" >log'", "sh -c 'llama-server -cram \"3\" >log'"),
        ("llama-server -m my-cram 9", "llama-server -m my-cram 9"),
        ("python comfy/main.py --cache-ram 4", "python comfy/main.py --cache-ram 4"),
    ],
)
def test_only_llama_servers_ram_cache_is_resized(command, run):
    plan = engine_for(model(command)).plan(Setup(1, spare_ram=3 * MIB))
    assert plan.launch.command.argv == list(split_script(run))


def test_flags_that_became_one_get_one_replacement():
    advice = list(refusals(Flags.of(model("llama-server --mlock --no-mmap"))))
    assert ["`--load-mode mlock` in place of --mlock and --no-mmap" in a for a in advice] == [1, 1]


@pytest.mark.parametrize(
    ("before", "after", "changes"),
    [
        ("-c 8", "--temp -1 -c 8 --no-webui --top_k 3 --api-key k -t 4", []),
        ("-c 8", "-c 8 --brand-new", ["`--brand-new`"]),
        ("-c 8", "-c 8 --alias --cache-reuse 1", ["`--cache-reuse`"]),
        ("-c 8 -c 16", "-c 16 -c 8", ["`-c`"]),
        ("--lora a --lora-scaled b:1", "--lora-scaled b:1 --lora a", ["the order of its flags"]),
    ],
)
def test_only_what_may_change_a_cache_counts(before, after, changes):
    models = (model(f"llama-server {words}") for words in (before, after))
    assert changed(*(cache_parts(one, Flags.of(one)) for one in models)) == changes


STACK = "[New LWP 7]\n" * 64 + (
    "30\t../sysdeps/unix/sysv/linux/wait4.c: No such file or directory.\n"
    "#2  0x00007fe93f547a4e in ggml_abort () from /lib/libggml-base.so.1\n"
    "#3  0x00007fe93f547b00 in std::__throw_bad_alloc () from /lib/libstdc++.so.6\n"
    "/lib/libggml-base.so(ggml_abort+0x11e)[0x7fe93f547a4e]\n"
    "[Inferior 1 (process 6) detached]\n"
)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("/src/llama-model.cpp:1539: GGML_ASSERT(n > 0) failed", ""),
        ("/src/ggml-backend.cpp:9: pre-allocated tensor in a buffer that cannot run it", ""),
        ("", "what():  Unexpected empty grammar stack"),
    ],
)
def test_an_abort_is_explained_by_its_own_line(before, after):
    said = engine_for(model("llama-server")).explain(f"loading\n{before}\n{STACK}{after}")
    assert said == f"Its last output was: {before or after}"


@pytest.mark.parametrize(
    ("command", "is_piped"),
    [
        ("env - A=b llama-server", True),
        ("env --unset=LLAMA_API_KEY llama serve", True),
        ("sh -c 'cd /; env -uLLAMA_API_KEY llama serve -m a >log'", True),
        ("env -u OTHER llama-server -i", False),
        ("env -i LLAMA_API_KEY=own llama-server", False),
        ("env -i llama-server --api-key own", False),
        ("env -i ssh box docker run image", False),
    ],
)
def test_a_key_is_piped_only_to_a_server_that_would_have_none(command, is_piped):
    launch = engine_for(model(command)).plan(Setup(1)).launch
    assert ("--api-key-file /dev/stdin" in " ".join(launch.command.argv)) == is_piped
    assert launch.command.input == (f"{launch.key}\n" if is_piped else "")
    wanted_open = replace(model(command), open_port=True)
    assert engine_for(wanted_open).plan(Setup(1)).launch.command.input == ""
