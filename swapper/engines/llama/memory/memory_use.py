"""What a command will need, worked out from its GGUF headers. Pure, apart from `read_files`."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from swapper.config.units import MIB
from swapper.engines.estimator import Estimate
from swapper.engines.llama import flags, gguf, old_builds
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.gguf import Header
from swapper.engines.llama.memory import offload
from swapper.system.devices import HOST, Device

PROCESS_OVERHEAD = 48 * MIB  # measured on the CPU build
GPU_OVERHEAD = 400 * MIB  # a driver's context, on each GPU and again in RAM
BYTES_PER_ELEMENT = {
    "f32": 4.0,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}
# Every so many layers see the whole context, in architectures whose header doesn't say so.
FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4}
MOST_LAYERS = 1024
_LAYER = re.compile(r"blk\.(\d{1,4})\.")
_EXPERTS = re.compile(r"\.ffn_\w+_(ch)?exps")


@dataclass(frozen=True)
class Files:
    model: Header
    draft: Header | None = None
    projector: Header | None = None

    @property
    def layers(self) -> int:
        """The model's layers as -ngl counts them, with the output layer."""
        return _layer_count(self.model) + 1

    @property
    def expert_layers(self) -> int:
        """The value of --n-cpu-moe that keeps all experts in RAM. 0 for a dense model."""
        matches = (_LAYER.match(name) for name in self.model.tensors if _EXPERTS.search(name))
        return max((int(match[1]) + 1 for match in matches if match), default=0)


def read_files(command: Flags) -> Files | None:
    """The headers of a command's files. None if its model can't be read from here."""

    def header(flag: flags.Flag) -> Header | None:
        path = command.value(flag)
        return gguf.read_model(Path(path)) if path else None

    try:
        model = header(flags.MODEL)
        return Files(model, header(flags.DRAFT_MODEL), header(flags.PROJECTOR)) if model else None
    except (OSError, ValueError):
        return None


def context_of(command: Flags, model: Header) -> int:
    """The tokens of all slots together."""
    given = command.number(flags.CONTEXT)
    per_slot = command.number(flags.CONTEXT_PER_SLOT) or 0
    if given is None and per_slot > 0:
        return per_slot * command.slots
    if given and given > 0:
        return given
    trained = model.number("context_length", 4096)
    if (
        command.shares_pool
        or not command.fits_itself
        or old_builds.divides_trained_context(command)
    ):
        return trained
    return trained * command.slots


def from_headers(files: Files, command: Flags, devices: Sequence[Device]) -> Estimate:
    estimate = Estimate()
    _add_model(estimate, files.model, command, devices, offload.gpu_layers(command))
    return add_companions(estimate, files, command, devices)


def add_companions(
    estimate: Estimate, files: Files, command: Flags, devices: Sequence[Device]
) -> Estimate:
    """Add what llama-fit-params leaves out too: a draft model, a projector and the process."""
    if files.draft:
        layers = command.number(flags.DRAFT_GPU_LAYERS)
        _add_model(estimate, files.draft, command, devices, layers if (layers or 0) >= 0 else None)
    gpus = [name for name in estimate.parts if name != HOST]
    if files.projector:
        size = sum(files.projector.tensors.values())
        home = gpus[0] if gpus and not command.has(flags.PROJECTOR_ON_CPU) else HOST
        estimate.parts[home].weights += size
        estimate.parts[home].buffers += size // 2  # a guess, until it is measured
    for name in gpus:
        estimate.parts[name].buffers += GPU_OVERHEAD
    estimate.parts[HOST].buffers += GPU_OVERHEAD if gpus else PROCESS_OVERHEAD
    return estimate


def _layer_count(model: Header) -> int:
    return min(model.number("block_count"), MOST_LAYERS)


def _add_model(
    estimate: Estimate, model: Header, command: Flags, devices: Sequence[Device], layers: int | None
) -> None:
    homes = _homes(_layer_count(model) + 1, layers, offload.shares(command, devices))
    visible = offload.visible_gpus(command, devices)
    moved = _moved_tensors(command, visible)
    experts_on_cpu = command.number(flags.CPU_MOE_LAYERS) or 0
    if command.has(flags.CPU_MOE):
        experts_on_cpu = len(homes)
    kinds: defaultdict[int, set[str]] = defaultdict(set)
    for name, size in model.tensors.items():
        home = homes[-1] if name.startswith("output") else HOST
        if match := _LAYER.match(name):
            layer = int(match[1])
            kinds[layer].add(name.split(".")[2])
            is_on_cpu = layer < experts_on_cpu and _EXPERTS.search(name)
            home = HOST if is_on_cpu else homes[min(layer, len(homes) - 1)]
        home = next((device for pattern, device in moved if pattern.search(name)), home)
        estimate.parts[home].weights += size
    if "output.weight" not in model.tensors and homes[-1] != HOST:  # tied, and so copied
        estimate.parts[homes[-1]].weights += model.tensors.get("token_embd.weight", 0)

    for layer, home in enumerate(homes[:-1]):
        where = HOST if command.has(flags.CACHE_ON_CPU) else home
        estimate.parts[where].cache += _layer_cache(model, command, layer, kinds[layer])
    _add_buffers(estimate, model, command, homes)


def _homes(count: int, offloaded: int | None, shares: dict[str, float]) -> list[str]:
    """Each layer's device, the output layer last. The last layers go first."""
    offloaded = min(count if offloaded is None else offloaded, count) if shares else 0
    ends = list(zip(shares, accumulate(shares.values()), strict=True))
    on_gpus = [
        next((name for name, end in ends if index / offloaded < end), ends[-1][0])
        for index in range(offloaded)
    ]
    return [HOST] * (count - offloaded) + on_gpus


def _moved_tensors(command: Flags, visible: Sequence[Device]) -> list[tuple[re.Pattern[str], str]]:
    moved = []
    for rule in ",".join(command.values(flags.OVERRIDE_TENSOR)).split(","):
        pattern, _, target = rule.rpartition("=")
        gpu = offload.named_gpu(target, visible)
        with contextlib.suppress(re.error):
            moved += [(re.compile(pattern), gpu.name if gpu else HOST)] if pattern else []
    return moved


def _at_layer(model: Header, name: str, layer: int, default: int = 0) -> int:
    value = model.get(name)
    if isinstance(value, list):
        value = value[layer] if layer < len(value) else default
    return int(value) if isinstance(value, int) else default


def _layer_cache(model: Header, command: Flags, layer: int, kinds: set[str]) -> int:
    slots = command.slots
    is_recurrent = any(kind.startswith(("ssm_", "shortconv", "time_mix")) for kind in kinds)
    state = 0
    if is_recurrent:
        width = model.number("ssm.inner_size", model.number("embedding_length"))
        depth = model.number("ssm.state_size", model.number("wkv.head_size"))
        state = 4 * slots * width * (depth + model.number("ssm.conv_kernel", 3))
    attends = kinds & {"attn_k", "attn_kv_a_mqa"} or ("attn_qkv" in kinds and not is_recurrent)
    if not attends or model.get("attention.causal") is False:
        return state

    heads = _at_layer(model, "attention.head_count", layer, 1) or 1
    head_size = model.number("embedding_length") // heads
    key = model.number("attention.key_length", head_size)
    value = model.number("attention.value_length", head_size)
    if model.number("attention.key_length_mla"):
        value = 0  # it is a view of the key
    per_token = _at_layer(model, "attention.head_count_kv", layer, heads) * (
        key * BYTES_PER_ELEMENT.get(command.value(flags.KEY_TYPE) or "", 2)
        + value * BYTES_PER_ELEMENT.get(command.value(flags.VALUE_TYPE) or "", 2)
    )
    tokens = -(-context_of(command, model) // 256) * 256
    if _has_window(model, layer) and not command.has(flags.FULL_WINDOW):
        batches = _batch(command) * (1 if command.shares_pool else slots)
        tokens = min(tokens, model.number("attention.sliding_window") * slots + batches)
    return state + int(tokens * per_token)


def _has_window(model: Header, layer: int) -> bool:
    pattern = model.get("attention.sliding_window_pattern")
    if not model.number("attention.sliding_window"):
        return False
    if isinstance(pattern, list):
        return layer < len(pattern) and bool(pattern[layer])
    every = model.number("attention.sliding_window_pattern")
    return (layer + 1) % (every or FULL_ATTENTION_EVERY.get(model.architecture, 1)) != 0


def _batch(command: Flags) -> int:
    return max(command.number(flags.MICRO_BATCH) or 512, 1)


def _add_buffers(estimate: Estimate, model: Header, command: Flags, homes: list[str]) -> None:
    width = model.number("embedding_length")
    context = context_of(command, model)
    hidden = max(_at_layer(model, "feed_forward_length", 0), width)
    scores = 1
    if command.value(flags.FLASH_ATTENTION) in ("off", "0"):
        scores += _at_layer(model, "attention.head_count", 0, 1)
    row = 4 * min(_batch(command), context)
    working = row * (6 * hidden + 8 * width + scores * context)
    tokens = model.metadata.get("tokenizer.ggml.tokens", 0)
    vocabulary = len(tokens) if isinstance(tokens, list) else tokens if type(tokens) is int else 0
    for home in dict.fromkeys(homes):
        parts = estimate.parts[home]
        if home == HOST:  # RAM is taken only when touched, and a batch's logits never are
            parts.buffers += working
            parts.growth += working
        else:
            parts.buffers += max(working, row * vocabulary if home == homes[-1] else 0)
