"""What llama.cpp's router and swapper are both given, and how they may differ."""

from typing import NamedTuple

from tests.support import ggufs
from tests.support.newcomer import gguf

COMMIT = "c" * 40


class Link(NamedTuple):
    target: str  # within the folder of models


def folder():
    """The files of --models-dir."""
    model, other, projector = gguf("tiny-a"), gguf("tiny-b"), gguf("tiny-mmproj")
    return {
        "deep/er/plain.gguf": other,  # it is older than its namesake at the top
        "plain.gguf": model,
        "Plain.gguf": other,
        "My Model (v2).gguf": model,
        "model.gguf": model,
        "twice.gguf.gguf": model,
        "link.gguf": Link("plain.gguf"),
        "why?.gguf": model,
        "embedder.gguf": ggufs.embedder(),
        **ggufs.split_model("parts"),
        "loose-Q4_0.gguf": model,
        "mmproj-loose-F16.gguf": projector,
        "mtp-lonely.gguf": model,
        "style.gguf": gguf("tiny-lora"),
        "half.gguf": model[:-100],
        ".hidden/a.gguf": model,
        "drafted/big-Q4_K_M.gguf": model,
        "drafted/mtp-big.gguf": other,
        "headed/large-Q8_0.gguf": ggufs.model_with_head(),
        "headed/mtp-large.gguf": ggufs.head(),
        "flashed/quick-Q8_0.gguf": model,
        "flashed/dflash-kquant.gguf": ggufs.head("dflash"),
        "wrong-head/narrow-Q8_0.gguf": model,
        "wrong-head/mtp-wide.gguf": ggufs.head(width=256),
        "seeing/eyes-Q8_0.gguf": model,
        "seeing/mmproj-another-name-F16.gguf": projector,
        "seeing-too": Link("seeing"),
        "blind/eyes-Q8_0.gguf": Link("seeing/eyes-Q8_0.gguf"),
        "suffixed/view.Q4_0.gguf": model,
        "suffixed/view.mmproj-f16.gguf": projector,
        "wrong-projector/small-Q8_0.gguf": model,
        "wrong-projector/mmproj-F16.gguf": ggufs.projector(width=256),
        "quants/many-Q4_0.gguf": model,
        "quants/many-Q8_0.gguf": other,
        "quants/mmproj-F16.gguf": projector,
        "mixed/first.gguf": model,
        "mixed/second.gguf": other,
        "mixed/mmproj.gguf": projector,
        "sharded/whole.gguf": other,
        **ggufs.split_model("sharded/giant"),
        "projectors/choosy.gguf": model,
        "projectors/mmproj-Q8_0.gguf": projector,
        "projectors/mmproj-F16.gguf": projector,
        "no-vision/text.gguf": model,
        "no-vision/mmproj.gguf": projector,
        "own-projector/mine.gguf": model,
        "own-projector/mmproj.gguf": projector,
        "replaced/old.gguf": model,
        "replaced/mmproj.gguf": projector,
        "tuned/base.gguf": model,
        "as-embedder/chatty.gguf": model,
    }


def cache():
    """The files of llama.cpp's cache, by repository."""
    model, other = gguf("tiny-a"), gguf("tiny-b")
    return {
        "acme/Dynamic-GGUF": {"Dynamic-UD-IQ3_XXS.gguf": model, "dynamic.q8_0.gguf": other},
        "acme/Apex-GGUF": {"Apex-APEX-I-Compact.gguf": model, "Apex-Q4_K_M-XL.gguf": other},
        "acme/Seeing-GGUF": {"Seeing-Q4_0.gguf": model, "mmproj-F16.gguf": gguf("tiny-mmproj")},
        "acme/Split-GGUF": ggufs.split_model("Q6_K/Split-Q6_K"),
        "acme/Whole-GGUF": {"whole-mtp-Q4_0.gguf": model},
    }


PRESETS = """
version = 1

[*]
top-k = 7
swa-full = true
cont-batching = false
logit-bias = 300-1

; A section for a folder, and others for two names of one file.
[tuned]
c = 512
temp = 0.25
swa-full = false
cont-batching = true
logit-bias = 301-1
alias = also-tuned, tuned
[plain]
top-k = 1
[link]
top-k = 2

[no-vision]
no-mmproj = true
[own-projector]
mmproj = {models}/seeing/mmproj-another-name-F16.gguf
[replaced]
model = {models}/Plain.gguf
[as-embedder]
embeddings = true
pooling = mean

[acme/Dynamic-GGUF:q8_0]
temp = 0.5
[acme/Dynamic-GGUF:UD-IQ3_XXS]
temp = 0.75

[own:7b-chat]
model = {models}/plain.gguf
samplers = min_p;top_k
ssl-cert-file = /nowhere
models-max = 1
[absent]
temp = 1
"""

# Presets files, in which M stands for a line that names a model.
GRAMMAR = {
    "line ends": "[a]\r\nM\rtop-k = 1\n\n \t\ntemp=2",
    "comments": "; x\n  # y\n[a] ; z\nM # w\ntop-k = 1;v\ntemp = 2\t#u",
    "odd characters in a comment": "; a\x0cb\u2028c\x85d\n[a]\nM",
    "odd characters in a value": "[a]\nM\nreverse-prompt = é\u2028 = [x] \\n 'y' \"z\" ${PATH}",
    "empty value": "[a]\nM\nreverse-prompt =",
    "JSON": '[a]\nM\nchat-template-kwargs = {"a": "b ; c"}',
    "a value like a flag": "[a]\nM\nseed = -1\nreverse-prompt = --x y",
    "odd names": "[a b/c]\nM\n[é]\nM\n[a=b]\nM\n[[c]\nM",
    "tags in names": "[a:ud-q4_k_xl]\nM\n[b:x-7b]\nM\ntop-k = 1\n[b:y-7b]\nM\ntop-k = 2",
    "no heading": "M\ntop-k = 1\n[a]\nM",
    "default by name": "version = 1\n[default]\nM",
    "late shared section": "[a]\nM\ntop-k = 1\n[*]\ntop-k = 2\ntemp = 3",
    "shared model": "[*]\nM\n[a]\ntop-k = 1\n[b]\ntop-k = 2",
    "repeated section": "[*]\ntemp = 1\n[a]\nM\ntop-k = 1\n[a]\nM\n[*]\nseed = 1",
    "repeated key": "[a]\nM\ntop-k = 1\ntop-k = 2",
    "two spellings": "[a]\nM\nctx-size = 1\nc = 2\nLLAMA_ARG_CTX_SIZE = 3",
    "a switch and its opposite": "[a]\nM\nno-warmup = true\nwarmup = true",
    "a switch with no value": "[a]\nM\nswa-full =\nno-warmup = maybe",
    "aliases": "[a]\nM\nalias = x , ,y,x",
    "a timeout with a unit": "[a]\nM\nstop-timeout = 5s",
    "a timeout that is none": "[a]\nM\nstop-timeout = soon",
    "one alias twice": "[a]\nM\nalias = x\n[b]\nM\nalias = x",
    "unknown key": "[a]\nM\nctx_size = 1",
    "key with dashes": "[a]\nM\n--ctx-size = 1",
    "key alone": "[a]\nM\nswa-full",
    "text after a heading": "[a] b\nM",
    "byte order mark": "\ufeff[a]\nM",
    "indented": "[a]\n  M",
    "spaces in a heading": "[ a ]\nM",
    "False": "[a]\nM\nwarmup = False",
    "yes": "[a]\nM\nno-warmup = yes",
    "negative variable": "[a]\nM\nLLAMA_ARG_NO_CONT_BATCHING = true",
}


class Allowed(NamedTuple):
    """A row of the manual's table, and the cases that show it: a name, and what differs."""

    router: str
    swapper: str
    gain: str
    cases: set[tuple[str, str]]


def _each(facets, *names):
    return {(name, facet) for name in names for facet in facets.split()}


ALLOWED = [
    Allowed(
        "It lists a folder's model under the folder's name, and a cached one under a single word.",
        "Those names work. It lists the file's name, or its whole quantisation, unless a section "
        "has the other name.",
        "Each quantisation has a name that says what it is.",
        _each("id", "My Model (v2)", "model", "twice", "parts-00001-of-00002", "drafted", "headed")
        | _each("id", "flashed", "wrong-head", "seeing", "seeing-too", "blind", "suffixed")
        | _each("id", "wrong-projector", "quants", "mixed", "sharded", "projectors", "own:CHAT")
        | _each("id", "acme/Apex-GGUF:COMPACT", "acme/Apex-GGUF:XL", "acme/Dynamic-GGUF:IQ3_XXS")
        | _each("id", "tags in names"),
    ),
    Allowed(
        "It serves one model of each folder, one level deep, and hides some by their names.",
        "It serves every whole model, also those of Ollama and LM Studio.",
        "Nothing has to be moved or renamed.",
        _each("extra", "deep", "mtp-lonely.gguf", "quants", "mixed", "sharded", "replaced")
        | _each("extra", "acme/Whole-GGUF"),
    ),
    Allowed(
        "It lists adapters, unfinished files, later parts and sections without a model.",
        "It skips them, and says why in the log.",
        "What is listed can be loaded.",
        _each("name", "style", "half", "parts-00002-of-00002", "absent"),
    ),
    Allowed(
        "It serves hidden folders, and names with `*` or `?`.",
        "It skips hidden folders, and writes `-` for those characters.",
        "A trash folder is not served, and no file's name acts as a pattern.",
        _each("name", ".hidden", "why?") | _each("extra", "why?.gguf"),
    ),
    Allowed(
        "A projector or a draft head of another size stops its model from loading.",
        "The model runs without it.",
        "The model works.",
        {("wrong-projector", "projector"), ("wrong-head", "draft")},
    ),
    Allowed(
        "It pairs no projector with a file at the top of the folder.",
        "It does if their names match.",
        "The model has vision.",
        _each("projector vision", "loose-Q4_0"),
    ),
    Allowed(
        "Of several projectors it takes the last in a folder, or in the cache the nearest in bits.",
        "It takes one of 16 bits.",
        "Vision loses no precision, and the choice never changes.",
        {("projectors", "projector")},
    ),
    Allowed(
        "It loads a folder's projector in spite of `no-mmproj`.",
        "It doesn't.",
        "The projector's memory is saved.",
        _each("projector vision", "no-vision"),
    ),
    Allowed(
        "An embedding model needs a section that says so.",
        "Its header is enough. Without a section, it takes no context or batch size from `[*]`.",
        "It embeds as it is, with small buffers.",
        _each("settings routes", "embedder"),
    ),
    Allowed(
        "Without `c`, a model takes the largest context that fits.",
        "A model that was found gets at most 32,768 tokens, as a flag.",
        "Other models fit beside it, and its snapshots stay valid.",
        {("found models", "context")},
    ),
    Allowed(
        "It misreads `False`, `yes`, `no` and `LLAMA_ARG_NO_` keys.",
        "They mean what they say.",
        "A switch is as you wrote it.",
        _each("settings", "False", "yes", "negative variable"),
    ),
    Allowed(
        "It refuses a byte order mark and indented keys, and keeps a space before a `]`.",
        "It accepts the first two, and drops the space.",
        "An editor's habits do no harm.",
        _each("accepted", "byte order mark", "indented") | _each("name", "spaces in a heading"),
    ),
]
