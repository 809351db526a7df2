"""Where swapper may differ from Ollama. docs/ollama.md has a row for each, with the user's gain.

Each has pairs of patterns: one for the names of cases, and one for the facts that differ in them.
A difference in the status is the fact `OLLAMA'S -> SWAPPER'S`.
"""

CONTENT = r"message\.content"

ALLOWED = {
    "a chat that is too long": [("a chat that is too long", "200 -> 400")],
    "`num_ctx`, `num_gpu` and other options that are not for sampling": [
        ("a larger num_ctx", "200 -> 400")
    ],
    "a sampling parameter that nobody sets": [("repeat_penalty left out", CONTENT)],
    "no `keep_alive`": [("ps with no keep_alive", r".*\.expires_at")],
    "`context`": [
        (".*", "context"),
        ("client: context", "response"),  # Ollama leaves out what ends the earlier reply
        ("context from elsewhere", "200 -> 400"),
    ],
    "a `TEMPLATE`, where the file's own has tools or thinking": [
        ("agent: .*", "prompt_eval_count")
    ],
    "no `TEMPLATE`": [
        ("no TEMPLATE", f"{CONTENT}|(prompt_)?eval_count"),
        ("show with no TEMPLATE", r"template|modelfile\.rest"),
    ],
    "`MESSAGE` with a chat's own system prompt": [("a chat's own system prompt", CONTENT)],
    "`think` that the model can't follow": [
        ("think for a model that can't", "400 -> 200"),
        ("think by an unknown level", "400 -> 200"),
    ],
    "`suffix` with no place in the template, or with no prompt": [
        ("suffix with no template for it", "400 -> 200"),
        ("suffix with no prompt", "response|done_reason"),
        ("show|show a projector", "template"),
    ],
    "`images` for a text model": [("images for a text model", "200 -> 400")],
    "a WebP image": [("a WebP image", "500 -> 200")],
    "a wrong option, format, template, image or text": [
        ("an option of the wrong type|stop of the wrong type|format that is unknown", "500 -> 400"),
        ("a request's template that is broken|an image that is none", "500 -> 400"),
        ("old embeddings of a long text", "500 -> 400"),
    ],
    "embeddings from a chat model": [("embed with a chat model", "200 -> 501")],
    "a text that `/api/embed` cuts": [("embed a long text", r"prompt_eval_count|.*\.ends\.\d")],
    "too long a text or too many `dimensions` in `/v1/embeddings`": [
        ("v1 embeddings of a long text", "200 -> 400"),
        ("v1 embeddings to too many dimensions", "200 -> 400"),
    ],
    "`/v1/completions`": [("v1 completion", r"choices\.0\.text|usage\.(prompt|total)_tokens")],
    "`usage` in `/v1/responses` and `/v1/messages`": [
        ("v1 responses.*", r".*\.cached_tokens"),
        ("v1 messages.*", r"(message\.)?usage\.input_tokens"),
    ],
    "`/api/show`": [
        ("(client: )?show.*", r"model_?info\.llama\.context_length"),
        ("(client: )?show.*", r"modelfile\.sources"),
    ],
    "`/api/pull` of a model that is there": [("pull of a served model", "500 -> 200")],
    "`/api/create`, `/api/copy`, `/api/push`, `/api/blobs` and `/api/delete`": [
        ("create|copy", "200 -> 501"),
        ("push", "500 -> 501"),
        ("blob", "404 -> 501"),
        ("delete", "200 -> 403"),
    ],
    "who may pull and delete": [("delete through a proxy", "200 -> 403")],
    "web pages on localhost": [("tags from a page on localhost", "200 -> 403")],
    "web search, signing in and cloud models": [("web search", "403 -> 404")],
}

# These are habits of llama.cpp's build 9222.
ON_THE_OLD_BUILD = [
    ("v1 responses, streamed", "(content|output)_index"),
    ("v1 embeddings of nothing", "400 -> 500"),
]
