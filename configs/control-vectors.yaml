# llama-server sets control vectors for a whole process, so each mood is a model of its own.
# Clients ask for "chat" and send the mood as `X-Swapper-Tag`. With no tag they get the first.
macros:
  server: llama-server --port ${PORT} -m /models/base.gguf -c 8192

models:
  neutral:
    cmd: ${server}
    slotTags: {neutral: }
  cheerful:
    cmd: ${server} --control-vector-scaled /models/cheerful.gguf:0.8
    slotTags: {cheerful: }
  gloomy:
    cmd: ${server} --control-vector-scaled /models/cheerful.gguf:-0.8
    slotTags: {gloomy: }

selectors:
  chat: {strategy: pin, targets: [neutral, cheerful, gloomy]}
