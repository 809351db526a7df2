# llama-server sets control vectors for a whole process, so each mood is a model of its own.
# Their caches are kept apart, as their commands differ.
macros:
  server: llama-server --port ${PORT} -m /models/base.gguf -c 8192

models:
  neutral:
    cmd: ${server}
  cheerful:
    cmd: ${server} --control-vector-scaled /models/cheerful.gguf:0.8
  gloomy:
    cmd: ${server} --control-vector-scaled /models/cheerful.gguf:-0.8
