# The demo that `make run` serves, from the root of the checkout.
# The budget holds either model but not both, so asking for the other one swaps.
budget: 900MiB
defaultModel: editor

models:
  architect:
    cmd: llama-server --port ${PORT} -m .local/models/smollm2-360m.gguf -c 8192 -n 1024
    vram: 800MiB
  editor:
    cmd: llama-server --port ${PORT} -m .local/models/smollm2-135m.gguf -c 8192 -n 1024
    vram: 400MiB
