"""Ollama's prompt templates, which are in Go's template language, read into a tree. Pure.

llama-server runs only Jinja, so `go_to_jinja` translates a model's template for it. One that comes
with a request, or that lays out a gap in some code, is run by `go_rendering`.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

LONGEST = 64 * 1024  # characters
DEEPEST = 40
_STRING = r'"(?:[^"\\\n]|\\.)*+"|`[^`]*+`'
_ACTION = re.compile(
    rf"""\{{\{{(?P<trim_before>-\s)?
    (?:\s*+/\*.*?\*/\s*?|(?P<words>(?:{_STRING}|[^"`])*?))
    (?P<trim_after>\s-)?\}}\}}""",
    re.VERBOSE | re.DOTALL,
)
_WORD = re.compile(rf"{_STRING}|:=|\)(?:\.\w+)*|[(|,=]|[-$.\w]+|\S")
_PATH = re.compile(r"(?P<variable>\$\w*)?(?P<fields>(\.[A-Za-z_]\w*)*|\.)", re.ASCII)
_CONSTANTS = {"true": True, "false": False, "nil": None}
_SPACE = " \t\r\n"
# The fewest arguments of each function, and the most. None is for any number.
_FUNCTIONS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("and", "or", "index", "printf"), (1, None)),
    **dict.fromkeys(("not", "len", "json"), (1, 1)),
    **dict.fromkeys(("ne", "lt", "le", "gt", "ge"), (2, 2)),
    "eq": (2, None),
    "slice": (1, 3),
    "print": (0, None),
    "currentDate": (0, 1),
}
_VERB = re.compile(r"(%.)")


class TemplateError(ValueError):
    pass


@dataclass(frozen=True)
class Constant:
    value: str | int | bool | None


@dataclass(frozen=True)
class Variable:
    name: str  # with its $. The dot is a variable too


@dataclass(frozen=True)
class Field:
    of: "Expression"
    name: str


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Expression", ...]


Expression = Constant | Variable | Field | Call
DOT = Variable(".")


@dataclass(frozen=True)
class Output:
    value: Expression


@dataclass(frozen=True)
class Assignment:
    name: str
    value: Expression
    declares: bool


@dataclass(frozen=True)
class Block:
    kind: str  # if, with or range
    names: tuple[str, ...]  # of the variables that it declares
    value: Expression
    body: tuple["Node", ...]
    otherwise: tuple["Node", ...]


@dataclass(frozen=True)
class Jump:
    kind: Literal["break", "continue"]


Node = Output | Assignment | Block | Jump
Nodes = tuple[Node, ...]


def parse(source: str) -> Nodes:
    """Raises TemplateError."""
    if len(source) > LONGEST:
        raise TemplateError(f"it is longer than {LONGEST} characters")
    nodes, last = _nodes(deque(_pieces(source)), depth=0, in_loop=False)
    if last:
        raise TemplateError(f"its `{last[0]}` closes nothing")
    if fields_in(nodes) & {"Messages", "Response"}:
        return nodes
    return *nodes, Output(Field(DOT, "Response"))


def fields_in(part: Nodes | Node | Expression) -> set[str]:
    """The names of all the fields that it reads."""
    match part:
        case Field(of, name):
            return {name} | fields_in(of)
        case Output(value) | Assignment(_, value):
            return fields_in(value)
        case Block(_, _, value, body, otherwise):
            return fields_in(value) | fields_in(body) | fields_in(otherwise)
        case Call(_, parts) | (tuple() as parts):
            return set().union(*map(fields_in, parts))
    return set()


def up_to_response(nodes: Nodes) -> Nodes:
    """A template for one turn, without what follows the place of the reply."""
    return _cut(nodes)[0]


def _cut(nodes: Nodes) -> tuple[Nodes, bool]:
    """The nodes up to the first that writes the reply, and whether there is one."""
    for at, node in enumerate(nodes):
        if isinstance(node, Output) and "Response" in fields_in(node):
            return nodes[: at + 1], True
        if isinstance(node, Block):
            body, is_cut = _cut(node.body)
            if is_cut:
                return (*nodes[:at], replace(node, body=body, otherwise=())), True
            otherwise, is_cut = _cut(node.otherwise)
            if is_cut:
                return (*nodes[:at], replace(node, otherwise=otherwise)), True
    return nodes, False


def _pieces(source: str) -> Iterator[str | deque[str]]:
    """Its texts, and the words of each action."""
    at = 0
    trims = False
    while True:
        start = source.find("{{", at)
        text = source[at:] if start < 0 else source[at:start]
        if trims:
            text = text.lstrip(_SPACE)
        if start < 0:
            yield text
            return
        action = _ACTION.match(source, start)
        if action is None:
            raise TemplateError("an action in it is not closed")
        yield text.rstrip(_SPACE) if action["trim_before"] else text
        if action["words"] is not None:
            yield deque(_WORD.findall(action["words"]))
        trims = bool(action["trim_after"])
        at = action.end()


def _nodes(pieces: deque[str | deque[str]], depth: int, in_loop: bool) -> tuple[Nodes, deque[str]]:
    """The nodes up to the next `else` or `end`, and the words of that."""
    nodes: list[Node] = []
    while pieces:
        piece = pieces.popleft()
        if isinstance(piece, str):
            if piece:
                nodes.append(Output(Constant(piece)))
        elif piece and piece[0] in ("else", "end"):
            return tuple(nodes), piece
        elif piece and piece[0] in ("if", "with", "range"):
            nodes.append(_block(piece, pieces, depth + 1, in_loop))
        elif in_loop and list(piece) in (["break"], ["continue"]):
            nodes.append(Jump("break" if piece[0] == "break" else "continue"))
        elif len(piece) > 1 and piece[1] in (":=", "="):
            name = _variable_name(piece.popleft())
            declares = piece.popleft() == ":="
            nodes.append(Assignment(name, _whole_pipeline(piece), declares))
        else:
            nodes.append(Output(_whole_pipeline(piece)))
    return tuple(nodes), deque()


def _block(words: deque[str], pieces: deque[str | deque[str]], depth: int, in_loop: bool) -> Block:
    _check_depth(depth)
    kind = words.popleft()
    names = []
    while len(words) > 1 and words[1] in (",", ":="):
        names.append(_variable_name(words.popleft()))
        words.popleft()
    if len(names) > (2 if kind == "range" else 1):
        raise TemplateError(f"its `{kind}` declares too many variables")
    value = _whole_pipeline(words)
    body, last = _nodes(pieces, depth, in_loop or kind == "range")
    otherwise: Nodes = ()
    if list(last)[:2] in (["else", "if"], ["else", "with"]):
        last.popleft()
        return Block(kind, tuple(names), value, body, (_block(last, pieces, depth + 1, in_loop),))
    if list(last) == ["else"]:
        otherwise, last = _nodes(pieces, depth, in_loop)
    if list(last) != ["end"]:
        raise TemplateError(f"its `{kind}` has no `end`")
    return Block(kind, tuple(names), value, body, otherwise)


def _check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise TemplateError("it is nested too deeply")


def _variable_name(word: str) -> str:
    if not re.fullmatch(r"\$\w+", word):
        raise TemplateError(f"`{word}` is no variable")
    return word


def _whole_pipeline(words: deque[str]) -> Expression:
    value = _pipeline(words, depth=0)
    if words:
        raise TemplateError("a bracket in it closes nothing")
    return value


def _pipeline(words: deque[str], depth: int) -> Expression:
    value = _command(words, depth, piped=())
    while words and words[0] == "|":
        words.popleft()
        depth += 1
        value = _command(words, depth, piped=(value,))
    return value


def _command(words: deque[str], depth: int, piped: tuple[Expression, ...]) -> Expression:
    """A function with its arguments, of which the last may come through a pipe, or one value."""
    _check_depth(depth)
    function = words.popleft() if words and words[0] in _FUNCTIONS else ""
    operands = []
    while words and words[0] != "|" and not words[0].startswith(")"):
        operands.append(_operand(words, depth))
    operands += piped
    if function:
        return _call(function, tuple(operands))
    if len(operands) != 1:
        raise TemplateError("an action in it is empty, or gives arguments to a value")
    return operands[0]


def _call(function: str, arguments: tuple[Expression, ...]) -> Call:
    fewest, most = _FUNCTIONS[function]
    if len(arguments) < fewest or len(arguments) > (most or DEEPEST):
        raise TemplateError(f"it gives `{function}` the wrong number of arguments")
    if function == "printf":
        return Call("print", _formatted(*arguments))
    return Call(function, arguments)


def _formatted(form: Expression, *values: Expression) -> tuple[Expression, ...]:
    """What printf would write, as texts and values."""
    if not (isinstance(form, Constant) and isinstance(form.value, str)):
        raise TemplateError("swapper's `printf` takes only a fixed format")
    left = deque(values)
    parts: list[Expression] = []
    for piece in _VERB.split(form.value):
        if piece == "%%" or not piece.startswith("%"):
            parts.append(Constant(piece.replace("%%", "%")))
        elif piece in ("%s", "%v", "%d") and left:
            parts.append(left.popleft())
        elif piece == "%q" and left:
            parts.append(Call("json", (left.popleft(),)))
        else:
            raise TemplateError(f"swapper's `printf` can't fill in {piece}")
    return tuple(parts)


def _operand(words: deque[str], depth: int) -> Expression:
    word = words.popleft()
    if word == "(":
        inner = _pipeline(words, depth + 1)
        if not words:
            raise TemplateError("a bracket in it is not closed")
        return _with_fields(inner, words.popleft().removeprefix(")"))
    if word in _CONSTANTS:
        return Constant(_CONSTANTS[word])
    if word in _FUNCTIONS:
        return _call(word, ())
    if re.fullmatch(r"-?[0-9]{1,18}", word):
        return Constant(int(word))
    if re.fullmatch(_STRING, word):
        return Constant(_text(word))
    path = _PATH.fullmatch(word)
    if path is None:
        raise TemplateError(f"swapper doesn't know its `{word[:40]}`")
    return _with_fields(Variable(path["variable"] or "."), path["fields"])


def _with_fields(value: Expression, path: str) -> Expression:
    _check_depth(path.count("."))
    for name in filter(None, path.split(".")):
        value = Field(value, name)
    return value


def _text(quoted: str) -> str:
    if quoted.startswith("`"):
        return quoted[1:-1].replace("\r", "")
    try:
        text: str = json.loads(quoted, strict=False)
        text.encode()
    except ValueError:
        raise TemplateError(f"swapper can't read its text {quoted[:40]}") from None
    return text
