# 57 GiB of text weights: for one 80 GB GPU.
model: google/gemma-4-31B-it
max-model-len: 4096
max-num-batched-tokens: 2048
