# 33 GiB of text weights, which stay in FP8: for one 80 GB GPU.
model: Qwen/Qwen3.5-35B-A3B-FP8
max-model-len: 262144
max-num-seqs: 128
