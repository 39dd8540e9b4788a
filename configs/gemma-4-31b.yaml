# 57 GiB of text weights, across four A100s. For one 80 GB GPU, add -tp 1.
model: google/gemma-4-31B-it
tensor-parallel-size: 4
gpu-memory-utilization: 0.90
max-model-len: 4096
