"""Running a Go template here. It may be a client's, so its steps and its output are limited."""

import json
import operator
from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import groupby
from typing import Any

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

MOST_STEPS = 50_000
MOST_CHARACTERS = 1 << 24  # of all the texts that it makes

Scope = ChainMap[str, Any]
Turn = tuple[str, str]  # a role and its text
_COMPARISONS = {name: getattr(operator, name) for name in ("ne", "lt", "le", "gt", "ge")}


def chat_prompt(nodes: Nodes, messages: Sequence[Turn], more: Mapping[str, Any]) -> str:
    """`more` has the other fields that it may read, and `currentDate`. Raises TemplateError."""
    run = _Run(more)
    joined = _joined(messages)
    if "Messages" in go_syntax.fields_in(nodes):
        system = "\n\n".join(text for role, text in messages if role == "system")
        listed = [{"Role": role, "Content": text} for role, text in joined]
        return run.text(nodes, {"System": system, "Messages": listed})
    prompt = ""
    turn: dict[str, str] = {}
    for role, text in joined:
        starts_anew = role == "user" and turn.get("Response")
        if starts_anew or (role == "system" and (turn.get("Prompt") or turn.get("Response"))):
            prompt += run.text(nodes, turn)
            turn = {}
        turn[{"system": "System", "user": "Prompt", "assistant": "Response"}.get(role, "")] = text
    return prompt + run.text(go_syntax.up_to_response(nodes), turn)


def gap_prompt(nodes: Nodes, before: str, after: str, more: Mapping[str, Any]) -> str:
    """The prompt for what lies between two texts. Raises TemplateError."""
    return _Run(more).text(nodes, {"Prompt": before, "Suffix": after})


def _joined(messages: Sequence[Turn]) -> list[Turn]:
    neighbours = groupby(messages, key=operator.itemgetter(0))
    return [(role, "\n\n".join(text for _, text in turns)) for role, turns in neighbours]


class _Run:
    def __init__(self, more: Mapping[str, Any]) -> None:
        self._more = more
        self._steps = 0
        self._characters = 0
        self._written: list[str] = []

    def text(self, nodes: Nodes, fields: Mapping[str, Any]) -> str:
        root = {**self._more, **fields}
        self._written = []
        try:
            self._nodes(nodes, ChainMap({"$": root, ".": root}))
        except (TypeError, LookupError) as error:
            raise TemplateError(f"it uses a value wrongly ({error})") from None
        return "".join(self._written)

    def _spend(self, characters: int = 0) -> None:
        self._steps += 1
        self._characters += characters
        if self._steps > MOST_STEPS or self._characters > MOST_CHARACTERS:
            raise TemplateError("it takes too many steps, or writes too much")

    def _nodes(self, nodes: Nodes, outer: Scope) -> Jump | None:
        self._spend()
        scope = outer.new_child()
        for node in nodes:
            if jump := self._node(node, scope):
                return jump
        return None

    def _node(self, node: Node, scope: Scope) -> Jump | None:
        match node:
            case Jump():
                return node
            case Block():
                return self._block(node, scope.new_child())
            case Output(value):
                self._written.append(self._as_text(self._value(value, scope)))
            case Assignment(name, value, declares):
                holder = scope if declares else _holder_of(name, scope)
                holder[name] = self._value(value, scope)
        return None

    def _block(self, block: Block, scope: Scope) -> Jump | None:
        value = self._value(block.value, scope)
        scope.update(dict.fromkeys(block.names, value))
        if not value:
            return self._nodes(block.otherwise, scope)
        if block.kind == "with":
            scope["."] = value
        if block.kind != "range":
            return self._nodes(block.body, scope)
        for index, item in enumerate(value):
            scope.update(zip(reversed(block.names), (item, index), strict=False))
            scope["."] = item
            if self._nodes(block.body, scope) == Jump("break"):
                break
        return None

    def _as_text(self, value: Any) -> str:
        if value is None:
            return ""
        if not isinstance(value, str):
            return self._as_json(value)
        self._spend(len(value))
        return value

    def _as_json(self, value: Any) -> str:
        return self._as_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")))

    def _value(self, value: Expression, scope: Scope) -> Any:
        self._spend()
        match value:
            case Constant(constant):
                return constant
            case Variable(name):
                return _holder_of(name, scope)[name]
            case Field(of, name):
                return dict.get(self._value(of, scope), name, "")
        assert isinstance(value, Call)
        if value.function in ("and", "or"):  # which stop at the first argument that decides
            for argument in value.arguments:
                last = self._value(argument, scope)
                if bool(last) == (value.function == "or"):
                    break
            return last
        return self._call(value.function, [self._value(one, scope) for one in value.arguments])

    def _call(self, function: str, arguments: list[Any]) -> Any:
        if function == "currentDate":
            return self._more[function]
        if function == "print":
            return "".join(map(self._as_text, arguments))
        first, *rest = arguments
        if function in ("eq", "slice", *_COMPARISONS) and isinstance(first, str | list):
            self._spend(len(first))
        match function:
            case "not":
                return not first
            case "eq":
                return first in rest
            case "len":
                return len(first)
            case "json":
                return self._as_json(first)
            case "index":
                return reduce(operator.getitem, rest, first)
            case "slice":
                return first[slice(*[*rest, None, None][:2])]
        return _COMPARISONS[function](first, *rest)


def _holder_of(name: str, scope: Scope) -> Any:
    for holder in scope.maps:
        if name in holder:
            return holder
    raise TemplateError(f"its variable {name} is not declared")
