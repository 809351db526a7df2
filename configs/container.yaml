# A container keeps its caches if it sees the folder ${SLOT_DIR} and saves slots there.
models:
  chat:
    cmd: >
      docker run --rm --name ${MODEL_ID} --gpus all -p 127.0.0.1:${PORT}:8080
      -v /models:/models -v ${SLOT_DIR}:/slots
      -e LLAMA_ARG_CACHE_IDLE_SLOTS -e LLAMA_ARG_CACHE_RAM
      ghcr.io/ggml-org/llama.cpp:server-cuda
      -m /models/chat.gguf -c 16384 --slot-save-path /slots
    cmdStop: docker stop ${MODEL_ID}
