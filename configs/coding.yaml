# yaml-language-server: $schema=swapper.schema.json
# For Aider, Claude Code, Codex and opencode; see docs/clients.md.
budget: auto
defaultModel: architect

macros:
  server: llama-server --port ${PORT} -c 65536
  models: ${env.HOME}/models

models:
  architect:
    cmd: ${server} -m ${models}/architect.gguf
    aliases: ["claude-*", "gpt-*"]
    filters:
      setParamsByID:    # each name here is also an alias
        architect:quick:
          chat_template_kwargs: {enable_thinking: false}
  editor:
    cmd: ${server} -m ${models}/editor.gguf
    aliases: ["claude-*haiku*"]
  embedder:
    cmd: llama-server --port ${PORT} -m ${models}/embedder.gguf --embeddings -ub 2048 -c 2048
    resident: true

hooks:
  on_startup:
    preload: [embedder, architect]
