# 3.5 GiB of text weights. Its template has thinking off by default.
model: Qwen/Qwen3.5-2B
max-model-len: 8192
gpu-memory-utilization: 0.8
