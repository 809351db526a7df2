"""What a model's command says about the llama-server that it starts."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from os.path import isfile
from pathlib import Path
from typing import NamedTuple

from swapper.config.command import path_pattern, shell_words
from swapper.config.types import Model
from swapper.engines.base import Size
from swapper.system.shell import program_name


class Flag(NamedTuple):
    names: tuple[str, ...]
    variable: str = ""
    opposites: tuple[str, ...] = ()


class Option(NamedTuple):
    """A flag as a program's help describes it."""

    values: int
    description: str
    name: str = ""  # the longest of its names, which stands for them all


def _flag(names: str, variable: str = "", opposites: str = "") -> Flag:
    variable = variable and f"LLAMA_ARG_{variable}"
    return Flag(tuple(names.split()), variable, tuple(opposites.split()))


MODEL = _flag("-m --model", "MODEL")
PROJECTOR = _flag("-mm --mmproj", "MMPROJ")
HUB_REPO = _flag("-hf -hfr --hf-repo", "HF_REPO")
HUB_FILE = _flag("-hff --hf-file", "HF_FILE")
HUB_TOKEN = Flag(("-hft", "--hf-token"), "HF_TOKEN")
DRAFT_HUB_REPO = _flag("-hfd -hfrd --hf-repo-draft --spec-draft-hf", "SPEC_DRAFT_HF_REPO")
NO_PROJECTOR = _flag("--no-mmproj --no-mmproj-auto")
CONTEXT = _flag("-c --ctx-size", "CTX_SIZE")
CONTEXT_PER_SLOT = _flag("--kv-unified-per-slot", "KV_UNIFIED_PER_SLOT")
PARALLEL = _flag("-np --parallel", "N_PARALLEL")
DRAFT_MODEL = _flag("-md --model-draft --spec-draft-model", "SPEC_DRAFT_MODEL")
GPU_LAYERS = _flag("-ngl --gpu-layers --n-gpu-layers", "N_GPU_LAYERS")
DRAFT_GPU_LAYERS = _flag(
    "-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft", "N_GPU_LAYERS_DRAFT"
)
DEVICE = _flag("-dev --device", "DEVICE")
SPLIT_MODE = _flag("-sm --split-mode", "SPLIT_MODE")
MAIN_GPU = _flag("-mg --main-gpu", "MAIN_GPU")
TENSOR_SPLIT = _flag("-ts --tensor-split", "TENSOR_SPLIT")
OVERRIDE_TENSOR = _flag("-ot --override-tensor", "OVERRIDE_TENSOR")
CPU_MOE = _flag("-cmoe --cpu-moe", "CPU_MOE")
CPU_MOE_LAYERS = _flag("-ncmoe --n-cpu-moe", "N_CPU_MOE")
CPU_FEED_FORWARD_LAYERS = _flag("-ncffn --n-cpu-ffn", "N_CPU_FFN")
CACHE_ON_CPU = _flag("-nkvo --no-kv-offload")
PROJECTOR_ON_CPU = _flag("--no-mmproj-offload")
KEY_TYPE = _flag("-ctk --cache-type-k", "CACHE_TYPE_K")
VALUE_TYPE = _flag("-ctv --cache-type-v", "CACHE_TYPE_V")
FLASH_ATTENTION = _flag("-fa --flash-attn", "FLASH_ATTN")
BATCH = _flag("-b --batch-size", "BATCH")
MICRO_BATCH = _flag("-ub --ubatch-size", "UBATCH")
POOLING = _flag("--pooling", "POOLING")
FIT = _flag("-fit --fit", "FIT")
FIT_MARGINS = _flag("-fitt --fit-target", "FIT_TARGET")
FIT_CONTEXT = _flag("-fitc --fit-ctx", "FIT_CTX")
ROPE_SCALING = _flag("--rope-scaling", "ROPE_SCALING_TYPE")
ROPE_SCALE = _flag("--rope-scale", "ROPE_SCALE")
YARN_CONTEXT = _flag("--yarn-orig-ctx", "YARN_ORIG_CTX")
TEMPLATE_FILE = _flag("--chat-template-file", "CHAT_TEMPLATE_FILE")
PREDICT = _flag("-n --predict --n-predict", "N_PREDICT")
GRAMMARS = _flag("--grammar --grammar-file"), _flag("-j --json-schema -jf --json-schema-file")
UNIFIED = _flag("-kvu --kv-unified", "KV_UNIFIED", "-no-kvu --no-kv-unified")
FULL_WINDOW = _flag("--swa-full", "SWA_FULL")
EMBEDDINGS = _flag("--embedding --embeddings", "EMBEDDINGS")
RERANKING = _flag("--rerank --reranking", "RERANKING")
SCALED_FILES = _flag("--lora-scaled --control-vector-scaled")
SLEEP = _flag("--sleep-idle-seconds")
SLOT_SAVE_PATH = _flag("--slot-save-path")
NO_WARM_UP = "--no-warmup"
SLOT_SAVE_VARIABLE = "LLAMA_ARG_SLOT_SAVE_PATH"
CACHE_IDLE_SLOTS = _flag("--cache-idle-slots", "CACHE_IDLE_SLOTS")
CACHE_RAM = _flag("-cram --cache-ram", "CACHE_RAM")
PORT = _flag("--port", "PORT")
API_KEY = Flag(("--api-key",), "LLAMA_API_KEY")
API_KEY_FILE = _flag("--api-key-file", "API_KEY_FILE")

_SERVER = re.compile(r"(.*[-_])?llama[-_]server([-_.][\w.-]*)?")
_TRUE = ("1", "true", "on", "enabled")
# Programs that run the rest of their arguments unchanged, so that added flags get through.
TRANSPARENT = frozenset(
    "nice ionice chrt taskset numactl env stdbuf nohup prlimit caffeinate prime-run".split()  # noqa: SIM905
)
_CONTAINERS = frozenset({"docker", "podman", "ssh", "toolbox", "distrobox", "wsl"})
_LISTED_PATH = path_pattern(",:")


@dataclass(frozen=True)
class Flags:
    words: tuple[str, ...]  # the server's own arguments, as far as they can be seen
    env: Mapping[str, str]
    program: str | None  # llama-server, if the command runs it directly
    shell_program: str | None = None  # llama-server, if a shell on this machine runs it
    subcommand: tuple[str, ...] = ()  # of `llama serve`
    own_variables: frozenset[str] = frozenset()  # set for it, and not just inherited
    # `program.inspect` fills in the rest.
    options: Mapping[str, Option] | None = None  # what the program accepts, if it has said
    config_texts: tuple[str, ...] = ()  # of the config.ini files that it reads
    configured: Mapping[str, str] = field(default_factory=dict)  # their settings

    @classmethod
    def of(cls, model: Model) -> "Flags":
        return cls._of(model.cmd, model.env)

    @classmethod
    @lru_cache(maxsize=4096)
    def _of(cls, argv: tuple[str, ...], variables: tuple[tuple[str, str], ...]) -> "Flags":
        own = dict(variables)
        env = {**os.environ, **own}
        names = frozenset(own)
        launcher = program_name(argv[0]) if argv else ""
        at, start = server_at(argv)
        if at is not None and (at == 0 or launcher in TRANSPARENT):
            assigned = (w.partition("=") for w in argv[:at] if re.match(r"\w+=", w))
            own |= {name: value for name, _, value in assigned}
            subcommand = argv[at + 1 : start]
            return cls(argv[start:], env | own, argv[at], None, subcommand, frozenset(own))
        if (in_shell := shell_words(argv)) is not None:
            argv = in_shell
            at, start = server_at(argv)
            if at is not None and not _CONTAINERS.intersection(map(program_name, argv[:at])):
                return cls(argv[start:], env, None, argv[at], argv[at + 1 : start], names)
        return cls(argv[start:], env, None)

    def _positions(self, names: Sequence[str]) -> list[int]:
        return [index for index, word in enumerate(self.words) if normalized(word) in names]

    def _configured(self, *names: str) -> list[str]:
        keys = (name.lstrip("-") for name in names)
        return [self.configured[key] for key in keys if key in self.configured]

    def values(self, flag: Flag) -> list[str]:
        """All values of a flag. The command beats the environment, which beats config.ini."""
        positions = self._positions(flag.names)
        given = [self.words[at + 1] for at in positions if at + 1 < len(self.words)]
        if not given and flag.variable in self.env:
            return [self.env[flag.variable]]
        return given or self._configured(*flag.names, flag.variable)

    def value(self, flag: Flag) -> str | None:
        return next(reversed(self.values(flag)), None)

    def number(self, flag: Flag) -> int | None:
        text = self.value(flag) or ""
        return int(text) if re.fullmatch(r"-?\d{1,12}", text) else None

    def has(self, flag: Flag) -> bool:
        if positions := self._positions((*flag.names, *flag.opposites)):
            return normalized(self.words[positions[-1]]) in flag.names
        configured = self._configured(*flag.names, flag.variable)
        if not flag.opposites:  # config.ini turns such a switch on whatever its value is
            return bool(configured) or self.env.get(flag.variable, "").lower() in _TRUE
        return (self.value(flag) or "").lower() in _TRUE

    def with_paths(self, locate: Callable[[str], str]) -> "Flags":
        """The flags with `locate` applied to each name, as in `a.gguf` and `a.gguf:0.5,b:1`."""

        def located(text: str) -> str:
            return _LISTED_PATH.sub(lambda name: locate(name[0]), text)

        env = {k: located(v) if k.startswith("LLAMA_") else v for k, v in self.env.items()}
        return replace(self, words=tuple(map(located, self.words)), env=env)

    def with_absolute_paths(self, cwd: Path) -> "Flags":
        def absolute(name: str) -> str:  # Path.is_file raises for a word that is too long
            return str(cwd.absolute() / name) if isfile(cwd / name) else name  # noqa: PTH113

        return self.with_paths(absolute)

    def mentions(self, word: str) -> bool:
        return any(word in text.lower() for text in (*self.words, *self.configured))

    @property
    def slots(self) -> int:
        return max(self.number(PARALLEL) or 0, 0) or 4

    @property
    def shares_pool(self) -> bool:
        """Whether the slots share one cache. No route tells, so in doubt they do, by default."""
        return self.has(UNIFIED) or (self.number(PARALLEL) or -1) < 0

    @property
    def runs_llama_here(self) -> bool:
        """Whether the paths in its flags are this machine's."""
        return bool(self.program or self.shell_program)

    @property
    def shows_everything(self) -> bool:
        """Whether no script, shell or container stands between it and the real llama-server."""
        return self.program is not None and self.options is not None

    @property
    def fits_itself(self) -> bool:
        """Whether the server may choose the sizes that its command leaves unset."""
        return self.value(FIT) not in ("off", "0", "false")

    @property
    def generates(self) -> bool:
        return not (self.has(EMBEDDINGS) or self.has(RERANKING))

    @property
    def may_have_projector(self) -> bool:
        """Whether a projector may be loaded. -hf fetches one unasked, if the repository has it."""
        return bool(self.value(PROJECTOR) or (self.value(HUB_REPO) and not self.has(NO_PROJECTOR)))

    def api_key(self) -> str | None:
        if keys := self.value(API_KEY):
            return keys.split(",")[0]
        path = self.value(API_KEY_FILE)
        if path and os.access(path, os.R_OK):
            with contextlib.suppress(UnicodeDecodeError):  # no header could carry such a key
                lines = map(str.strip, Path(path).read_text(encoding="utf-8").splitlines())
                return next((line for line in lines if line and not line.startswith("#")), None)
        return None


def size_words(size: Size) -> list[str]:
    """The words to add to a command for this size, as the last of two equal flags wins."""
    given = {
        PARALLEL: size.slots,
        CONTEXT: size.context,
        GPU_LAYERS: size.gpu_layers,
        CPU_MOE_LAYERS: size.experts_in_ram,
        BATCH: size.batch,
        MICRO_BATCH: size.batch,
    }
    return [word for flag, n in given.items() if n is not None for word in (flag.names[0], str(n))]


def groups(words: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Each flag with its values. llama-server has no other arguments."""
    starts = [at for at, word in enumerate(words) if not at or re.match(r"--?[A-Za-z]", word)]
    return (tuple(words[start:end]) for start, end in pairwise([*starts, len(words)]))


def normalized(word: str) -> str:
    return word.replace("_", "-") if word.startswith("--") else word


def mentions_llama(model: Model) -> bool:
    """Whether a command's flags are likely llama-server's, as in one of llama.cpp's images."""
    named = any(re.search(r"llama[-_.]?(server|cpp)", word) for word in model.cmd)
    return named or Flags.of(model).runs_llama_here


def server_at(argv: tuple[str, ...]) -> tuple[int | None, int]:
    """Where llama-server or `llama serve` is named, and where its arguments start."""
    for at, word in enumerate(argv):
        name = program_name(word)
        if _SERVER.fullmatch(name):
            return at, at + 1
        if name == "llama" and argv[at + 1 : at + 2] in (("serve",), ("server",)):
            return at, at + 2
    return None, 1
