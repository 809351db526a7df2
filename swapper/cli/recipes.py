"""The settings that connect each client to a swapper. Pure."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from swapper.system import shell

KEY_VARIABLE = "SWAPPER_API_KEY"
LONGEST_REPLY = 32000  # what opencode and Claude Code ask for by themselves
TIMEOUT_MS = 3_600_000  # a swap and a long prompt outlast the clients' own few minutes


class Served(NamedTuple):
    name: str
    context: int | None
    kind: str | None  # None if it is not known
    aliases: Sequence[str] = ()
    is_default: bool = False

    @property
    def may_chat(self) -> bool:
        return self.kind in ("chat", None)

    @property
    def longest_reply(self) -> int:
        """Clients keep this much of the context free, so more would leave little for the prompt."""
        return min(LONGEST_REPLY, (self.context or 0) // 4)


@dataclass(frozen=True)
class Setup:
    url: str
    models: Sequence[Served]
    main: Served
    needs_key: bool  # a recipe then names the variable, and never holds the key
    editor: Served | None = None

    @property
    def base_url(self) -> str:
        return f"{self.url}/v1"

    @property
    def chat_models(self) -> list[Served]:
        others = (m for m in self.models if m.may_chat and m.name != self.main.name)
        return [self.main, *others]

    @property
    def side(self) -> Served:
        """For titles and summaries: whichever model is loaded."""
        usual = self.editor or self.main
        return usual._replace(name=f"warm:{usual.name}")

    @property
    def key_in_shell(self) -> str:
        return shell.value_of(KEY_VARIABLE) if self.needs_key else "none"

    def key_as(self, variable: str) -> str:
        """The line that gives a client's variable the key."""
        value = KEY_VARIABLE if self.needs_key else "none"
        return shell.set_variable(variable, value, is_variable=self.needs_key) + "\n"


def aider(setup: Setup) -> str:
    models = [*filter(None, [setup.main, setup.editor]), setup.side, *setup.chat_models]
    known = {f"openai/{model.name}": _for_litellm(model) for model in models}
    lines = ",\n".join(
        f"  {json.dumps(name)}: {json.dumps(facts)}" for name, facts in known.items()
    )
    roles = {"--model": setup.main, "--editor-model": setup.editor, "--weak-model": setup.side}
    words = ["--architect"] if setup.editor else []
    words += [f"{flag} {shell.quote(f'openai/{m.name}')}" for flag, m in roles.items() if m]
    command = [
        f"aider {' '.join(words)}",
        f"  --openai-api-base {shell.quote(setup.base_url)} --openai-api-key {setup.key_in_shell}"
        " --model-metadata-file .aider.swapper.json",
        f"  --map-refresh files --max-chat-history-tokens {(setup.main.context or 200_000) // 2}"
        f" {shell.SCRIPT_ARGUMENTS}",
    ]
    metadata = shell.write_file(".aider.swapper.json", f"{{\n{lines}\n}}")
    return f"{metadata}\n{shell.CONTINUED.join(command)}\n"


def _for_litellm(model: Served) -> dict[str, Any]:
    facts = {"litellm_provider": "openai", "mode": "chat"}
    return facts | ({"max_input_tokens": model.context} if model.context else {})


def claude_code(setup: Setup) -> str:
    main = setup.main
    variables = {
        "ANTHROPIC_BASE_URL": setup.url,
        "ANTHROPIC_MODEL": main.name,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": main.name,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": main.name,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": setup.side.name,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": main.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": main.longest_reply,
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # it changes the very start of the prompt
        "CLAUDE_CODE_TOTAL_TOKENS_REMINDER": "off",  # it counts down in the prompt
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "ENABLE_TOOL_SEARCH": "false",  # older builds drop what it finds
        "API_TIMEOUT_MS": TIMEOUT_MS,
    }
    return _exports(variables) + setup.key_as("ANTHROPIC_AUTH_TOKEN")


def codex(setup: Setup) -> str:
    main = setup.main
    top = {
        "model": main.name,
        "model_provider": "swapper",
        "model_context_window": main.context,
        "model_auto_compact_token_limit": (main.context or 0) - main.longest_reply,
    }
    provider = {
        "name": "swapper",
        "base_url": setup.base_url,
        "wire_api": "responses",
        "env_key": KEY_VARIABLE if setup.needs_key else None,
        "stream_idle_timeout_ms": TIMEOUT_MS,
    }
    return f"{_toml(top)}\n[model_providers.swapper]\n{_toml(provider)}"


def opencode(setup: Setup) -> str:
    def limits(model: Served) -> dict[str, Any]:
        limit = {"context": model.context, "output": model.longest_reply}
        return {"limit": limit} if model.context else {}

    key = {"apiKey": f"{{env:{KEY_VARIABLE}}}"} if setup.needs_key else {}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": setup.base_url, "timeout": False, **key},
        "models": {model.name: limits(model) for model in (*setup.chat_models, setup.side)},
    }
    settings = {
        "model": f"swapper/{setup.main.name}",
        "small_model": f"swapper/{setup.side.name}",
        "compaction": {"prune": False},  # it clears old tool results in the middle of the prompt
        "provider": {"swapper": provider},
    }
    return json.dumps(settings, indent=2, ensure_ascii=False) + "\n"


def continue_(setup: Setup) -> str:
    import yaml

    def entry(model: Served, *roles: str) -> dict[str, Any]:
        key = f"${{{{ secrets.{KEY_VARIABLE} }}}}" if setup.needs_key else "none"
        fields: dict[str, Any] = {"name": model.name, "provider": "openai", "model": model.name}
        fields |= {"apiBase": setup.base_url, "apiKey": key, "roles": list(roles)}
        if "chat" in roles:
            fields["capabilities"] = ["tool_use"]
        if model.may_chat and model.context:
            sizes = {"contextLength": model.context, "maxTokens": model.longest_reply}
            fields["defaultCompletionOptions"] = sizes
        return fields

    roles = {"embedding": "embed", "reranker": "rerank"}
    models = [entry(model, "chat", "edit", "apply") for model in setup.chat_models]
    models += [entry(model, roles[model.kind]) for model in setup.models if model.kind in roles]
    settings = {"name": "swapper", "version": "1.0.0", "schema": "v1", "models": models}
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None)


def open_webui(setup: Setup) -> str:
    variables = {
        "OPENAI_API_BASE_URL": setup.base_url,
        "DEFAULT_MODELS": setup.main.name,
        "ENABLE_OLLAMA_API": "false",
        "ENABLE_FORWARD_USER_INFO_HEADERS": "true",  # with the chat's id, which helps to find it
        "AIOHTTP_CLIENT_TIMEOUT": TIMEOUT_MS // 1000,
    }
    return _exports(variables) + setup.key_as("OPENAI_API_KEY")


def _exports(variables: dict[str, Any]) -> str:
    return "".join(shell.set_variable(n, str(v)) + "\n" for n, v in variables.items() if v)


def _toml(values: dict[str, Any]) -> str:
    """Its strings and numbers are written as JSON's are."""
    given = ((name, value) for name, value in values.items() if value)
    return "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in given)


class Recipe(NamedTuple):
    settings: Callable[[Setup], str]
    how_to_use: str
    least_context: int = 0  # below which its own prompt leaves little room to work


RECIPES = {
    "aider": Recipe(aider, "Run these commands in your project."),
    "claude-code": Recipe(claude_code, f"Run these in {shell.NAME}, and then `claude`.", 32768),
    "codex": Recipe(codex, "Put this at the top of ~/.codex/config.toml.", 16384),
    "opencode": Recipe(
        opencode, "Save this as opencode.json, in your project or in ~/.config/opencode.", 16384
    ),
    "continue": Recipe(continue_, "Save this as ~/.continue/config.yaml, or add its models there."),
    "open-webui": Recipe(
        open_webui,
        f"Run these in {shell.NAME} before Open WebUI's first start; after that, enter the address "
        "in its admin settings. From a container, the host is host.docker.internal.",
    ),
}
