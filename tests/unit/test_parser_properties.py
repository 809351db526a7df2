"""The parsers that swapper wrote, each against a slower or another way of getting the answer."""

import contextlib
import itertools
import json
import shlex

import gguf as reference
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swapper.api.dialects import sse
from swapper.api.dialects.replies import ReplyReader
from swapper.api.guards.json_size import measure
from swapper.config import document, matrix
from swapper.config.command import split_script
from swapper.config.decoding import decode, keys_of
from swapper.config.macros import Expander
from swapper.config.problems import ConfigError, Report
from swapper.config.types import Config, Model
from swapper.engines.llama.gguf import GgufError, parse_header, read_header
from tools import tiny_gguf

HEADER_SIZE = 12_000


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    tiny_gguf.hybrid(path := tmp_path_factory.mktemp("model") / "hybrid.gguf")
    return path


@given(st.lists(st.text(" \t'\"\\$#ab", max_size=6), max_size=5))
def test_quoted_words_come_back_whole(words):
    assert split_script(shlex.join(["run", *words, "end"])) == ("run", *words, "end")


@given(st.text(" '\"\\ab", max_size=14))
def test_splitting_agrees_with_shlex_wherever_that_has_an_answer(text):
    ours = split_script(text + " end")
    with contextlib.suppress(ValueError):
        assert list(ours) == shlex.split(text + " end")


NAMES = "abcd"
macro_texts = st.lists(
    st.sampled_from([*(f"${{{n}}}" for n in NAMES), "x", " ", "y"]), max_size=4
).map("".join)


@given(st.dictionaries(st.sampled_from(NAMES), macro_texts), macro_texts)
def test_macros_expand_as_one_pass_from_last_to_first(macros, text):
    expected = text
    for name, value in reversed(macros.items()):
        expected = expected.replace(f"${{{name}}}", value)
    root = document.parse(json.dumps({"macros": macros, "k": text}).encode(), "c", 1 << 20)
    report = Report()
    try:
        expanded = Expander(report, {"k": keys_of(Config)["models"]}, 1 << 20).document(root)
    except ConfigError:
        assert any(f"${{{name}}}" in value for name, value in macros.items())
    else:
        assert (expanded.entries["k"].text, bool(report.errors)) == (expected, "$" in expected)


expressions = st.recursive(
    st.sampled_from(NAMES),
    lambda inner: (
        st.tuples(inner, st.sampled_from(["&", " | "]), inner).map("".join)
        | inner.map("({})".format)
    ),
    max_leaves=8,
)


@given(expressions)
def test_a_matrix_means_what_its_boolean_expression_does(text):
    combinations = matrix.expand({"s": text}, str, (), 10_000)
    for values in itertools.product([False, True], repeat=len(NAMES)):
        running = dict(zip(NAMES, values, strict=True))
        assert eval(text, {}, running) == any(all(map(running.get, c)) for c in combinations)


@given(st.text("ab&|()+s ", max_size=12))
def test_any_other_matrix_text_is_refused_in_words(text):
    try:
        assert all(matrix.expand({"s": text}, {"a": "a", "b": "b"}.get, "abc", 10_000))
    except matrix.MatrixError as error:
        assert error.set_name == "s"


def values(keys, leaves):
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=10,
    )


config_keys = st.sampled_from(
    [*keys_of(Config), *keys_of(Model), "members", "sets", "pins", "slots"]
)
config_leaves = (
    st.none() | st.booleans() | st.integers(-2, 9) | st.sampled_from(["", "a", "1e9", "http://["])
)


@given(st.dictionaries(config_keys, values(config_keys, config_leaves), max_size=3))
def test_any_document_gives_a_config_or_errors(data):
    report = Report()
    config = decode(document.parse(json.dumps(data).encode(), "c", 1 << 20), Config, "", report)
    assert report.errors or isinstance(config, Config)


@given(
    st.lists(st.tuples(st.integers(4, HEADER_SIZE - 1), st.integers(0, 255)), max_size=4),
    st.integers(0, HEADER_SIZE),
)
def test_a_damaged_header_is_read_or_refused(hybrid, changes, length):
    data = bytearray(hybrid.read_bytes()[:HEADER_SIZE])
    for at, byte in changes:
        data[at % 600 if at % 2 else at] = byte
    with contextlib.suppress(GgufError):
        assert all(size >= 0 for size in parse_header(bytes(data[:length])).tensors.values())


def test_a_header_reads_as_the_gguf_package_reads_it(hybrid):
    ours, theirs = read_header(hybrid), reference.GGUFReader(hybrid)
    assert ours.tensors == {tensor.name: tensor.n_bytes for tensor in theirs.tensors}
    assert ours.metadata == {
        n: f.contents() for n, f in theirs.fields.items() if not n.startswith("GGUF.")
    }


@given(
    st.lists(st.text("aé{:", min_size=1, max_size=4), max_size=5),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
    st.data(),
)
def test_events_are_whole_however_the_bytes_are_cut(texts, end, has_notes, data):
    note = f": note{end}" * has_notes
    stream = "".join(f"{note}data: {text}{end}{end}" for text in texts).encode() + b"data: half"
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    splitter = sse.Splitter()
    passed = [splitter.feed(stream[a:b]) for a, b in itertools.pairwise([0, *cuts, len(stream)])]
    assert [payload.decode() for events in passed for payload in sse.payloads(events)] == texts
    assert (splitter.rest(), b"".join(passed) + b"data: half") == (b"data: half", stream)


reply_keys = st.sampled_from(
    ["choices", "delta", "content", "usage", "response", "output", "error", "timings", "tool_calls"]
)


@given(
    st.lists(values(reply_keys, st.none() | st.integers(0, 9) | st.text(max_size=2)), max_size=3)
)
def test_any_reply_can_be_read(pieces):
    reader = ReplyReader()
    for piece in pieces:
        reader.read(json.dumps(piece).encode())
    assert isinstance(reader.text(), bytes)


@given(
    values(st.text('[{":\\', max_size=3), st.text('[{}]",\\\nx', max_size=9) | st.integers()),
    st.integers(1, 30),
)
def test_a_json_text_is_measured_in_pieces_of_any_size(value, piece_size):
    def size(value):
        if not isinstance(value, dict | list):
            return 0, 0, 1
        inner = [size(v) for v in (value.values() if isinstance(value, dict) else value)]
        depths, objects, counts = zip((0, 0, not value), *inner, strict=True)
        names = len(value) * isinstance(value, dict)
        return 1 + max(depths), 1 + sum(objects), 1 + names + sum(counts)

    assert list(measure(json.dumps(value).encode(), piece_size))[-1] == size(value)
