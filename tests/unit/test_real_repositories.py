"""The models among real repositories' files, and the names that find them."""

import pytest

from swapper.engines.llama.gguf import parse_header, parse_opening
from swapper.models import pulled, quants
from swapper.models.kinds import Kind, kind_of, likely_kind
from tests.support import ggufs

QWEN = "qwen2.5-coder-7b-instruct-q4_k_m"
DEEPSEEK = "DeepSeek-V4-Pro-IQ2XXS-w2Q2K-AProjQ8-SExpQ8-OutQ8-Instruct-imatrix"
APEX = "Step-3.7-Flash-APEX"
MYTHOS = "Qwythos-9B-v2"

# Each file without its .gguf, and its tag. One that is no model, or a spare copy, has none.
REPOSITORIES = {
    "three letters": {"BTL-4-IQ2_XXS": "IQ2_XXS", "gemma-4-12b-it-UD-IQ3_XXS": "UD-IQ3_XXS"},
    "whole and split": {
        QWEN: "Q4_K_M",
        f"{QWEN}-00001-of-00002": None,
        f"{QWEN}-00002-of-00002": None,
    },
    "heads": {
        "gemma-4-12b-it-Q8_0": "Q8_0",
        "MTP/gemma-4-12b-it-Q8_0-MTP": None,
        "MTP/gemma-4-12B-it-MTP-Q8_0": None,
        "mtp-gemma-4-12B-it": None,
        "dflash-kquant": None,
    },
    "heads inside": {
        "ornith-9b-mtp-kl-Q8_0": "Q8_0",
        "mtp-ornith-9b-mtp-kl-Q8_0": None,
        "Hy3-Q4_K_M-mtp": "Q4_K_M",
    },
    "with and without a head": {
        f"{MYTHOS}-Q4_K_M": "Q4_K_M",
        f"{MYTHOS}-MTP-Q4_K_M": f"{MYTHOS}-MTP-Q4_K_M",
    },
    "importance matrices": {DEEPSEEK: DEEPSEEK, "imatrix_unsloth": None},
    "new types": {
        "Ternary-Bonsai-8B-PQ2_0": "PQ2_0",
        "Ternary-Bonsai-8B-Q2_0_g64": "Q2_0_G64",
        "gpt-oss-20b-MXFP4": "MXFP4",
    },
    "projectors": {
        "Qwen3-VL-Reranker-8B.Q4_K_M": "Q4_K_M",
        "Qwen3-VL-Reranker-8B.mmproj-f16": None,
        "gemma-4-E4B-it-mmproj": None,
    },
}


@pytest.mark.parametrize("tags", REPOSITORIES.values(), ids=REPOSITORIES)
def test_names_alone_give_the_models(tags):
    expected = {tag: [f"{stem}.gguf"] for stem, tag in tags.items() if tag}
    assert quants.by_quant([f"{stem}.gguf" for stem in tags]) == expected


def test_a_header_wins_over_a_name():
    kinds = {
        "laguna-s-2.1-DFlash-BF16.gguf": Kind.DRAFT_HEAD,
        "DeepSeek-V4-Flash-MTP-Q4K-Q8_0-F32.gguf": Kind.DRAFT_HEAD,
        "vision/MiniCPM-o-4_5-vision-F16.gguf": Kind.PROJECTOR,
        "MTP/whole-Q4_0.gguf": Kind.MODEL,
    }
    assert list(quants.by_quant(kinds, kinds)) == ["Q4_0"]


def test_of_two_splits_the_one_with_all_its_parts_is_taken():
    whole = [f"a-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    assert quants.by_quant(["a-Q8_0-00001-of-00002.gguf", *whole]) == {"Q8_0": whole}


@pytest.mark.parametrize(
    ("asked", "endings"),
    [
        ("compact", ["Compact"]),
        ("I-Compact", ["I-Compact"]),
        (f"{APEX}-I-Mini.gguf", ["I-Mini"]),
        ("I", ["I-Compact", "I-Mini"]),
        ("Comp", []),
    ],
)
def test_any_words_of_a_name_find_its_model(asked, endings):
    models = quants.by_quant([f"{APEX}-{end}.gguf" for end in ("Compact", "I-Compact", "I-Mini")])
    assert quants.matching(asked, models) == [f"{APEX}-{end}" for end in endings]


def test_an_unquantised_model_is_not_the_best_whatever_its_tag():
    assert quants.best({"a-7b-f16": 14, "a-7b-q8_0": 7}, 1 << 40, on_gpu=False) == "a-7b-q8_0"


def test_a_model_gets_its_own_projector():
    files = ["mmproj-LFM2-VL-1.6B-F16.gguf", "mmproj-LFM2-VL-450M-F16.gguf"]
    assert quants.projector_of("LFM2-VL-450M-Q8_0.gguf", files) == files[1]


@pytest.mark.parametrize(
    ("link", "quant"),
    [
        ("blob/main/Q8_0/a%20b.gguf", "Q8_0/a b.gguf"),
        ("resolve/main/a.gguf?download=true", "a.gguf"),
        ("tree/main/UD-IQ1_S", "UD-IQ1_S"),
        ("tree/main", ""),
    ],
)
def test_a_link_to_a_page_names_its_model(link, quant):
    assert pulled.split_name(f"https://huggingface.co/acme/X/{link}") == ("acme/X", quant)


@pytest.mark.parametrize(
    "link",
    [
        "https://huggingface.co/acme/X?show_file_info=Q8_0%2Fa.gguf",
        "https://huggingface.co/acme/X/tree/main?show_file_info=Q8_0/a.gguf&local-app=llama.cpp",
        "https://www.huggingface.co/acme/X/blob/main/Q8_0/a.gguf#top",
        "hf://acme/X/Q8_0/a.gguf",
    ],
)
def test_other_links_to_a_file_name_it_too(link):
    assert pulled.split_name(link) == ("acme/X", "Q8_0/a.gguf")


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (ggufs.model, Kind.MODEL),
        (ggufs.model_with_head, Kind.MODEL),
        (ggufs.head, Kind.DRAFT_HEAD),
        (lambda: ggufs.head("gemma4-assistant"), Kind.DRAFT_HEAD),
        (ggufs.projector, Kind.PROJECTOR),
        (ggufs.importance_matrix, Kind.IMPORTANCE_MATRIX),
        (ggufs.image_model, Kind.OTHER),
    ],
)
def test_a_files_first_bytes_tell_what_its_whole_header_does(make, kind):
    data = make()
    assert kind_of(parse_header(data)) is kind
    assert likely_kind(parse_opening(data[: 32 * 1024]), is_split=False) is kind


def test_an_opening_that_ends_anywhere_holds_only_whole_values():
    data = ggufs.head()
    whole = parse_header(data).metadata
    openings = list(filter(None, (parse_opening(data[:length]) for length in range(400))))
    assert any(opening.metadata for opening in openings)
    for opening in openings:
        assert opening.metadata.items() <= whole.items()
        assert not opening.has_all_metadata
