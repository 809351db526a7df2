"""Go's template language. tests/peers holds both ways of running it to the real Ollama."""

import pytest

from swapper.models import go_rendering, go_syntax, go_to_jinja
from tests.support.go_templates import BY_TURN, PROMPTS, TALK


@pytest.mark.parametrize(("template", "prompt"), PROMPTS.values(), ids=PROMPTS)
def test_what_a_template_lays_out(template, prompt):
    assert go_rendering.chat_prompt(go_syntax.parse(template), TALK, {}) == prompt


REFUSED = {
    "not closed": "{{ .Prompt",
    "has no `end`": "{{ if .Prompt }}",
    "closes nothing": "{{ end }}",
    "is not closed": "{{ (len .Prompt }}",
    "is empty": "{{ if }}{{ end }}",
    "doesn't know its `define`": '{{ define "x" }}{{ end }}',
    "doesn't know its `break`": "{{ break }}",
    "wrong number": "{{ eq .Prompt }}",
    "can't fill in %x": '{{ printf "%x" 1 }}',
    "is not declared": "{{ if .Prompt }}{{ $a := 1 }}{{ end }}{{ $a }}",
    "too deeply": "{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}",
    "nested too": "{{ if 1 }}" * 2000,
    "is nested": "{{ 1" + " | not" * 2000 + " }}",
    "too long for a command": "{{ . }}" * 9000,
    "longer than": "x" * 70_000,
}


@pytest.mark.parametrize(("words", "template"), REFUSED.items(), ids=REFUSED)
def test_what_can_not_be_read_is_named(words, template):
    with pytest.raises(go_syntax.TemplateError, match=words):
        go_to_jinja.translate(go_syntax.parse(template))


RUNAWAYS = {
    "loops": ("{{ range $.Messages }}" * 30 + "{{ end }}" * 30, "too many steps"),
    "doubling": ('{{ $a := "x" }}' + "{{ $a = print $a $a }}" * 60, "writes too much"),
    "a number's field": ("{{ (len .Prompt).Size }}", "wrongly"),
    "beyond a list": ("{{ index .Messages 99 }}", "wrongly"),
}


@pytest.mark.parametrize(("template", "words"), RUNAWAYS.values(), ids=RUNAWAYS)
def test_a_clients_template_is_stopped(template, words):
    with pytest.raises(go_syntax.TemplateError, match=words):
        go_rendering.chat_prompt(go_syntax.parse(template), TALK, {})


def test_a_translation_claims_no_ability_that_the_template_lacks():
    jinja = go_to_jinja.translate(go_syntax.parse(BY_TURN + "${PORT}"))
    assert [word for word in ("tools", "think", "reasoning", "${", "\n") if word in jinja] == []
