"""What a GGUF file is. Its name is no guide: "MTP" marks both draft heads and whole models."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from swapper.engines.llama.gguf import Header, Opening

_HEADS = ("gemma4-assistant", "eagle3", "dflash")  # architectures that can only draft
_FEWEST_TENSORS_IN_A_LAYER = 2


class Kind(Enum):
    """The value follows "it is"."""

    MODEL = "a model"
    PROJECTOR = "a projector"
    DRAFT_HEAD = "a draft head, which only works beside its model"
    ADAPTER = "a LoRA adapter, which a model's command must load"
    CONTROL_VECTOR = "a control vector"
    IMPORTANCE_MATRIX = "an importance matrix, which is for making quantisations"
    OTHER = "not a language model"


def kind_of(header: Header) -> Kind:
    if declared := _declared(header.metadata):
        return declared
    predicts_ahead = any(".nextn." in name or name.startswith("mtp.") for name in header.tensors)
    if predicts_ahead and not any(name.startswith("blk.0.") for name in header.tensors):
        return Kind.DRAFT_HEAD
    if header.tensors and header.number("block_count"):
        return Kind.MODEL
    return Kind.OTHER


def likely_kind(opening: Opening, *, is_split: bool) -> Kind | None:
    """From a file's first bytes, which lack its tensors' names. None if they don't tell."""
    if declared := _declared(opening.metadata):
        return declared
    header = Header(opening.metadata, {}, complete=False)
    layers = header.number("block_count")
    if not layers:
        return Kind.OTHER if opening.has_all_metadata else None
    # A head that was cut out of a model keeps the model's count of layers.
    has_layers = is_split or opening.tensor_count >= layers * _FEWEST_TENSORS_IN_A_LAYER
    if header.number("nextn_predict_layers") and not has_layers:
        return Kind.DRAFT_HEAD
    return Kind.MODEL


def _declared(metadata: Mapping[str, Any]) -> Kind | None:
    architecture = str(metadata.get("general.architecture"))
    if metadata.get("general.type") == "adapter":
        return Kind.ADAPTER
    if metadata.get("general.type") == "imatrix":
        return Kind.IMPORTANCE_MATRIX
    if architecture == "controlvector":
        return Kind.CONTROL_VECTOR
    if architecture == "clip":
        return Kind.PROJECTOR
    if architecture in _HEADS:
        return Kind.DRAFT_HEAD
    return None
