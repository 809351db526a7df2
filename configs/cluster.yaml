# The same file on every machine; see docs/cluster.md. On each, run something like:
#   NODE=box1 ADDRESS=10.0.0.3 swapper serve --config cluster.yaml --listen 10.0.0.3:8080
cluster:
  name: ${env.NODE}
  nats: nats://swapper:${env.NATS_PASSWORD}@10.0.0.2:4222
  advertise: http://${env.ADDRESS}:8080
  secret: ${env.CLUSTER_SECRET}

apiKeys: ["${env.API_KEY}"]
budget: auto

models:
  architect:
    cmd: llama-server --port ${PORT} -m /models/architect.gguf -c 32768
  editor:
    cmd: llama-server --port ${PORT} -m /models/editor.gguf -c 32768
