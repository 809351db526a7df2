"""A Go template as a Jinja template for llama-server, which lays out the same prompt.

Go's variables live in one namespace, as an assignment in a Jinja loop would end with the loop.
llama-server and swapper tell what a template can do by its words, so tools and thinking are only
mentioned if the Go template has them.
"""

from collections import ChainMap
from itertools import count

from swapper.models import go_syntax
from swapper.models.go_syntax import (
    Assignment,
    Block,
    Call,
    Constant,
    Expression,
    Field,
    Jump,
    Node,
    Nodes,
    Output,
    TemplateError,
    Variable,
)

Scope = ChainMap[str, str]  # Jinja's expression for each of Go's variables

LONGEST = 120_000  # bytes. Linux allows an argument a little more
_RENAMED = {
    "Thinking": "reasoning_content",
    "ToolCalls": "tool_calls",
    "ToolName": "name",
    "ToolCallID": "tool_call_id",
}
_OF_THE_REQUEST = {
    "Tools": "tools",
    "Think": "enable_thinking is true",
    "IsThinkSet": "enable_thinking is defined",
    "ThinkLevel": "reasoning_effort | default('')",
}
_MAPS = ("Arguments", "Properties")
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_AS_JSON = "tojson(separators=(',', ':'))"
# A dollar sign could start one of the config's macros.
_ESCAPES = str.maketrans(
    {"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t", "$": '$" ~ "', "\0": ""}
)

# Ollama joins neighbours of one role, and gives all the system messages as one text too.
_START = """
{% macro text(x) %}
    {% if x is string %}{{ x }}
    {% elif x is defined and x is not none %}{{ x | AS_JSON }}
    {% endif %}
{% endmacro %}
{% set v = namespace(messages=[], systems=[], system='', prompt='', response='') %}
{% for m in messages %}
    {% if m.role == 'system' %}{% set v.systems = v.systems + [m.content] %}{% endif %}
    {% if v.messages and v.messages[-1].role == m.role and m.role != 'tool' %}
        {% set both = text(v.messages[-1].content) ~ '\\n\\n' ~ text(m.content) %}
        {% set v.messages = v.messages[:-1] + [{'role': m.role, 'content': both KEPT}] %}
    {% else %}{% set v.messages = v.messages + [m] %}
    {% endif %}
{% endfor %}
"""
_ALL_AT_ONCE = """
{% set v.system = v.systems | join('\\n\\n') %}
{{ whole(ROOT) }}
"""
# An older template lays out one turn, and ends at the reply in the last one.
_TURN_BY_TURN = """
{% for m in v.messages %}
    {% if m.role == 'system' and (v.prompt or v.response) or m.role == 'user' and v.response %}
        {{ whole(ROOT) }}
        {% set v.system = '' %}{% set v.prompt = '' %}{% set v.response = '' %}
    {% endif %}
    {% if m.role == 'system' %}{% set v.system = m.content %}
    {% elif m.role == 'user' %}{% set v.prompt = m.content %}
    {% elif m.role == 'assistant' %}{% set v.response = m.content %}
    {% endif %}
{% endfor %}
{{ opening(ROOT) }}
"""


def translate(nodes: Nodes) -> str:
    """It is one line. Raises TemplateError."""
    used = go_syntax.fields_in(nodes)
    root = {name: f"v.{name}" for name in ("messages", "system", "prompt", "response")}
    root |= {_key(name): value for name, value in _OF_THE_REQUEST.items() if name in used}
    entries = ", ".join(f"'{name}': {value}" for name, value in root.items())
    kept = [_key(name) for name in ("Thinking", "ToolCalls") if name in used]
    start = _one_line(_START).replace("AS_JSON", _AS_JSON)
    start = start.replace(" KEPT", "".join(f", '{key}': v.messages[-1].{key}" for key in kept))
    macros = _macro("whole", nodes)
    end = _ALL_AT_ONCE
    if "Messages" not in used:
        macros += _macro("opening", go_syntax.up_to_response(nodes))
        end = _TURN_BY_TURN
    jinja = start + macros + _one_line(end).replace("ROOT", f"{{{entries}}}")
    if len(jinja.encode()) > LONGEST:
        raise TemplateError("its translation is too long for a command line")
    return jinja


def _one_line(jinja: str) -> str:
    return "".join(map(str.strip, jinja.splitlines()))


def _macro(name: str, nodes: Nodes) -> str:
    body = _Writer().nodes(nodes, ChainMap({"$": "root", ".": "root"}))
    return _tag(f"macro {name}(root)") + body + _tag("endmacro")


def _key(field: str) -> str:
    return _RENAMED.get(field, field.lower())


def _tag(words: str) -> str:
    return "{% " + words + " %}"


class _Writer:
    def __init__(self) -> None:
        self._numbers = count()

    def nodes(self, nodes: Nodes, outer: Scope) -> str:
        scope = outer.new_child()
        jinja = ""
        guards = 0
        for node in nodes:
            jinja += self._node(node, scope)
            if _may_jump(node):
                jinja += _tag(f"if not {scope['continue']}")
                guards += 1
        return jinja + _tag("endif") * guards

    def _node(self, node: Node, scope: Scope) -> str:
        match node:
            case Output(value):
                return "{{ " + _as_text(value, scope) + " }}"
            case Jump(kind):
                return _tag(f"set {scope[kind]} = true") + _tag(f"set {scope['continue']} = true")
            case Assignment(name, value, declares=True):
                return self._declare(name, _expression(value, scope), scope)
            case Assignment(name, value):
                return _tag(
                    f"set {_expression(Variable(name), scope)} = {_expression(value, scope)}"
                )
        assert isinstance(node, Block)
        return self._block(node, scope.new_child())

    def _declare(self, name: str, value: str, scope: Scope) -> str:
        scope[name] = f"v.x{next(self._numbers)}"
        return _tag(f"set {scope[name]} = {value}")

    def _block(self, block: Block, scope: Scope) -> str:
        value = _expression(block.value, scope)
        start = ""
        inner = scope.new_child()
        if block.kind == "range":
            body = self._loop(block, value, inner)
        else:
            start = "".join([self._declare(name, value, scope) for name in block.names])
            dot = self._declare(".", value, inner) if block.kind == "with" else ""
            body = dot + self.nodes(block.body, inner)
        if block.otherwise:
            body += _tag("else") + self.nodes(block.otherwise, scope)
        return start + _tag(f"if {value}") + body + _tag("endif")

    def _loop(self, block: Block, over: str, scope: Scope) -> str:
        if isinstance(block.value, Field) and block.value.name in _MAPS:
            start = _tag(f"for key, item in {over} | dictsort")
            values = ["key", "item"]
        else:
            start = _tag(f"for item in {_as_sequence(block.value, scope)}")
            values = ["loop.index0", "item"]
        start += self._declare(".", "item", scope)
        for name in reversed(block.names):
            start += self._declare(name, values.pop(), scope)
        if not any(map(_may_jump, block.body)):
            return start + self.nodes(block.body, scope) + _tag("endfor")
        # At its own `break` and `continue`, llama-server drops what the round has written.
        start = self._declare("break", "false", scope) + start
        start += self._declare("continue", scope["break"], scope) + _tag(f"if not {scope['break']}")
        return start + self.nodes(block.body, scope) + _tag("endif") + _tag("endfor")


def _may_jump(node: Node) -> bool:
    """Whether it may end this round of the loop that it is in."""
    if isinstance(node, Block):
        inside = node.otherwise if node.kind == "range" else node.body + node.otherwise
        return any(map(_may_jump, inside))
    return isinstance(node, Jump)


def _as_text(value: Expression, scope: Scope) -> str:
    if isinstance(value, Constant) and isinstance(value.value, str):
        return _expression(value, scope)
    return f"text({_expression(value, scope)})"


def _expression(value: Expression, scope: Scope) -> str:
    match value:
        case Constant(str(text)):
            return f'("{text.translate(_ESCAPES)}")'
        case Constant(other):
            return f"({str(other).lower()})"
        case Variable(name):
            if name not in scope:
                raise TemplateError(f"its variable {name} is not declared")
            return scope[name]
        case Field(of, name):
            return f"{_expression(of, scope)}['{_key(name)}']"
    assert isinstance(value, Call)
    if value.function == "print":
        return "(" + " ~ ".join(["''", *(_as_text(part, scope) for part in value.arguments)]) + ")"
    read = _as_sequence if value.function in ("len", "index") else _expression
    return f"({_call(value.function, [read(one, scope) for one in value.arguments])})"


def _as_sequence(value: Expression, scope: Scope) -> str:
    """Ollama holds the type of a tool's parameter as a list, even if the request has one word."""
    jinja = _expression(value, scope)
    if isinstance(value, Field) and value.name == "Type":
        return f"([{jinja}] if {jinja} is string else {jinja})"
    return jinja


def _call(function: str, arguments: list[str]) -> str:
    if function == "currentDate":
        return "strftime_now('%Y-%m-%d')"
    first, *rest = arguments
    match function:
        case "and" | "or":
            return f" {function} ".join(arguments)
        case "not":
            return f"not {first}"
        case "eq":
            return f"{first} in [{', '.join(rest)}]" if rest[1:] else f"{first} == {rest[0]}"
        case "len":
            return f"({first} or '') | length"
        case "json":
            return f"{first} | {_AS_JSON}"
        case "index":
            return first + "".join(f"[{key}]" for key in rest)
        case "slice":
            start, end = [*rest, "", ""][:2]
            return f"{first}[{start or 0}:{end}]"
    return f"{first} {_COMPARISONS[function]} {rest[0]}"
