# The demo that `make run` serves, from the root of the checkout.
# The budget holds either model but not both, so asking for the other one swaps.
budget: 1000MiB
defaultModel: editor

models:
  architect:
    cmd: llama-server --port ${PORT} -m .local/models/smollm2-360m.gguf -c 8192 -n 1024
  editor:
    cmd: llama-server --port ${PORT} -m .local/models/smollm2-135m.gguf -c 8192 -n 1024
