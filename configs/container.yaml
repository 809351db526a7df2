# swapper mounts its slot folder by itself, and reads the model's size through the volume.
models:
  chat:
    cmd: >
      docker run --rm --name ${MODEL_ID} --gpus all -p 127.0.0.1:${PORT}:8080
      -v /models:/models
      ghcr.io/ggml-org/llama.cpp:server-cuda
      -m /models/chat.gguf -c 16384
    cmdStop: docker stop ${MODEL_ID}
