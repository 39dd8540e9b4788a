# 57 GiB of weights: for one 80 GB GPU.
model: Qwen/Qwen3-30B-A3B
max-model-len: auto
