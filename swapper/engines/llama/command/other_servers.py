"""Telling llama-server's commands from those of other servers, by their words alone. Pure.

A program, a Python module, an image, a flag or the form of a model's name counts, never that name.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Literal

from swapper.config.command import SHELLS, shell_script, split_script
from swapper.engines import containers, scripts
from swapper.engines.llama import flags
from swapper.system.shell import program_name, wrapped_commands

Verdict = Literal["llama-server", "another server", "unknown"]

# A program or module, with the word after it where the name alone could be a user's or a host's.
_OTHER_PROGRAM = re.compile(
    r"(vllm|sglang|ollama|lmdeploy|transformers) serve|aphrodite run|comfy launch"
    r"|((vllm|sglang|llama_cpp|mlx_lm|mlx_vlm)\.[\w.]+|koboldcpp[\w.-]*|(whisper|sd|mistralrs)-server"
    r"|text-generation-launcher|text-embeddings-router|trtllm-serve|infinity_emb)(\.exe)?( .*)?"
)
_OTHER_SCRIPT = re.compile(r"(comfy|tabbyapi)[^/\\]*[/\\]main\.py$", re.IGNORECASE)
_OTHER_IMAGE = re.compile(
    r"vllm|sglang|ollama|whisper|stable-diffusion|comfyui|koboldcpp|llama-cpp-python|tabbyapi"
    r"|text-(generation|embeddings)-inference|tensorrt-llm|lmdeploy|aphrodite|kokoro|speaches"
    r"|nvcr\.io/nim/|tritonserver|local-?ai|mistral\.?rs|michaelf34/infinity",
    re.IGNORECASE,
)
_LLAMA_IMAGE = re.compile(r"(?<!o)llama[-_.]?(cpp|server)(?!-python)", re.IGNORECASE)
# Programs that run another one, which one of their arguments names.
_LAUNCHER = re.compile(
    r"python[\d.]*|uvx?|pipx|poetry|pixi|conda|(micro)?mamba|sudo|doas|ssh|exec|timeout|py|wsl|\w+=.*"
)
_MODEL_FLAGS = ("-m", "--model", "--model-id", "--model-path")
# vLLM's and SGLang's, which llama-server refuses.
_OTHER_FLAGS = {
    "--served-model-name",
    "--tensor-parallel-size",
    "--gpu-memory-utilization",
    "--max-model-len",
    "--mem-fraction-static",
}
_REPOSITORY = re.compile(r"\w[\w-]*/\w[\w.-]*(?<!\.gguf)(?<!\.bin)")  # llama-server needs a file
_SHELL_SEPARATOR = re.compile(r"[;&|\n]")


@lru_cache(maxsize=4096)
def server_in(argv: tuple[str, ...]) -> Verdict:
    """The server that a command starts. It is unknown where a script or an image hides it."""
    for at in _program_positions(argv):
        verdict = _server_of_program(argv[at:])
        if verdict != "unknown":
            return verdict
    return _server_of_container(argv)


def _program_positions(argv: tuple[str, ...]) -> Iterator[int]:
    """The first word, and behind a launcher each further one up to the program that it runs."""
    for at, word in enumerate(argv):
        yield at
        name = program_name(word)
        if name in flags.TRANSPARENT or _LAUNCHER.fullmatch(name) or _LAUNCHER.fullmatch(word):
            continue
        if at == 0 or word.lower().endswith((*scripts.SUFFIXES, ".py")):
            return
        if Path(word).name != word and not (word.startswith("-") or argv[at - 1].startswith("-")):
            return


def _server_of_program(argv: tuple[str, ...]) -> Verdict:
    name = program_name(argv[0])
    if flags.server_at(argv[:2])[0] == 0:
        return "llama-server"
    if _OTHER_PROGRAM.fullmatch(" ".join([name, *argv[1:2]])) or _OTHER_SCRIPT.search(argv[0]):
        return "another server"
    script = shell_script(argv)
    if script is None and name in SHELLS and "-c" in argv[:-1]:  # after other options
        script = argv[argv.index("-c") + 1]
    if script is not None:
        commands = _SHELL_SEPARATOR.split(script.replace("\\\n", " "))
        return _server_among(map(split_script, commands))
    if wrapped := wrapped_commands(argv):
        return _server_among(wrapped)
    if name in containers.TOOLS and argv[1:2] == ("compose",):
        is_other = argv[-2] == "up" and _OTHER_IMAGE.fullmatch(argv[-1])  # by its service's name
        return "another server" if is_other else "unknown"
    if name in containers.TOOLS:
        return _server_of_container(argv)
    return "unknown"


def _server_among(commands: Iterable[tuple[str, ...]]) -> Verdict:
    verdicts = set(map(server_in, commands))
    if "llama-server" in verdicts:
        return "llama-server"
    return "another server" if "another server" in verdicts else "unknown"


def _server_of_container(argv: tuple[str, ...]) -> Verdict:
    """The program that is named for the container counts before its image, which may hold many."""
    run = containers.read(argv)
    if run is None:
        return "unknown"
    verdict = server_in(run.argv)
    if verdict != "unknown":
        return verdict
    if _LLAMA_IMAGE.search(run.image):
        return "llama-server"
    if _OTHER_IMAGE.search(run.image) or _are_for_another_server(run.argv):
        return "another server"
    return "unknown"


def _are_for_another_server(arguments: tuple[str, ...]) -> bool:
    words = [part for word in arguments for part in _without_equals_sign(word)]
    models = (value for flag, value in pairwise(words) if flag in _MODEL_FLAGS)
    return any(map(_REPOSITORY.fullmatch, models)) or not _OTHER_FLAGS.isdisjoint(words)


def _without_equals_sign(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--") else [word]
