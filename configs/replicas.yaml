# For scripts/serve-replicas: one copy of the model on each GPU. The keys describe one replica, except that `host` and
# `port` are the router's. The replicas take the ports that follow, on loopback.
model: Qwen/Qwen3.5-2B
tensor-parallel-size: 1
max-model-len: 32768
port: 8000
