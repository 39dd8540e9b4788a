# 1.1 GiB of weights: it runs on a laptop.
model: Qwen/Qwen3-0.6B
max-model-len: 8192
