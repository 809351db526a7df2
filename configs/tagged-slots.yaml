# One model, four slots. Send `X-Swapper-Tag: batch` or `X-Swapper-Tag: formal`.
models:
  chat:
    # The adapter is loaded at scale 0, so untagged requests get the plain model.
    cmd: >
      llama-server --port ${PORT} -m /models/chat.gguf -c 32768 -np 4
      --lora-scaled /models/formal-lora.gguf:0
    slotTags:
      batch: {slots: [2, 3]}    # background jobs can't take slots 0 and 1
      formal: {slots: [1], lora: [{id: 0, scale: 1.0}]}
