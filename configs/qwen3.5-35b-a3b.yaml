# 65 GiB of text weights: for one 80 GB GPU, with little to spare.
model: Qwen/Qwen3.5-35B-A3B
max-model-len: auto
max-num-seqs: 32
max-num-batched-tokens: 4096
