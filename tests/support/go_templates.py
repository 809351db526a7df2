"""Prompt templates in Go's template language, in the styles that Modelfiles have."""

# It lays out what the Jinja template in the tiny models' files does.
AS_THE_FILES = "{{ range .Messages }}[{{ .Role }}]{{ .Content }}\n{{ end }}[assistant]"
BY_TURN = "{{ if .System }}<s:{{ .System }}>{{ end }}Q: {{ .Prompt }}\nA: {{ .Response }}<end>\n"
FILLS = "{{- if .Suffix }}<pre>{{ .Prompt }}<suf>{{ .Suffix }}<mid>{{ else }}{{ .Prompt }}{{ end }}"
INTRICATE = r"""{{- /* a comment, with }} in it */ -}}
{{- $seen := "" }}{{ $users := false }}
{{- with .System }}{{ printf "%s|%q|%d%%" . "$x" (len $.Messages) }}{{ else }}none{{ end }}
{{- range $i, $m := .Messages }}
    {{- $last := eq (len (slice $.Messages $i)) 1 }}
    {{- if eq .Role "system" "developer" }}{{ continue }}
    {{- else if and (ne $m.Role "assistant") (not $last) }}{{ $seen = print $seen "+" .Content }}
    {{- else if gt $i 9 }}{{ break }}
    {{- end }} {{ $i }}:{{ .Content | json }}{{ $last }}
    {{- if eq .Role `user` }}{{ $users = true }}{{ end }}
{{- else }}empty
{{- end }}
{{ or $seen "\"{%\t\\" }} {{ (index .Messages 0).Role }} ${PORT} {{ $users -}}
  {# }} >"""

_TOOLS = """{{- if .Tools }}<|im_start|>system
You may call these:{{ range .Tools }}
{{ .Function.Name }}{{ end }}<|im_end|>
{{ end }}"""
_CALLS = """{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}"""
_MESSAGES = """{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "tool" }}<|im_start|>user
<tool_response>{{ .Content }}</tool_response><|im_end|>
{{ else if eq .Role "assistant" }}<|im_start|>assistant
THOUGHT{{ .Content }}CALLS{{ if not $last }}<|im_end|>
{{ end }}
{{- else }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}
{{- if and $last (ne .Role "assistant") }}<|im_start|>assistant
UNTHINKING{{ end }}
{{- end }}""".replace("CALLS", _CALLS)
CHATML = _TOOLS + _MESSAGES.replace("THOUGHT", "").replace("UNTHINKING", "")
THINKS = _TOOLS + _MESSAGES.replace(
    "THOUGHT", "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}"
).replace("UNTHINKING", "{{ if and $.IsThinkSet (not $.Think) }}<think></think>{{ end }}")

TALK = [("system", "S"), ("user", "U1"), ("user", "U2"), ("assistant", "A"), ("user", "U3")]
PROMPTS = {  # a template, and what Ollama makes of TALK with it
    "by turns": (BY_TURN, "<s:S>Q: U1\n\nU2\nA: A<end>\nQ: U3\nA: "),
    "with no place for the reply": ("<{{ .Prompt }}>", "<U1\n\nU2>A<U3>"),
    "text before a jump": (
        '{{ range .Messages }}{{ if eq .Role "system" }}!{{ continue }}{{ end }}{{ .Role }}'
        '{{ if eq .Role "assistant" }}.{{ break }}{{ end }},{{ end }}',
        "!user,assistant.",
    ),
    "intricate": (
        INTRICATE,
        'S|"$x"|4% 1:"U1\\n\\nU2"false 2:"A"false 3:"U3"true\n+U1\n\nU2 system ${PORT} true{# }} >',
    ),
}
