"""The expressions of a `matrix`, written out as the combinations that they allow."""

import re
from collections.abc import Callable, Iterable, Mapping

Combinations = list[frozenset[str]]

MAX_DEPTH = 64
ORPHANS = "+auto:orphans"  # any one of the models that no set names
words_of = re.compile(r"[&|()]|[^\s&|()]+").findall


class MatrixError(ValueError):
    def __init__(self, set_name: str, message: str) -> None:
        super().__init__(message)
        self.set_name = set_name


def expand(
    sets: Mapping[str, str],
    model_of: Callable[[str], str | None],
    models: Iterable[str],
    limit: int,
) -> Combinations:
    """In llama-swap's order, which breaks ties: sets by name, each after those that it uses."""
    words = {word for text in sets.values() for word in words_of(text)}
    operands = words - {*"&|()", ORPHANS} - {f"+{name}" for name in sets}
    orphans = sorted(set(models).difference(map(model_of, operands)))
    expander = _Expander(sets, model_of, orphans, limit)
    for name in sorted(sets):
        expander.named(name)
    return list(dict.fromkeys(c for found in expander.done.values() for c in found))


class _Expander:
    """A term with no combinations, as when there are no orphans, drops out of its expression."""

    def __init__(
        self,
        sets: Mapping[str, str],
        model_of: Callable[[str], str | None],
        orphans: list[str],
        limit: int,
    ) -> None:
        self.orphans = orphans
        self.sets = sets
        self.model_of = model_of
        self.limit = limit
        self.done: dict[str, Combinations] = {}
        self.open: list[str] = []
        self.depth = 0
        self.work = 0

    def fail(self, message: str) -> MatrixError:
        return MatrixError(self.open[-1], message)

    def named(self, name: str) -> Combinations:
        if name in self.open:
            raise self.fail(f"+{name} leads back to this set. Remove it")
        if name not in self.done:
            self.open.append(name)
            tokens = words_of(self.sets[name])[::-1]
            found = self.either(tokens)
            if tokens:
                raise self.fail(f'"{tokens[-1]}" is out of place. Join names with & or |')
            self.done[self.open.pop()] = found
        return self.done[name]

    def either(self, tokens: list[str]) -> Combinations:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.fail(f"this is nested over {MAX_DEPTH} levels deep. Flatten it")
        found = list(self.together(tokens))
        while tokens and tokens[-1] == "|":
            tokens.pop()
            found += self.together(tokens)
        self.depth -= 1
        return list(dict.fromkeys(found))

    def together(self, tokens: list[str]) -> Combinations:
        found = self.operand(tokens)
        while tokens and tokens[-1] == "&":
            tokens.pop()
            other = self.operand(tokens)
            self.spend(len(found) * len(other))
            found = list(dict.fromkeys(a | b for a in found for b in other)) or found or other
        return found

    def operand(self, tokens: list[str]) -> Combinations:
        token = tokens.pop() if tokens else ""
        if token in ("", "&", "|", ")"):
            raise self.fail("a name is missing. Put one on each side of & and |")
        if token == "(":
            found = self.either(tokens)
            if not tokens or tokens.pop() != ")":
                raise self.fail("a bracket is not closed. Add the )")
        elif token.startswith("+") and token[1:] in self.sets:
            found = self.named(token[1:])
        elif token == ORPHANS:
            found = [frozenset({orphan}) for orphan in self.orphans]
        elif model := self.model_of(token):
            found = [frozenset({model})]
        else:
            raise self.fail(f'"{token}" is no var, model id or +set. Check its spelling')
        self.spend(len(found))
        return found

    def spend(self, count: int) -> None:
        self.work += count
        if self.work > self.limit:
            raise self.fail(
                f"the matrix makes over {self.limit} combinations. "
                "Use `budget` in its place, or raise limits.matrixCombinations"
            )
